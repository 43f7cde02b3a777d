//! A connection that gives up on a client who has stopped reading.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::time::{Sleep, sleep};

pub(crate) struct Socket<'a, S> {
    stream: Pin<&'a mut S>,
    timeout: Duration,
    /// Runs only while the socket takes nothing.
    stall: Option<Pin<Box<Sleep>>>,
}

impl<'a, S: Unpin> Socket<'a, S> {
    pub fn new(stream: &'a mut S, timeout: Duration) -> Self {
        Self { stream: Pin::new(stream), timeout, stall: None }
    }

    /// Passes on what the socket says, until it has been full for too long.
    fn in_time<T>(
        &mut self,
        context: &mut Context,
        poll: Poll<io::Result<T>>,
    ) -> Poll<io::Result<T>> {
        if poll.is_ready() {
            self.stall = None;
            return poll;
        }
        ready!(
            self.stall.get_or_insert_with(|| Box::pin(sleep(self.timeout))).as_mut().poll(context)
        );
        Poll::Ready(Err(io::ErrorKind::TimedOut.into()))
    }
}

impl<S: AsyncRead> AsyncRead for Socket<'_, S> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context,
        buffer: &mut ReadBuf,
    ) -> Poll<io::Result<()>> {
        self.stream.as_mut().poll_read(context, buffer)
    }
}

impl<S: AsyncWrite + Unpin> AsyncWrite for Socket<'_, S> {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        let written = self.stream.as_mut().poll_write(context, bytes);
        self.in_time(context, written)
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        // TLS has a buffer of its own. A flush that is done at once says nothing of the socket.
        let flushed = self.stream.as_mut().poll_flush(context);
        if flushed.is_ready() { flushed } else { self.in_time(context, flushed) }
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        self.stream.as_mut().poll_shutdown(context)
    }
}
