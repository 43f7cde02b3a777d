//! The one loop: a job's frames, as the body of a streamed response.
//!
//! It has no task and no queue of its own. hyper asks for more only while the socket takes it, and
//! drops it when the client hangs up, which cancels the job.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::Bytes;
use futures_util::StreamExt;
use hyper::body::{Body, Frame};
use inferry_api::Response;
use inferry_client::Frames;
use inferry_client::schemas::{ErrorKind, Event, JobError, Start, Usage};
use tokio::time::{Instant, Interval, MissedTickBehavior, interval_at, timeout};
use tokio_util::sync::{CancellationToken, WaitForCancellationFutureOwned};

use crate::exchange::{Exchange, stopping};
use crate::fleet;
use crate::meter::Meter;

/// A keep-alive goes out at each tick with nothing since the last, so no token resets a timer.
const TICK: Duration = Duration::from_secs(2);
/// Until then a failure is a status. After it, a silent response might be taken for a dead one.
const FIRST_TOKEN_WAIT: Duration = Duration::from_secs(4);
/// Echoed prompts of more than this don't wait for it.
const MAX_HELD_BYTES: usize = 1 << 20;
/// Frames that are already waiting share a write, up to about this size.
const WRITE_BYTES: usize = 32 << 10;
const CHUNK_BYTES: usize = 512;

/// A job that has been admitted, and its API's mapping.
pub(crate) struct Source {
    /// What came before the first token waits for that, with about its size.
    held: VecDeque<Event>,
    held_bytes: usize,
    has_begun: bool,
    frames: Frames,
    response: Box<dyn Response>,
}

pub(crate) struct Events {
    /// `None` once the last event is written.
    source: Option<Source>,
    exchange: Exchange,
    stopping: Pin<Box<WaitForCancellationFutureOwned>>,
    ticks: Interval,
    is_silent: bool,
}

impl Events {
    pub fn new(source: Source, exchange: Exchange, stopping: CancellationToken) -> Self {
        let is_silent = !source.has_begun;
        let mut ticks = interval_at(Instant::now() + TICK * u32::from(!is_silent), TICK);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let stopping = Box::pin(stopping.cancelled_owned());
        Self { source: Some(source), exchange, stopping, ticks, is_silent }
    }
}

impl Source {
    /// Waits for the answer's first token, but not for long.
    pub async fn open(
        start: Start,
        frames: Frames,
        response: Box<dyn Response>,
    ) -> Result<Self, JobError> {
        let held = [Event::Start(start)].into();
        let mut source = Self { held, held_bytes: 0, has_begun: false, frames, response };
        let beginning = std::future::poll_fn(|context| source.poll_beginning(context));
        timeout(FIRST_TOKEN_WAIT, beginning).await.unwrap_or(Ok(())).map(|()| source)
    }

    fn poll_beginning(&mut self, context: &mut Context) -> Poll<Result<(), JobError>> {
        while !self.has_begun {
            let event = ready!(self.poll_frame(context))?;
            self.has_begun = match &event {
                Event::Prompt(piece) if piece.logprobs.is_empty() => {
                    self.held_bytes +=
                        size_of::<Event>() + piece.text.len() + 4 * piece.token_ids.len();
                    self.held_bytes > MAX_HELD_BYTES
                }
                _ => true,
            };
            self.held.push_back(event);
        }
        Poll::Ready(Ok(()))
    }

    fn poll_frame(&mut self, context: &mut Context) -> Poll<Result<Event, JobError>> {
        let cut = || JobError::new(ErrorKind::Internal, "the answer has no end");
        let next = ready!(self.frames.poll_next_unpin(context));
        Poll::Ready(Ok(next.ok_or_else(cut)?.map_err(fleet::failure)?.event))
    }

    /// Writes the events that are waiting. Gives the usage after the last one.
    fn write(
        &mut self,
        context: &mut Context,
        out: &mut Vec<u8>,
        meter: &mut Meter,
    ) -> Result<Option<Usage>, JobError> {
        if self.poll_beginning(context)?.is_pending() {
            return Ok(None);
        }
        while out.len() < WRITE_BYTES {
            let held = self.held.pop_front().map(|event| Poll::Ready(Ok(event)));
            let Poll::Ready(event) = held.unwrap_or_else(|| self.poll_frame(context))? else {
                break;
            };
            self.response.note_continuations(self.frames.continuations());
            out.reserve(CHUNK_BYTES);
            self.response.event(&event, out)?;
            match event {
                Event::Delta(_) => meter.note_token(),
                Event::Done(done) => return Ok(Some(done.usage)),
                _ => {}
            }
        }
        Ok(None)
    }
}

impl Body for Events {
    type Data = Bytes;
    type Error = Infallible;

    fn poll_frame(
        self: Pin<&mut Self>,
        context: &mut Context,
    ) -> Poll<Option<Result<Frame<Bytes>, Infallible>>> {
        let this = self.get_mut();
        let Some(source) = &mut this.source else { return Poll::Ready(None) };
        let mut out = Vec::new();
        let outcome = match this.stopping.as_mut().poll(context) {
            Poll::Ready(()) => Some(Err(stopping())),
            Poll::Pending => source.write(context, &mut out, &mut this.exchange.meter).transpose(),
        };
        if let Some(Err(error)) = &outcome {
            source.response.error(error, &mut out);
        }
        while out.is_empty() && this.ticks.poll_tick(context).is_ready() {
            if std::mem::replace(&mut this.is_silent, true) {
                source.response.keep_alive(&mut out);
                return Poll::Ready(Some(Ok(Frame::data(out.into()))));
            }
        }
        if outcome.is_some() {
            (this.source, this.exchange.outcome) = (None, outcome);
        } else if out.is_empty() {
            return Poll::Pending;
        }
        this.is_silent = false;
        Poll::Ready(Some(Ok(Frame::data(out.into()))))
    }

    fn is_end_stream(&self) -> bool {
        self.source.is_none()
    }
}
