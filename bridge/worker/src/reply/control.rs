//! All of a worker's replies, and the way of control messages to the one whose secret they name.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use async_nats::{Message, StatusCode, Subject};
use inferry_schemas::timing::REPLAY_WINDOW;
use inferry_schemas::{Control, ErrorKind, JobError, Tenant};
use parking_lot::Mutex;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use super::history::{Budget, History};
use super::link::Link;
use super::{Caller, Folded, Outlet, Reply, Stream, Watch, Whole};
use crate::Config;
use crate::bus::{Bus, last_token};
use crate::observe::{Counts, Meter};
use crate::placement::handover;

pub(crate) struct Replies {
    pub bus: Arc<Bus>,
    pub link: Arc<Link>,
    pub budget: Arc<Budget>,
    /// Fires when the jobs that are left must be handed back.
    pub stopping: CancellationToken,
    pub(super) engine_timeout: Duration,
    routes: Mutex<Routes>,
    pub(super) watched: Watched,
}

/// The jobs that run or wait, by their replies' addresses.
pub(super) type Watched = Arc<Mutex<HashMap<usize, Arc<Reply>>>>;

#[derive(Default)]
struct Routes {
    by_secret: HashMap<String, Route>,
    /// The jobs that have ended or moved, oldest first.
    lingering: VecDeque<(Instant, String)>,
}

/// A job that is on its way to a peer has both.
#[derive(Clone, Default)]
struct Route {
    here: Option<Arc<Reply>>,
    peer: Option<Subject>,
}

impl Replies {
    pub fn new(bus: Arc<Bus>, config: &Config) -> Self {
        Self {
            link: Arc::new(Link::new(Arc::clone(&bus))),
            budget: Arc::new(Budget::new(config.replay_job_bytes, config.replay_bytes)),
            stopping: CancellationToken::new(),
            engine_timeout: config.engine_timeout,
            routes: Mutex::default(),
            watched: Watched::default(),
            bus,
        }
    }

    /// A stream has the `secret` of its control subject. `None` if that is another job's.
    pub fn open(
        &self,
        caller: Caller,
        tenant: Tenant,
        secret: Option<String>,
        meter: Meter,
    ) -> Option<Arc<Reply>> {
        let nats = self.bus.nats.clone();
        let Some(secret) = secret else {
            return Some(Arc::new(Reply::new(
                nats,
                Outlet::Whole(Whole::new(caller)),
                None,
                meter,
            )));
        };
        let mut routes = self.routes.lock();
        if routes.by_secret.contains_key(&secret) {
            return None;
        }
        let control = self.bus.subjects.control(&self.bus.worker, &secret).into();
        let stream = Stream::new(
            caller,
            tenant,
            control,
            Arc::clone(&self.bus.direct),
            History::new(Arc::clone(&self.budget)),
        );
        let reply = Arc::new(Reply::new(nats, Outlet::Stream(stream), Some(secret.clone()), meter));
        routes.by_secret.insert(secret, Route { here: Some(Arc::clone(&reply)), peer: None });
        Some(reply)
    }

    pub fn open_row(&self, folded: Folded, meter: Meter) -> Arc<Reply> {
        Arc::new(Reply::new(self.bus.nats.clone(), Outlet::Row(folded), None, meter))
    }

    pub fn watch(&self, reply: Arc<Reply>, arrived: Instant) -> Watch {
        Watch::new(self, reply, arrived)
    }

    /// Those of the jobs that run or wait.
    pub fn all(&self) -> Vec<Arc<Reply>> {
        self.watched.lock().values().cloned().collect()
    }

    /// Passes the job's control messages on to this subject of a peer's, or no longer.
    pub fn forward(&self, reply: &Reply, peer: Option<Subject>) {
        let mut routes = self.routes.lock();
        if let Some(route) = reply.secret().and_then(|secret| routes.by_secret.get_mut(secret)) {
            route.peer = peer;
        }
    }

    /// Keeps the job's control subject working for a while, if its caller knows it.
    pub fn close(&self, reply: &Reply) {
        let Some(secret) = reply.secret().filter(|_| reply.presence.is_announced()) else {
            return self.forget(reply);
        };
        let mut routes = self.routes.lock();
        if let Some(route) = routes.by_secret.get_mut(secret).filter(|it| it.peer.is_some()) {
            route.here = None;
        }
        routes.lingering.push_back((Instant::now() + REPLAY_WINDOW, secret.to_owned()));
        drop(routes);
        self.expire();
    }

    pub fn forget(&self, reply: &Reply) {
        if let Some(secret) = reply.secret() {
            self.routes.lock().by_secret.remove(secret);
        }
    }

    pub fn tick(&self) {
        self.expire();
        self.link.send_echo();
    }

    pub fn deliver(&self, message: Message, counts: &Counts) {
        let route = self.routes.lock().by_secret.get(last_token(&message)).cloned();
        let Route { here, peer } = route.unwrap_or_default();
        if message.status == Some(StatusCode::NO_RESPONDERS) {
            return here.iter().for_each(|reply| reply.presence.note_unheard());
        }
        let Some(control) = Control::from_json(&message.payload) else { return };
        let asker = Caller::of(&message, &self.bus);
        if let Some(peer) = peer.as_ref().filter(|_| control != Control::Unheard) {
            handover::forward(&self.bus, peer.clone(), &message, asker.as_ref());
        }
        match (control, here, asker.filter(|_| peer.is_none())) {
            (Control::Cancel, Some(reply), _) => reply.presence.cancel(),
            (Control::Unheard, Some(reply), _) => reply.presence.note_unheard(),
            (Control::Renew, Some(reply), _) => reply.presence.note_renewal(),
            (Control::Replay { from }, Some(reply), Some(asker)) => {
                self.bus.in_background(async move { reply.replay(from, asker).await });
            }
            (Control::Replay { from }, None, Some(asker)) => {
                counts.replay(false).inc();
                let message = "the job is unknown here, or ended too long ago: use `resume`";
                let error = JobError::new(ErrorKind::ReplayGone, message);
                self.bus.in_background(async move { asker.refuse(from, &error).await });
            }
            _ => {}
        }
    }

    fn expire(&self) {
        let (mut routes, now) = (self.routes.lock(), Instant::now());
        while let Some((_, secret)) =
            routes.lingering.pop_front_if(|(end, _)| *end <= now || self.budget.is_tight())
        {
            routes.by_secret.remove(&secret);
        }
    }
}
