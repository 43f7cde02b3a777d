//! NATS' bytes in a WebSocket's binary messages.

use std::io;

use futures_util::{SinkExt, StreamExt, TryStreamExt};
use tokio::io::DuplexStream;
use tokio_util::bytes::Bytes;
use tokio_util::codec::{BytesCodec, Framed};
use tokio_websockets::{ClientBuilder, Message};

use super::BUFFER_BYTES;
use super::servers::Stream;

/// The socket is closed once the stream that this returns is dropped.
pub(super) async fn open(url: &str, socket: impl Stream + 'static) -> io::Result<DuplexStream> {
    let builder = ClientBuilder::new().uri(url).map_err(io::Error::other)?;
    let (to_server, from_server) =
        builder.connect_on(socket).await.map_err(io::Error::other)?.0.split();
    let (near, far) = tokio::io::duplex(BUFFER_BYTES);
    let (to_relay, from_relay) = Framed::new(far, BytesCodec::new()).split::<Bytes>();
    let inbound = (from_server.map_err(io::Error::other))
        .try_filter(|message| std::future::ready(message.is_binary()))
        .map_ok(|message| Bytes::from(message.into_payload()))
        .forward(to_relay);
    let outbound =
        from_relay.map_ok(Message::binary).forward(to_server.sink_map_err(io::Error::other));
    tokio::spawn(futures_util::future::select(inbound, outbound));
    Ok(near)
}
