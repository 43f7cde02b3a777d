//! Routes control messages, from the worker's one subscription to the job that they name.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use inferry_schemas::{Control, Subjects};
use tokio::sync::mpsc;

/// Control messages that may wait for one job. More are dropped.
const BACKLOG: usize = 8;

#[derive(Default)]
pub(crate) struct Controls(Mutex<Routes>);

#[derive(Default)]
struct Routes {
    by_subject: HashMap<String, mpsc::Sender<Control>>,
    closed: bool,
}

/// One job's end of the routing.
pub(crate) struct Mailbox {
    controls: Arc<Controls>,
    subject: String,
    messages: mpsc::Receiver<Control>,
}

impl Controls {
    pub fn open_mailbox(self: &Arc<Self>, subjects: &Subjects, worker: &str) -> Mailbox {
        let subject = subjects.control(worker, &uuid::Uuid::new_v4().simple().to_string());
        let (sender, messages) = mpsc::channel(BACKLOG);
        let mut routes = self.routes();
        if !routes.closed {
            routes.by_subject.insert(subject.clone(), sender);
        }
        Mailbox { controls: Arc::clone(self), subject, messages }
    }

    pub fn deliver(&self, message: &async_nats::Message) {
        if let Some(job) = self.routes().by_subject.get(message.subject.as_str())
            && let Ok(control) = serde_json::from_slice(&message.payload)
        {
            let _ = job.try_send(control);
        }
    }

    /// Tells every job, later ones too, that the worker is stopping.
    pub fn close(&self) {
        *self.routes() = Routes { closed: true, ..Routes::default() };
    }

    fn routes(&self) -> MutexGuard<'_, Routes> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Mailbox {
    pub fn subject(&self) -> &str {
        &self.subject
    }

    /// `None` once the worker is stopping.
    pub async fn next(&mut self) -> Option<Control> {
        self.messages.recv().await
    }
}

impl Drop for Mailbox {
    fn drop(&mut self) {
        self.controls.routes().by_subject.remove(&self.subject);
    }
}
