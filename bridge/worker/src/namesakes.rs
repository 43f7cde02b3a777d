//! Keeps a name to one kind of vectors. Each worker that embeds tells the others of its name what
//! its engine makes of one input. Of two that disagree, the one that began to serve first goes on.

use std::time::Duration;

use async_nats::{SubscribeError, Subscriber};
use futures_util::StreamExt;
use inferry_generation::Pooling;
use inferry_schemas::Subjects;
use inferry_text::Model;
use serde::{Deserialize, Serialize};
use tokio::time::{Interval, MissedTickBehavior, interval, sleep, timeout};

use crate::bus::new_secret;

/// A worker that disagrees answers at once. This finds those that have missed each other.
const TELL_EVERY: Duration = Duration::from_secs(2);
/// How long a new worker listens for an objection, and how long it keeps still after one.
const HEARING: Duration = Duration::from_secs(1);

/// The other workers that embed under this worker's name.
pub struct Namesakes {
    nats: async_nats::Client,
    subject: String,
    pooling: Pooling,
    rank: Rank,
    heard: Subscriber,
    ticks: Interval,
}

/// The least goes first.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
struct Rank {
    is_waiting: bool,
    /// In Unix milliseconds.
    since: i64,
    id: String,
}

#[derive(Serialize, Deserialize)]
struct Claim {
    rank: Rank,
    dimensions: usize,
    sample: Vec<f32>,
}

impl Namesakes {
    /// Waits until no worker has other vectors under this name of the model's. `None` if it does not embed.
    pub async fn join(
        nats: &async_nats::Client,
        subjects: &Subjects,
        model: &Model,
        name: &str,
    ) -> Result<Option<Self>, SubscribeError> {
        let Some(pooling) = model.pooling().cloned() else { return Ok(None) };
        let (subject, mut has_warned) = (subjects.peer("vectors", name), false);
        let now = || jiff::Timestamp::now().as_millisecond();
        loop {
            let mut namesakes = Self {
                nats: nats.clone(),
                subject: subject.clone(),
                pooling: pooling.clone(),
                rank: Rank { is_waiting: true, since: now(), id: new_secret() },
                heard: nats.subscribe(subject.clone()).await?,
                ticks: interval(TELL_EVERY),
            };
            namesakes.ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
            if timeout(HEARING, namesakes.objection()).await.is_err() {
                (namesakes.rank.is_waiting, namesakes.rank.since) = (false, now());
                return Ok(Some(namesakes));
            } else if !std::mem::replace(&mut has_warned, true) {
                tracing::warn!(
                    model = name,
                    "waiting, since another worker gives other vectors under this name: its engine \
                     pools another way, or has other weights. Stop it, or set --model to another name"
                );
            }
            sleep(HEARING).await;
        }
    }

    /// Speaks for this worker, until one with other vectors turns out to go before it.
    pub async fn objection(&mut self) {
        loop {
            let message = tokio::select! {
                _ = self.ticks.tick() => None,
                Some(message) = self.heard.next() => Some(message),
            };
            if let Some(message) = message {
                let claim = serde_json::from_slice::<Claim>(&message.payload).ok();
                match claim.filter(|it| !self.pooling.is_like(it.dimensions, &it.sample)) {
                    Some(claim) if claim.rank < self.rank => return,
                    Some(claim) if claim.rank > self.rank => {}
                    _ => continue,
                }
            }
            let Pooling { dimensions, sample, .. } = self.pooling.clone();
            let claim = serde_json::to_vec(&Claim { rank: self.rank.clone(), dimensions, sample });
            let _ = self.nats.publish(self.subject.clone(), claim.unwrap_or_default().into()).await;
        }
    }
}
