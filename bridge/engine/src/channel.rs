use std::time::Duration;

use tonic::transport::{Channel, Endpoint};

/// A long prompt's logprobs come as one message, far over tonic's default of 4 MiB.
pub(crate) const MAX_MESSAGE_BYTES: usize = 512 << 20;
/// How much of one call's output may wait unread.
const STREAM_WINDOW_BYTES: u32 = 256 << 10;
/// h2 drops the connection when small unread messages, at 256 bytes each, fill half this window.
/// With the default, 10,000 tokens that wait for a slow NATS server would end every call.
const CONNECTION_WINDOW_BYTES: u32 = 1 << 30;

#[derive(Debug, thiserror::Error)]
#[error("an engine's address must look like http://HOST:PORT")]
pub struct InvalidUrl;

/// A connection that is made at its first use, and again whenever it breaks.
pub(crate) fn open(url: &str) -> Result<Channel, InvalidUrl> {
    let endpoint = Endpoint::from_shared(url.to_owned()).map_err(|_| InvalidUrl)?;
    // Nothing would send a password in the address, and logs would show it.
    if endpoint.uri().scheme_str() != Some("http") || url.contains('@') {
        return Err(InvalidUrl);
    }
    Ok(endpoint
        .connect_timeout(Duration::from_secs(5))
        .http2_keep_alive_interval(Duration::from_secs(15))
        .keep_alive_timeout(Duration::from_secs(20))
        .initial_stream_window_size(STREAM_WINDOW_BYTES)
        .initial_connection_window_size(CONNECTION_WINDOW_BYTES)
        // Late tokens of aborted calls count against this limit for the connection's whole life.
        .http2_max_local_error_reset_streams(None)
        .connect_lazy())
}
