//! Joins a body that comes in parts into the one message that it would have been.

use std::collections::HashMap;
use std::time::Duration;

use async_nats::{HeaderMap, Message};
use inferry_schemas::{ErrorKind, Job, JobError, Part};
use inferry_tenants::{Budget, Share};
use inferry_text::invalid;
use parking_lot::Mutex;
use tokio::time::Instant;

use super::owner;
use crate::bus::{Bus, header, last_token, new_secret};
use crate::reply::{Caller, overloaded};

/// A continued job carries its tokens as well.
const MAX_JOINED_BYTES: usize = Job::MAX_BYTES + (8 << 20);
/// A tenant's unfinished uploads, each at its whole size.
const MAX_HELD_BYTES: usize = 256 << 20;
const MAX_UPLOADS: usize = 1024;
/// An upload is dropped once it has had no part for this long, or has taken that long in all.
const MAX_PAUSE: Duration = Duration::from_secs(5);
const MAX_TIME: Duration = Duration::from_secs(120);

pub(crate) struct Uploads {
    by_secret: Mutex<HashMap<String, Upload>>,
    budget: Budget,
}

struct Upload {
    /// Without its payload. Its subject and headers are the whole message's.
    first: Message,
    body: Vec<u8>,
    total: usize,
    began: Instant,
    last_part: Instant,
    _room: Share,
}

enum Progress {
    Whole(Box<Message>),
    /// The secret for the next part.
    Unfinished(String),
}

impl Uploads {
    pub fn new() -> Self {
        Self { by_secret: Mutex::default(), budget: Budget::new(MAX_HELD_BYTES) }
    }

    pub fn held_bytes(&self) -> usize {
        self.budget.used()
    }

    pub fn expire(&self) {
        self.by_secret.lock().retain(|_, upload| {
            upload.last_part.elapsed() < MAX_PAUSE && upload.began.elapsed() < MAX_TIME
        });
    }

    /// The message itself if it is no part, and the joined one if it is the last.
    pub fn join(&self, bus: &Bus, message: Message) -> Option<Message> {
        let part = header(&message, Part::HEADER).map(Part::from_header);
        if part.is_none() && message.payload.len() <= Job::MAX_BYTES {
            return Some(message);
        }
        let sender = Caller::of(&message, bus);
        let streams = part.is_some() || Job::asks_to_stream(&message.payload);
        let outcome = match part {
            None => Err(too_large(message.payload.len())),
            Some(None) => Err(invalid(Part::HEADER, "must be OFFSET/TOTAL, both in bytes")),
            Some(Some(part)) => self.add(part, message),
        };
        match (outcome, sender) {
            (Ok(Progress::Whole(message)), _) => return Some(*message),
            (Ok(Progress::Unfinished(secret)), Some(sender)) => {
                let mut headers = HeaderMap::new();
                headers.insert(Part::NEXT_HEADER, bus.subjects.upload(&bus.worker, &secret));
                bus.in_background(async move { sender.publish(&[], Some(headers)).await });
            }
            (Err(error), Some(sender)) => bus.in_background(async move {
                sender.publish_error(0, &error).await?;
                if streams { sender.end_stream().await } else { Ok(()) }
            }),
            (_, None) => {}
        }
        None
    }

    fn add(&self, part: Part, mut message: Message) -> Result<Progress, JobError> {
        let (bytes, reply) = (std::mem::take(&mut message.payload), message.reply.clone());
        message.length = message.length.saturating_sub(bytes.len());
        let (secret, mut upload) = match part.offset {
            0 => (new_secret(), self.begin(part.total, message)?),
            _ => self.by_secret.lock().remove_entry(last_token(&message)).ok_or_else(|| {
                let message = "the upload is unknown here, or has expired: send the job again";
                JobError::new(ErrorKind::LeaseLapsed, message)
            })?,
        };
        let expected = Part::new(upload.body.len(), upload.total);
        if part != expected || bytes.len() > part.total - part.offset {
            let problem = format!("expected {expected}, not {part} with {} bytes", bytes.len());
            return Err(invalid(Part::HEADER, problem));
        }
        upload.body.extend_from_slice(&bytes);
        if upload.body.len() == upload.total {
            let length = upload.total + upload.first.length;
            let whole = Message { payload: upload.body.into(), reply, length, ..upload.first };
            return Ok(Progress::Whole(Box::new(whole)));
        }
        upload.last_part = Instant::now();
        self.by_secret.lock().insert(secret.clone(), upload);
        Ok(Progress::Unfinished(secret))
    }

    fn begin(&self, total: usize, first: Message) -> Result<Upload, JobError> {
        if total > MAX_JOINED_BYTES {
            return Err(too_large(total));
        }
        let cost = (total + first.length).max(MAX_HELD_BYTES / MAX_UPLOADS);
        let full = || overloaded("the worker is taking too many large jobs at once: retry", None);
        let _room = self.budget.take(&owner::tenant(&first)?, cost).ok_or_else(full)?;
        let (body, now) = (Vec::with_capacity(total), Instant::now());
        Ok(Upload { first, body, total, began: now, last_part: now, _room })
    }
}

fn too_large(bytes: usize) -> JobError {
    let message = format!("a job may have {} bytes at most, not {bytes}", Job::MAX_BYTES);
    JobError::new(ErrorKind::TooLarge, message)
}
