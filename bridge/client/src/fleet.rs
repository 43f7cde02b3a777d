//! What a client knows of the fleet: who serves what, and whether some of its workers have fallen silent.

use std::collections::{BTreeSet, HashMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use async_nats::StatusCode;
use bytes::Bytes;
use futures_util::StreamExt;
use inferry_schemas::{JobKind, ServedModel, Start, Tenant};
use parking_lot::Mutex;
use rand::seq::IteratorRandom;
use tokio::sync::OnceCell;
use tokio::time::{Instant, timeout_at};

use crate::{Client, Error};

/// How long a listing waits for the first worker.
const FIRST_WAIT: Duration = Duration::from_secs(2);
/// For a worker on another continent, 300 ms each way, and for each one after the last that answered.
const FAR_WAIT: Duration = Duration::from_millis(750);
const NEXT_WAIT: Duration = Duration::from_millis(200);
/// For those that are as near as the first.
const NEAR_WAIT: Duration = Duration::from_millis(30);
/// Many jobs that fail together ask only once.
const LISTING_LIFE: Duration = Duration::from_secs(1);
/// For this long after a worker served a model, "no responders" is taken for a restart.
const SERVED_FOR: Duration = Duration::from_secs(60);
/// A server goes on giving a frozen site its share of jobs for minutes.
const DETOUR_FOR: Duration = Duration::from_secs(60);
/// After a detour has failed too, as it does without permission to use that subject.
const NO_DETOUR_FOR: Duration = Duration::from_secs(20);
const MAX_MODELS: usize = 4096;
/// A detour goes where one of so many earlier jobs went, and so keeps to a mapping's shares.
const STARTS_KEPT: usize = 32;

type Listing = (Instant, Arc<OnceCell<Arc<[ServedModel]>>>);

#[derive(Debug, Default)]
pub(crate) struct Fleet {
    models: Mutex<HashMap<String, Model>>,
    listings: Mutex<HashMap<(Tenant, Option<String>), Listing>>,
}

#[derive(Debug, Default)]
struct Model {
    /// The workers that have lately started a job which was sent to the queue group of this name.
    starts: VecDeque<Arc<Way>>,
    served_until: Option<Instant>,
    detour_until: Option<Instant>,
    no_detour_until: Option<Instant>,
}

/// How to reach one worker.
#[derive(Debug)]
struct Way {
    worker: String,
    model: String,
    secret: String,
}

impl Fleet {
    /// A job that was sent to the queue group of `name` has started, at a worker with this `secret`.
    pub fn note_start(&self, name: &str, Start { worker, model, .. }: &Start, secret: &str) {
        let way = Arc::new(Way {
            worker: worker.clone(),
            model: model.clone(),
            secret: secret.to_owned(),
        });
        for name in BTreeSet::from([name, model]) {
            self.change(name, |it, now| {
                it.served_until = Some(now + SERVED_FOR);
                it.starts.push_front(Arc::clone(&way));
                it.starts.truncate(STARTS_KEPT);
            });
        }
    }

    pub fn note_served(&self, model: &str) {
        self.change(model, |it, now| it.served_until = Some(now + SERVED_FOR));
    }

    /// No worker has answered a job, which went to the queue group or by a detour.
    pub fn note_silence(&self, model: &str, was_detour: bool) {
        self.change(model, |it, now| match was_detour {
            true => it.no_detour_until = Some(now + NO_DETOUR_FOR),
            false => it.detour_until = Some(now + DETOUR_FOR),
        });
    }

    pub fn needs_detour(&self, model: &str) -> bool {
        let now = || Some(Instant::now());
        let is_due = |it: &Model| {
            it.detour_until > now() && it.no_detour_until <= now() && !it.starts.is_empty()
        };
        self.models.lock().get(model).is_some_and(is_due)
    }

    fn change(&self, model: &str, change: impl FnOnce(&mut Model, Instant)) {
        let (mut models, now) = (self.models.lock(), Instant::now());
        if let Some(known) = models.get_mut(model) {
            return change(known, now);
        }
        models.retain(|_, it| it.served_until.max(it.detour_until) > Some(now));
        if models.len() < MAX_MODELS {
            change(models.entry(model.to_owned()).or_default(), now);
        }
    }
}

impl Client {
    /// What the fleet serves to this tenant: one entry for each worker and each of its names, sorted by
    /// model. It takes most of a second, so that distant workers are heard.
    ///
    /// # Errors
    /// If the question can't be published.
    pub async fn models(&self) -> Result<Vec<ServedModel>, Error> {
        let far = Instant::now() + FAR_WAIT;
        self.list(|_| far.max(Instant::now() + NEXT_WAIT)).await
    }

    /// Whether a worker has served this model to this client, or a clone of it, in the last minute. A
    /// job for such a model waits out "no responders" as it does an outage.
    pub fn has_served(&self, model: &str) -> bool {
        self.fleet.models.lock().get(model).is_some_and(|it| it.served_until > Some(Instant::now()))
    }

    /// `deadline` says how long to listen on, after a worker's answer.
    async fn list(
        &self,
        mut deadline: impl FnMut(&ServedModel) -> Instant,
    ) -> Result<Vec<ServedModel>, Error> {
        let mut inbox = self.request(self.subjects.models(), Bytes::new()).await?;
        let (mut served, last_call) = (Vec::new(), Instant::now() + FIRST_WAIT);
        let mut until = last_call;
        while let Ok(Some(message)) = timeout_at(until, inbox.next()).await
            && message.status != Some(StatusCode::NO_RESPONDERS)
        {
            let worker = serde_json::from_slice::<ServedModel>(&message.payload).ok();
            if let Some(worker) = worker.filter(|it| !it.model.is_empty()) {
                self.fleet.note_served(&worker.model);
                until = last_call.min(deadline(&worker));
                served.push(worker);
            }
        }
        served.sort_by(|a, b| a.model.cmp(&b.model));
        Ok(served)
    }

    /// The workers that answer about as soon as the first that `is_wanted`, for jobs of this `model`.
    async fn nearest(
        &self,
        model: Option<&str>,
        is_wanted: impl Fn(&ServedModel) -> bool,
    ) -> Arc<[ServedModel]> {
        let cell = {
            let (mut listings, now) = (self.fleet.listings.lock(), Instant::now());
            listings.retain(|_, (asked, _)| now - *asked < LISTING_LIFE);
            let key = (self.tenant.clone(), model.map(str::to_owned));
            Arc::clone(&listings.entry(key).or_insert_with(|| (now, Arc::default())).1)
        };
        let mut until = Instant::now() + FAR_WAIT;
        let deadline = |worker: &ServedModel| {
            if is_wanted(worker) {
                until = until.min(Instant::now() + NEAR_WAIT);
            }
            until
        };
        let list = async || self.list(deadline).await.unwrap_or_default().into();
        Arc::clone(cell.get_or_init(list).await)
    }

    /// The subject of one worker that has just answered, while the queue group has some that don't.
    pub(crate) async fn detour(&self, kind: JobKind, model: &str) -> Option<String> {
        if !self.fleet.needs_detour(model) {
            return None;
        }
        let ways = self.fleet.models.lock().get(model)?.starts.clone();
        let is_known = |worker: &ServedModel| ways.iter().any(|way| way.worker == worker.worker);
        let workers = self.nearest(Some(model), is_known).await;
        let live = ways.iter().filter(|way| workers.iter().any(|it| it.worker == way.worker));
        let Some(way) = live.choose(&mut rand::rng()) else {
            // Whoever starts the next job is worth a try.
            self.fleet.change(model, |it, _| it.starts.clear());
            return None;
        };
        Some(self.subjects.direct(kind, &way.model, &way.secret))
    }

    /// Whether a job that is to wait for a worker has met silence only since there is none.
    pub(crate) async fn awaits_worker(&self, model: &str) -> bool {
        let serves = |worker: &ServedModel| worker.model == model;
        !self.retry.unserved.is_zero()
            && !self.nearest(Some(model), serves).await.iter().any(serves)
    }

    /// Fails if the first failure on a settled connection shows that nobody serves `model`. A stream
    /// that records jobs is a responder too, so with it `is_recorded` there is only silence.
    pub(crate) async fn check_served(
        &self,
        model: &str,
        error: &Error,
        is_recorded: bool,
        is_fresh: &mut bool,
    ) -> Result<(), Error> {
        let is_unserved = !self.is_unsettled()
            && std::mem::take(is_fresh)
            && self.retry.unserved.is_zero()
            && !self.has_served(model)
            && match error {
                Error::NoWorker { .. } => true,
                Error::Silent(_) if is_recorded => self.models().await.is_ok(),
                Error::Silent(_) => self.hides_absence_of(model).await,
                _ => false,
            };
        if !is_unserved {
            return Ok(());
        }
        let served = BTreeSet::from_iter(
            self.nearest(None, |_| true).await.iter().map(|it| it.model.clone()),
        );
        match self.has_served(model) {
            true => Ok(()),
            false => Err(Error::NoWorker {
                model: model.to_owned(),
                served: served.into_iter().collect(),
            }),
        }
    }

    /// Whether a job's silence means that nobody serves `model`. An old server gives no "no
    /// responders" across accounts, and only there is it right to go by who answers.
    async fn hides_absence_of(&self, model: &str) -> bool {
        let nobody = self.request(self.subjects.control("nobody", "none"), Bytes::new()).await;
        let Ok(mut nobody) = nobody else { return false };
        tokio::select! {
            biased;
            _ = nobody.next() => false,
            served = self.models() => served
                .is_ok_and(|all| !all.is_empty() && all.iter().all(|served| served.model != model)),
        }
    }
}
