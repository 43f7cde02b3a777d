//! Reads a stream in order. Many messages come through a consumer. A few are asked for one by one,
//! and so are all where an account allows no more consumers.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use futures_util::future::try_join_all;
use serde_json::json;

use crate::jetstream::{Consumer, Stored};
use crate::{Error, Info};

const MESSAGES_PER_PULL: usize = 4096;
/// Each may have 1 MiB, and the server drops a connection that is 64 MiB behind.
const GETS_AT_ONCE: u64 = 32;
/// More than either is worth a consumer.
const FEW_MESSAGES: u64 = 512;
const FEW_BYTES: u64 = 8 << 20;
/// The server removes a consumer that is not used for this long.
const CONSUMER_LIFE: Duration = Duration::from_secs(4);

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Wanted {
    /// Of every message.
    Headers,
    All,
    /// The messages of this kind, whole. Others may come too.
    Whole(&'static str),
}

pub(crate) struct Reader {
    wanted: Wanted,
    /// The last message that has been handed out or passed over.
    pub seq: u64,
    ahead: VecDeque<Stored>,
    /// With how many messages it has delivered, and when it was last used.
    consumer: Option<(Consumer, u64, Instant)>,
    refused: Option<Instant>,
}

impl Reader {
    pub fn new(wanted: Wanted, seq: u64) -> Self {
        Self { wanted, seq, ahead: VecDeque::new(), consumer: None, refused: None }
    }

    pub fn want(&mut self, wanted: Wanted) {
        if self.wanted != wanted {
            *self = Self::new(wanted, self.seq);
        }
    }

    /// `None` at the last message that `info` knows of, or that a lagging replica has. After an error
    /// it may be called again.
    pub async fn next(&mut self, info: &Info) -> Result<Option<Stored>, Error> {
        while self.ahead.is_empty() {
            self.seq = self.seq.max(info.first_seq.saturating_sub(1));
            let before = self.seq;
            if before < info.last_seq && !self.pull(info).await? {
                self.get(info).await?;
            }
            if self.ahead.is_empty() && self.seq == before {
                return Ok(None);
            }
        }
        Ok(self.ahead.pop_front().inspect(|stored| self.seq = stored.seq))
    }

    /// False if there is no consumer to pull from.
    async fn pull(&mut self, info: &Info) -> Result<bool, Error> {
        let alive = self.consumer.take().filter(|(.., used)| used.elapsed() < CONSUMER_LIFE / 2);
        let (consumer, mut delivered) = match alive {
            Some((consumer, delivered, _)) => (consumer, delivered),
            None => match self.new_consumer(info).await? {
                Some(consumer) => (consumer, 0),
                None => return Ok(false),
            },
        };
        let pulled = info.batch.pull(&consumer.name, consumer.limit(MESSAGES_PER_PULL)).await?;
        for pulled in pulled {
            delivered += 1;
            if pulled.consumer_seq != delivered {
                return Err(Error::unavailable("part of the batch was lost on the way"));
            }
            self.ahead.push_back(pulled.stored);
        }
        self.consumer = Some((consumer, delivered, Instant::now()));
        Ok(true)
    }

    async fn new_consumer(&mut self, info: &Info) -> Result<Option<Consumer>, Error> {
        let left = info.last_seq - self.seq;
        let bytes = left.saturating_mul(info.bytes / info.messages.max(1));
        let is_refused = self.refused.is_some_and(|at| at.elapsed() < CONSUMER_LIFE);
        if info.allows_direct() && (is_refused || left <= FEW_MESSAGES && bytes <= FEW_BYTES) {
            return Ok(None);
        }
        let mut config = json!({
            "deliver_policy": "by_start_sequence",
            "opt_start_seq": self.seq + 1,
            "ack_policy": "none",
            "inactive_threshold": CONSUMER_LIFE.as_nanos() as u64,
            "mem_storage": true,
            "num_replicas": 1,
        });
        match self.wanted {
            Wanted::Headers => config["headers_only"] = true.into(),
            Wanted::All => {}
            Wanted::Whole(kind) => config["filter_subject"] = info.batch.subject(kind, ">").into(),
        }
        let stream = &info.batch.stream;
        let request = json!({"stream_name": stream, "config": config});
        match info.batch.store.api(&format!("CONSUMER.CREATE.{stream}"), request).await {
            Err(Error::NoMoreConsumers) if info.allows_direct() => {
                self.refused = Some(Instant::now());
                Ok(None)
            }
            outcome => outcome.map(Some),
        }
    }

    async fn get(&mut self, info: &Info) -> Result<(), Error> {
        let seqs = self.seq + 1..=info.last_seq.min(self.seq + GETS_AT_ONCE);
        let found = try_join_all(seqs.clone().map(|seq| info.batch.at(seq))).await?;
        // Without gaps in the stream, a message that is not found is one that a replica lacks yet.
        if info.removed() >= info.first_seq.max(1) {
            self.ahead.extend(found.into_iter().flatten());
            self.seq = if self.ahead.is_empty() { *seqs.end() } else { self.seq };
        } else {
            self.ahead.extend(found.into_iter().map_while(|stored| stored));
        }
        Ok(())
    }
}
