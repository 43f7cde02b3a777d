//! The task behind a [`Frames`]. It outlives the stream just long enough to cancel the job.

use std::time::Duration;

use async_nats::{StatusCode, Subscriber};
use futures_util::StreamExt;
use inferry_schemas::{Control, Encoding, Event, Frame};
use tokio::sync::mpsc;
use tokio_util::sync::CancellationToken;

use crate::{Client, Error, Frames};

/// A live worker pings every second.
const MAX_SILENCE: Duration = Duration::from_secs(10);
/// Decoded frames that wait for the caller. More wait in the subscription.
const BACKLOG: usize = 64;

struct Reader {
    nats: async_nats::Client,
    inbox: Subscriber,
    encoding: Encoding,
    model: String,
    next_seq: u64,
    control: Option<String>,
}

pub(crate) fn spawn(client: &Client, inbox: Subscriber, model: &str) -> Frames {
    let reader = Reader {
        nats: client.nats.clone(),
        inbox,
        encoding: client.encoding,
        model: model.to_owned(),
        next_seq: 0,
        control: None,
    };
    let (sender, frames) = mpsc::channel(BACKLOG);
    let cancel = CancellationToken::new();
    tokio::spawn(reader.run(sender, cancel.clone()));
    Frames { frames, cancel }
}

impl Reader {
    async fn run(mut self, caller: mpsc::Sender<Result<Frame, Error>>, cancel: CancellationToken) {
        let mut cancel_sent = false;
        while !(cancel_sent && caller.is_closed()) {
            // A queued job can be cancelled only once its first ping has named the subject.
            let can_cancel = self.control.is_some() && !cancel_sent;
            let (room, item) = tokio::select! {
                biased;
                () = cancel.cancelled(), if can_cancel => {
                    self.send_cancel().await;
                    cancel_sent = true;
                    continue;
                }
                next = async { (caller.reserve().await, self.next_frame().await) } => next,
            };
            let Some(item) = item.transpose() else { continue };
            let job_ended =
                matches!(item, Ok(Frame { event: Event::Done(_), .. }) | Err(Error::Job(_)));
            let is_last = job_ended || item.is_err();
            if let Ok(room) = room {
                room.send(item);
            }
            if is_last {
                if !job_ended {
                    self.send_cancel().await;
                }
                return;
            }
        }
    }

    /// `None` for a message that the caller need not see.
    async fn next_frame(&mut self) -> Result<Option<Frame>, Error> {
        let message = (tokio::time::timeout(MAX_SILENCE, self.inbox.next()).await)
            .map_err(|_| Error::Silent(MAX_SILENCE))?
            .ok_or_else(|| Error::nats("the connection is closed"))?;
        if message.status == Some(StatusCode::NO_RESPONDERS) {
            return Err(Error::NoWorker { model: self.model.clone() });
        }
        // The empty message comes after the last frame, so that one is lost.
        if message.payload.is_empty() {
            return Err(Error::Gap { seq: self.next_seq });
        }
        let frame = self.encoding.decode(&message.payload).map_err(Error::protocol)?;
        match &frame.event {
            Event::Start(start) => self.control = Some(start.control.clone()),
            Event::Ping(ping) => self.control = Some(ping.control.clone()),
            Event::Error(error) => return Err(error.clone().into()),
            _ => {}
        }
        if frame.seq > self.next_seq {
            return Err(Error::Gap { seq: self.next_seq });
        }
        if frame.seq < self.next_seq || matches!(frame.event, Event::Ping(_)) {
            return Ok(None);
        }
        self.next_seq += 1;
        Ok(Some(frame))
    }

    async fn send_cancel(&self) {
        if let (Some(subject), Ok(body)) = (&self.control, serde_json::to_vec(&Control::Cancel)) {
            // A cancel that can't be sent shows as silence, or as an answer that runs to its end.
            let sending = self.nats.publish(subject.clone(), body.into());
            let _ = tokio::time::timeout(MAX_SILENCE, sending).await;
        }
    }
}
