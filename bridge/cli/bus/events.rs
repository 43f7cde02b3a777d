//! What happens to the connection, in the log, without the repeats.

use std::collections::HashSet;
use std::sync::Mutex;

use async_nats::{ConnectOptions, Event, ServerError};
use inferry_schemas::Subjects;

/// A caller chooses its reply subject, and so can make up any number of families.
const MAX_CALLERS_FAMILIES: usize = 64;

struct Log {
    /// With its final dot.
    prefix: String,
    last: Option<Event>,
    denied: HashSet<String>,
}

pub fn log_events(options: ConnectOptions, fleet: &Subjects) -> ConnectOptions {
    let prefix = format!("{}.", fleet.prefix());
    let log = Mutex::new(Log { prefix, last: None, denied: HashSet::new() });
    options.event_callback(move |event| {
        if let Ok(mut log) = log.lock() {
            log.note(event);
        }
        std::future::ready(())
    })
}

impl Log {
    fn note(&mut self, event: Event) {
        if let Event::ServerError(ServerError::Other(complaint)) = &event
            && let Some((action, quoted)) = complaint.split_once('"')
            && action.starts_with("Permissions Violation")
        {
            let (family, is_own) = self.family(quoted.split('"').next().unwrap_or_default());
            let has_room = is_own || self.denied.len() < MAX_CALLERS_FAMILIES;
            if has_room && self.denied.insert(format!("{action}{family}")) {
                tracing::warn!("NATS: {event} (further ones under {family} are logged at debug)");
            } else {
                tracing::debug!("NATS: {event}");
            }
        // An outage repeats its event twice a second.
        } else if self.last.replace(event.clone()).as_ref() != Some(&event) {
            match event {
                Event::Connected | Event::Closed => tracing::info!("NATS: {event}"),
                _ => tracing::warn!("NATS: {event}"),
            }
        }
    }

    /// As `llm.usage`, `$JS.ACK` or `_INBOX`, and whether it is one that no caller can choose.
    fn family<'a>(&self, subject: &'a str) -> (&'a str, bool) {
        let root = match subject.split_once('.') {
            _ if subject.starts_with(&self.prefix) => self.prefix.len(),
            Some((first, _)) if first.starts_with('$') => first.len() + 1,
            _ => 0,
        };
        let end = subject[root..].find('.').map_or(subject.len(), |at| root + at);
        (&subject[..end], root > 0)
    }
}
