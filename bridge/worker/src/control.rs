//! Control messages, from the worker's one subscription to the job whose secret they name.

use std::collections::{HashMap, VecDeque};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use async_nats::{Message, StatusCode, Subject};
use inferry_schemas::{Control, ErrorKind, JobError};
use tokio::time::Instant;

use crate::caller::Caller;
use crate::history::Budget;
use crate::reply::Reply;
use crate::{Shared, lock, moving};

/// How long a job's control subject works once the job has ended or moved.
const LINGER: Duration = Duration::from_secs(10);

#[derive(Clone)]
pub(crate) enum Route {
    Here(Arc<Reply>),
    /// To this slot of another worker.
    Moved(Subject),
}

pub(crate) struct Controls {
    pub budget: Arc<Budget>,
    routes: Mutex<Routes>,
}

#[derive(Default)]
struct Routes {
    by_secret: HashMap<String, Route>,
    /// Oldest first.
    lingering: VecDeque<(Instant, String)>,
}

impl Controls {
    pub fn new(budget: Budget) -> Self {
        Self { budget: Arc::new(budget), routes: Mutex::default() }
    }

    pub fn open(&self, secret: &str, reply: &Arc<Reply>) {
        lock(&self.routes).by_secret.insert(secret.to_owned(), Route::Here(Arc::clone(reply)));
    }

    /// Keeps `route` for a while, in place of the job's own.
    pub fn close(&self, secret: String, route: Option<Route>) {
        let mut routes = lock(&self.routes);
        if routes.by_secret.remove(&secret).is_some()
            && let Some(route) = route
        {
            routes.by_secret.insert(secret.clone(), route);
            routes.lingering.push_back((Instant::now() + LINGER, secret));
        }
        drop(routes);
        self.expire();
    }

    pub fn expire(&self) {
        let (mut routes, now) = (lock(&self.routes), Instant::now());
        while let Some((_, secret)) =
            routes.lingering.pop_front_if(|(end, _)| *end <= now || self.budget.is_tight())
        {
            routes.by_secret.remove(&secret);
        }
    }
}

pub(crate) fn deliver(shared: &Shared, message: Message) {
    let route = lock(&shared.controls.routes).by_secret.get(crate::secret(&message)).cloned();
    if message.status == Some(StatusCode::NO_RESPONDERS) {
        if let Some(Route::Here(reply)) = route {
            reply.presence.note_unheard();
        }
        return;
    }
    let Some(control) = Control::from_json(&message.payload) else { return };
    match (route, control, Caller::of(&message, &shared.nats, &shared.config.subjects)) {
        (Some(Route::Moved(slot)), _, asker) => moving::forward(shared, slot, message, asker),
        (Some(Route::Here(reply)), Control::Cancel, _) => reply.presence.cancel(),
        (Some(Route::Here(reply)), Control::Renew, _) => reply.presence.note_renewal(),
        (Some(Route::Here(reply)), Control::Replay { from }, Some(asker)) => {
            shared.errand(async move { reply.replay(from, asker).await });
        }
        (None, Control::Replay { from }, Some(asker)) => {
            shared.counts.replay(false).inc();
            let message = "the job is unknown here, or ended too long ago: use `resume`";
            let error = JobError::new(ErrorKind::ReplayGone, message);
            shared.errand(async move { asker.refuse(from, &error).await });
        }
        _ => {}
    }
}
