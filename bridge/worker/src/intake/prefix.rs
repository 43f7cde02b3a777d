//! What a job's prompt starts with, read off its fields, so that only one worker tokenizes it.

use inferry_affinity::{PrefixHasher, PrefixHashes, hash};
use inferry_scheduler::MIN_PREFIX_BYTES;
use inferry_schemas::{Content, ImageUrl, Job, Message, PromptItem};

/// `None` for a prompt that is too short to look for. With a `salt` it is like no other tenant's,
/// or where it goes would tell whether that one had sent it.
pub(super) fn of(job: &Job, salt: Option<&str>) -> Option<PrefixHashes> {
    let mut hasher = PrefixHasher::default();
    let salt = salt.map(|salt| format!("\0{salt}\0")).unwrap_or_default();
    hasher.write(salt.as_bytes());
    // Templates put the tools at the start.
    job.tools.iter().flatten().for_each(|tool| hasher.write(tool.to_string().as_bytes()));
    job.messages.iter().flatten().for_each(|message| write_message(message, &mut hasher));
    match job.prompt.as_ref().and_then(|prompt| prompt.as_slice().first()) {
        Some(PromptItem::Text(text)) => hasher.write(text.as_bytes()),
        Some(PromptItem::TokenIds(ids)) => hasher.write_ids(ids),
        _ => {}
    }
    let prefix = hasher.finish(job.cache_key().map(|key| salt + key).as_deref());
    (prefix.worth(prefix.marks.len(), prefix.key.is_some()) >= MIN_PREFIX_BYTES).then_some(prefix)
}

fn write_message(message: &Message, hasher: &mut PrefixHasher) {
    hasher.write(message.role.as_bytes());
    match &message.content {
        Some(Content::Text(text)) => hasher.write(text.as_bytes()),
        // Only text and images, since clients move marks such as `cache_control` from turn to turn.
        Some(Content::Parts(parts)) => {
            for part in parts {
                if let Some(text) = part.get("text").and_then(|text| text.as_str()) {
                    hasher.write(text.as_bytes());
                } else if let Some(url) = ImageUrl::url_in(part) {
                    hasher.write_image(hash(&[url.as_bytes()]));
                }
            }
        }
        _ => {}
    }
    if let Some(calls) = message.other.get("tool_calls") {
        hasher.write(calls.to_string().as_bytes());
    }
}
