//! A job's events on their way to its caller: as frames, or folded into one `result`.

use std::time::Duration;

use async_nats::{HeaderMap, Message, PublishError, Subject};
use inferry_schemas::{
    Done, Encoding, ErrorKind, Event, Fold, Frame, Job, JobError, Ping, Subjects, Usage,
};
use tokio::sync::Mutex;
use tokio::time::Instant;

/// A publish waits while the connection's queue is full. A dead server must not hold an engine call.
const PUBLISH_TIMEOUT: Duration = Duration::from_secs(10);
/// Left free in each message, for the headers that an account import adds.
const HEADER_ROOM: usize = 4096;
/// The server closes a connection that sends a line of over 4,096 bytes.
const MAX_ADDRESS_BYTES: usize = 2048;
const MAX_HEADER_CHARS: usize = 200;

/// The message's reply subject, unless it would make this worker publish where a caller may not.
pub(crate) fn address(message: &Message, subjects: &Subjects) -> Option<Subject> {
    message.reply.clone().filter(|subject| {
        let is_ours =
            subject.strip_prefix(subjects.prefix()).is_some_and(|rest| rest.starts_with('.'));
        !is_ours && !subject.starts_with('$') && subject.len() <= MAX_ADDRESS_BYTES
    })
}

async fn in_time(sending: impl Future<Output = Result<(), PublishError>>) -> Result<(), JobError> {
    let cause = match tokio::time::timeout(PUBLISH_TIMEOUT, sending).await {
        Ok(Ok(())) => return Ok(()),
        Ok(Err(error)) => error.to_string(),
        Err(elapsed) => elapsed.to_string(),
    };
    Err(JobError::new(ErrorKind::WorkerUnavailable, format!("the worker can't publish: {cause}")))
}

pub(crate) struct Reply {
    nats: async_nats::Client,
    subject: Subject,
    encoding: Encoding,
    streams: bool,
    /// Held while a frame is published, so that `seq` is the order on the wire.
    progress: Mutex<Progress>,
}

struct Progress {
    seq: u64,
    last_event: Option<Instant>,
    last_progress: Option<Instant>,
    /// Set for a job without `stream`.
    whole: Option<Box<Whole>>,
}

#[derive(Default)]
struct Whole {
    fold: Fold,
    /// Fewer bytes than the result will have.
    least_bytes: usize,
}

impl Reply {
    pub fn new(nats: async_nats::Client, subject: Subject, job: &Message) -> Self {
        let accept = (job.headers.iter().flat_map(HeaderMap::iter))
            .find(|(name, _)| AsRef::<str>::as_ref(name).eq_ignore_ascii_case("accept"))
            .and_then(|(_, values)| values.first());
        let encoding =
            accept.map(|value| Encoding::from_accept(value.as_str())).unwrap_or_default();
        let streams = Job::asks_to_stream(&job.payload);
        let progress = Progress {
            seq: 0,
            last_event: None,
            last_progress: None,
            whole: (!streams).then(Box::default),
        };
        Self { nats, subject, encoding, streams, progress: Mutex::new(progress) }
    }

    pub fn streams(&self) -> bool {
        self.streams
    }

    pub fn max_frame_bytes(&self) -> usize {
        let limit = self.nats.max_payload();
        limit - HEADER_ROOM.min(limit / 4)
    }

    /// When the last event was sent or folded, and when the engine last got on with the job. Both
    /// are now if an event is on its way. A ping is not an event.
    pub fn last_event_and_progress(&self) -> (Option<Instant>, Option<Instant>) {
        match self.progress.try_lock() {
            Ok(progress) => (progress.last_event, progress.last_event.max(progress.last_progress)),
            Err(_) => (Some(Instant::now()), Some(Instant::now())),
        }
    }

    /// For an engine that is sampling, though its tokens can't be sent yet.
    pub async fn note_progress(&self) {
        self.progress.lock().await.last_progress = Some(Instant::now());
    }

    pub async fn ping(&self, control: &str) -> Result<(), JobError> {
        let mut ping = Ping::default();
        ping.control = control.to_owned();
        match self.progress.try_lock() {
            Ok(progress) if self.streams => self.publish(progress.seq, Event::Ping(ping)).await,
            _ => Ok(()),
        }
    }

    pub async fn send(&self, event: Event) -> Result<(), JobError> {
        let mut progress = self.progress.lock().await;
        progress.last_event = Some(Instant::now());
        let event = match &mut progress.whole {
            None => event,
            Some(whole) => {
                whole.least_bytes += least_bytes(&event, self.encoding);
                if whole.least_bytes > self.max_frame_bytes() {
                    return Err(self.too_large());
                }
                let Some(answer) = whole.fold.push(event) else { return Ok(()) };
                Event::Result(answer?)
            }
        };
        self.publish(progress.seq, event).await?;
        progress.seq += 1;
        Ok(())
    }

    /// Sends the last frame, and returns the job's outcome as the caller will see it.
    pub async fn close(&self, outcome: Result<Usage, JobError>) -> Result<Usage, JobError> {
        let outcome = match outcome {
            Ok(usage) => {
                let mut done = Done::default();
                done.usage = usage;
                self.send(Event::Done(done)).await.map(|()| usage)
            }
            failure => failure,
        };
        if let Err(error) = &outcome {
            let seq = self.progress.lock().await.seq;
            self.publish(seq, Event::Error(error.clone())).await.map_err(|_| error.clone())?;
        }
        if self.streams {
            in_time(self.nats.publish(self.subject.clone(), Vec::new().into())).await?;
        }
        outcome
    }

    async fn publish(&self, seq: u64, event: Event) -> Result<(), JobError> {
        let frame = Frame::new(seq, event);
        let body = (self.encoding.encode(&frame))
            .map_err(|error| JobError::new(ErrorKind::Internal, error.to_string()))?;
        let subject = self.subject.clone();
        match &frame.event {
            Event::Error(error) => {
                in_time(self.nats.publish_with_headers(subject, headers(error), body.into())).await
            }
            _ if body.len() > self.max_frame_bytes() => Err(self.too_large()),
            _ => in_time(self.nats.publish(subject, body.into())).await,
        }
    }

    fn too_large(&self) -> JobError {
        let limit = self.nats.max_payload();
        let over = format!("does not fit the NATS server's max_payload of {limit} bytes");
        if self.streams {
            JobError::new(ErrorKind::TooLarge, format!("one token's frame {over}: raise it"))
        } else {
            let message = format!("the result {over}: send the job with \"stream\": true");
            JobError::new(ErrorKind::TooLarge, message).with_param("stream")
        }
    }
}

/// Lets a hopeless result end early, and bounds the fold's memory.
fn least_bytes(event: &Event, encoding: Encoding) -> usize {
    let (text, ids, logprobs) = match event {
        Event::Delta(delta) => (&delta.text, &delta.token_ids, &delta.logprobs),
        Event::Prompt(prompt) => (&prompt.text, &prompt.token_ids, &prompt.logprobs),
        _ => return 0,
    };
    let floats = match event {
        Event::Delta(delta) => delta.hidden_states.iter().map(Vec::len).sum(),
        _ => 0,
    };
    let entries: usize = logprobs.iter().map(|entry| 1 + entry.top_logprobs.len()).sum();
    let empty_entry = match encoding {
        Encoding::Json => r#"{"id":0,"token":"","bytes":[],"logprob":0.0}"#.len(),
        _ => 3 + size_of::<f32>(),
    };
    text.len() + ids.len() + entries * empty_entry + floats * size_of::<f32>()
}

fn headers(error: &JobError) -> HeaderMap {
    // The message quotes callers and engines, and a line break would end the header.
    let plain = |c: char| if c.is_ascii_graphic() { c } else { ' ' };
    let message: String = error.message.chars().take(MAX_HEADER_CHARS).map(plain).collect();
    let mut headers = HeaderMap::new();
    headers.insert("Nats-Service-Error", message.trim());
    headers.insert("Nats-Service-Error-Code", error.code.to_string());
    headers
}
