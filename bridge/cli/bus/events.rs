//! What happens to the connection, in the log, without the repeats.

use std::collections::HashSet;

use async_nats::{ConnectOptions, Event, ServerError};
use inferry_schemas::Subjects;
use inferry_worker::Denied;
use parking_lot::Mutex;

/// A caller chooses its reply subject, and so can make up any number of families.
const MAX_CALLERS_FAMILIES: usize = 64;

struct Log {
    /// With its final dot.
    prefix: String,
    last: Option<Event>,
    denied: HashSet<String>,
    subscriptions: Denied,
}

pub fn log_events(
    options: ConnectOptions,
    fleet: &Subjects,
    subscriptions: Denied,
) -> ConnectOptions {
    let prefix = format!("{}.", fleet.prefix());
    let log = Mutex::new(Log { prefix, last: None, denied: HashSet::new(), subscriptions });
    options.event_callback(move |event| {
        log.lock().note(event);
        std::future::ready(())
    })
}

impl Log {
    fn note(&mut self, event: Event) {
        if event == Event::Connected {
            self.subscriptions.lock().clear();
        }
        if let Event::ServerError(ServerError::Other(complaint)) = &event
            && let Some((action, quoted)) = complaint.split_once('"')
            && action.starts_with("Permissions Violation")
        {
            let subject = quoted.split('"').next().unwrap_or_default();
            let (mut family, is_own) = self.family(subject);
            // Each of these is a service that the worker can't give. Its own subject is only a spare.
            if action.contains("Subscription")
                && quoted.contains("using queue")
                && !subject.contains("%%")
            {
                family = subject;
            }
            if action.contains("Subscription") && is_own {
                self.subscriptions.lock().insert(subject.to_owned());
            }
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
