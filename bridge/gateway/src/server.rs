//! Connections, from the listener to the end of a drain.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::io::{self, AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::sync::Semaphore;
use tokio::time::{sleep, timeout};
use tokio_util::task::TaskTracker;
use tokio_util::task::task_tracker::TaskTrackerToken;

use crate::socket::Socket;
use crate::{Gateway, exchange};

/// More wait in the system's backlog.
const MAX_CONNECTIONS: usize = 16_384;
const BACKLOG: u32 = 4096;
/// Bounds a request's head, and what waits for a slow reader.
const BUFFER_BYTES: usize = 64 << 10;
const ACCEPT_RETRY: Duration = Duration::from_millis(250);
/// How long the rest of a refused body is read. To close with unread bytes would reset the
/// connection, and the client would lose the status.
const LINGER: Duration = Duration::from_secs(5);
/// How long a stopping gateway tries to get its last errors and cancels out.
const FAREWELL: Duration = Duration::from_secs(1);

pub fn listen(address: SocketAddr) -> io::Result<TcpListener> {
    let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    socket.set_reuseaddr(true)?;
    socket.bind(address)?;
    socket.listen(BACKLOG)
}

impl Gateway {
    /// Serves until a `signal`, then finishes its requests, and answers new ones with a 503. At the
    /// next signal, or after the drain timeout, it ends what is left with an error.
    pub async fn serve(self: Arc<Self>, listener: TcpListener, mut signal: impl AsyncFnMut()) {
        let open = TaskTracker::new();
        let until_drained = async {
            signal().await;
            tracing::info!(connections = open.len(), "draining");
            self.draining.cancel();
            open.close();
            tokio::select! {
                _ = timeout(self.config.drain_timeout, open.wait()) => {}
                () = signal() => {}
            }
        };
        tokio::select! {
            () = until_drained => {}
            () = self.accept(listener, &open) => {}
        }
        self.stopping.cancel();
        let _ = timeout(FAREWELL, open.wait()).await;
        let _ = timeout(FAREWELL, self.fleet.flush()).await;
    }

    async fn accept(self: &Arc<Self>, listener: TcpListener, open: &TaskTracker) {
        let room = Arc::new(Semaphore::new(MAX_CONNECTIONS));
        while let Ok(place) = Arc::clone(&room).acquire_owned().await {
            match listener.accept().await {
                Ok((stream, _)) => {
                    // A drain does not wait for those who come too late.
                    let is_open = (!self.draining.is_cancelled()).then(|| open.token());
                    tokio::spawn(Arc::clone(self).greet(stream, is_open).map(|()| drop(place)));
                }
                Err(error) if error.kind() == io::ErrorKind::ConnectionAborted => {}
                Err(error) => {
                    tracing::warn!(%error, "can't accept a connection");
                    sleep(ACCEPT_RETRY).await;
                }
            }
        }
    }

    async fn greet(self: Arc<Self>, stream: TcpStream, is_open: Option<TaskTrackerToken>) {
        let _ = stream.set_nodelay(true);
        let Some(tls) = &self.config.tls else { return self.converse(stream, is_open).await };
        // Boxed, so that a plain connection keeps no room for this.
        let handshake = Box::pin(timeout(self.config.client_timeout, tls.accept(stream)));
        if let Ok(Ok(stream)) = handshake.await {
            self.converse(Box::new(stream), is_open).await;
        }
    }

    async fn converse<S>(self: Arc<Self>, mut stream: S, is_open: Option<TaskTrackerToken>)
    where
        S: AsyncRead + AsyncWrite + Unpin,
    {
        let time_limit = self.config.client_timeout;
        let respond =
            |request| exchange::respond(Arc::clone(&self), request).map(Ok::<_, Infallible>);
        let outcome = {
            let mut connection = pin!(
                http1::Builder::new()
                    .timer(TokioTimer::new())
                    .header_read_timeout(time_limit)
                    .max_buf_size(BUFFER_BYTES)
                    .keep_alive(is_open.is_some())
                    .serve_connection(
                        TokioIo::new(Socket::new(&mut stream, time_limit)),
                        service_fn(respond)
                    )
            );
            tokio::select! {
                biased;
                outcome = connection.as_mut() => outcome,
                () = self.draining.cancelled(), if is_open.is_some() => {
                    connection.as_mut().graceful_shutdown();
                    connection.await
                }
            }
        };
        drop(is_open);
        if outcome.is_ok() {
            let _ = timeout(LINGER, io::copy(&mut stream, &mut io::sink())).await;
        }
    }
}
