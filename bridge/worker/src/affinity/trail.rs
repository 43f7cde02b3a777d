//! What a job's prompt starts with, read off its fields, so that only one worker tokenizes it.

use inferry_engine::affinity::{Marker, Prefix};
use inferry_schemas::{Content, Job, Message, PromptItem};

/// A shorter prompt saves an engine less than a move costs.
const MIN_BYTES: usize = 256;
/// A completion has no turns, so this much of it stands for its first.
const OPENING_BYTES: usize = 4096;

pub(super) struct Trail {
    pub prefix: Prefix,
    /// What names its homes: the hashes of its system prompt and of its conversation's first turn.
    /// Both stay the same from turn to turn. The first wins a tie, since more jobs will ask there.
    pub anchors: [u64; 2],
}

impl Trail {
    /// Spares most small jobs the look.
    pub fn may_be_in(body: &[u8]) -> bool {
        body.len() >= MIN_BYTES
            || str::from_utf8(body).is_ok_and(|it| it.contains("prompt_cache_key"))
    }

    pub fn of(body: &[u8]) -> Option<Self> {
        let job = Job::from_json(body).ok()?;
        // A second attempt must not be led back to the worker that failed the first.
        if job.resume.is_some() || (job.job_id.is_some() && job.fingerprint.is_some()) {
            return None;
        }
        let mut marker = Marker::default();
        let [system, opening] = match &job.messages {
            Some(messages) => write_chat(&job, messages, &mut marker),
            None => {
                write_prompt(job.prompt.as_ref()?.as_slice().first()?, &mut marker);
                [None, marker.hash_of_first(OPENING_BYTES)]
            }
        };
        let start = marker.hash_of_first(MIN_BYTES);
        let prefix = marker.finish(job.cache_key());
        let anchors = [prefix.key.or(system).or(start)?, prefix.key.or(opening).or(start)?];
        Some(Self { prefix, anchors })
    }
}

/// Returns the hashes before and after the first user message, where those are long enough.
fn write_chat(job: &Job, messages: &[Message], marker: &mut Marker) -> [Option<u64>; 2] {
    // Templates put the tools at the start.
    job.tools.iter().flatten().for_each(|tool| marker.write(tool.to_string().as_bytes()));
    let first_user = messages.iter().position(|message| message.role == "user").unwrap_or(0);
    let (system, rest) = messages.split_at(first_user);
    let (opening, rest) = rest.split_at(rest.len().min(1));
    let [system, opening, _] = [system, opening, rest].map(|messages| {
        messages.iter().for_each(|message| write_message(message, marker));
        (marker.length() >= MIN_BYTES).then(|| marker.hash())
    });
    [system, opening]
}

fn write_message(message: &Message, marker: &mut Marker) {
    marker.write(message.role.as_bytes());
    match &message.content {
        Some(Content::Text(text)) => marker.write(text.as_bytes()),
        // Only the text, since clients move marks such as `cache_control` from turn to turn.
        Some(Content::Parts(parts)) => {
            let texts = parts.iter().filter_map(|part| part.get("text")?.as_str());
            texts.for_each(|text| marker.write(text.as_bytes()));
        }
        _ => {}
    }
    if let Some(calls) = message.other.get("tool_calls") {
        marker.write(calls.to_string().as_bytes());
    }
}

fn write_prompt(prompt: &PromptItem, marker: &mut Marker) {
    match prompt {
        PromptItem::Text(text) => marker.write(text.as_bytes()),
        PromptItem::TokenIds(ids) => marker.write_ids(ids),
        _ => {}
    }
}
