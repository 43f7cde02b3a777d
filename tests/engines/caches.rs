//! Engines that say what they hold, and how busy they are.

use futures_util::StreamExt;
use futures_util::future::select_all;
use inferry_proto::smg::kv_event::Data;
use inferry_proto::smg::{EngineLoad, KvBlock, KvEvent, KvEventBatch, KvRemoved, KvStored};
use inferry_testkit::in_time;
use prost::Message;

use crate::*;

/// A vLLM with two ranks, and its stream of events.
struct Ranks {
    engine: Engine,
    worker: Worker,
    events: Call,
    numbers: [u64; 2],
}

impl Ranks {
    async fn start() -> Self {
        let server = Server { ranks: 2, passes_events: true, ..Server::new(Protocol::VllmSmg) };
        let engine = Engine::start(server);
        let worker = Worker::start(&["--engine", &engine.url()]).await;
        Self { events: engine.scripted.next_call().await, engine, worker, numbers: [0; 2] }
    }

    fn publish(&mut self, rank: usize, data: Option<Data>, load: Option<EngineLoad>) {
        self.numbers[rank] += u64::from(data.is_some());
        let (sequence_number, dp_rank) = (self.numbers[rank], Some(rank as i32));
        let events = Vec::from_iter(data.map(|data| KvEvent { data: Some(data) }));
        self.events
            .send_bytes(KvEventBatch { sequence_number, events, dp_rank, load }.encode_to_vec());
    }

    async fn rank_of(&self, prompt: &[u32]) -> u64 {
        let inbox = self.worker.stream(&json!({"prompt": prompt})).await;
        let open = self.engine.next_call().await;
        let rank = open.seen.0["rank"].as_u64().unwrap();
        open.answer(&[97], "stop", 0);
        last_frame(inbox).await;
        rank
    }

    /// Returns once all that was told has been read: it makes each rank the busier one in turn.
    async fn settle(&mut self, load: EngineLoad) {
        let load = EngineLoad { load_only: true, ..load };
        for busy in [0, 1] {
            self.publish(busy, None, Some(load));
            // With equal loads the ranks take turns.
            let is_shunned = async || {
                [self.rank_of(&[1]).await, self.rank_of(&[1]).await] == [1 - busy as u64; 2]
            };
            in_time("the load's effect", async { while !is_shunned().await {} }).await;
            self.publish(busy, None, Some(EngineLoad { load_only: true, ..EngineLoad::default() }));
        }
        let are_equal = async || self.rank_of(&[1]).await != self.rank_of(&[1]).await;
        in_time("equal loads", async { while !are_equal().await {} }).await;
    }
}

fn queue() -> EngineLoad {
    EngineLoad { waiting_requests: 3, ..EngineLoad::default() }
}

/// In blocks of 16 tokens, whose hashes count from `first`.
fn stored(prompt: &[u32], first: i64) -> Option<Data> {
    let block = |(ids, block_hash): (&[u32], _)| KvBlock { block_hash, token_ids: ids.to_vec() };
    let blocks = prompt.chunks(16).zip(first..).map(block).collect();
    Some(Data::Stored(KvStored { blocks, parent_block_hash: None }))
}

#[tokio::test]
async fn a_long_queue_or_a_full_cache_turns_calls_away() {
    let mut ranks = Ranks::start().await;
    ranks.settle(queue()).await;
    ranks.settle(EngineLoad { token_usage: 0.97, ..EngineLoad::default() }).await;
}

#[tokio::test]
async fn a_call_follows_the_events_and_after_a_gap_the_guess() {
    let (mut ranks, prompt) = (Ranks::start().await, Vec::from_iter(0..160));
    // Another worker has sent it.
    ranks.publish(1, stored(&prompt, 0), None);
    ranks.publish(0, stored(&prompt[..64], 0), None);
    ranks.settle(queue()).await;
    assert_eq!([ranks.rank_of(&prompt).await, ranks.rank_of(&prompt).await], [1, 1]);

    ranks.publish(1, Some(Data::Removed(KvRemoved { block_hashes: (2..10).collect() })), None);
    ranks.settle(queue()).await;
    assert_eq!([ranks.rank_of(&prompt).await, ranks.rank_of(&prompt).await], [0, 0]);

    let other = Vec::from_iter(50..210);
    let holder = ranks.rank_of(&other).await as usize;
    ranks.publish(holder, stored(&other, 100), None);
    ranks.numbers[holder] += 5;
    ranks.publish(holder, stored(&[7; 16], 200), None);
    ranks.settle(queue()).await;
    assert_eq!([ranks.rank_of(&other).await, ranks.rank_of(&other).await], [holder as u64; 2]);
}

#[tokio::test]
async fn bad_events_fail_no_job_and_the_worker_subscribes_again() {
    let mut ranks = Ranks::start().await;
    let load = Some(EngineLoad {
        running_requests: u32::MAX,
        waiting_requests: u32::MAX,
        token_usage: f64::NAN,
        load_only: false,
    });
    for dp_rank in [-1, 0, 1, 2, i32::MAX].map(Some) {
        let events = vec![KvEvent { data: None }, KvEvent { data: stored(&[1], i64::MAX - 1) }];
        ranks.events.send_bytes(
            KvEventBatch { sequence_number: u64::MAX, events, dp_rank, load }.encode_to_vec(),
        );
    }
    ranks.publish(0, Some(Data::Removed(KvRemoved { block_hashes: vec![i64::MAX - 1; 3] })), load);
    ranks.events.send_bytes(vec![0xff; 9]);
    ranks.events = ranks.engine.scripted.next_call().await;
    ranks.rank_of(&[1; 100]).await;
    assert!(!ranks.worker.process.stderr().contains("out of service"));
}

#[tokio::test]
async fn a_worker_whose_engine_has_dropped_a_prompt_tells_its_peers() {
    let server = Server { passes_events: true, ..Server::new(Protocol::VllmSmg) };
    let engines = [server.clone(), server].map(Engine::start);
    let log = "--log=info,inferry_worker=debug";
    let mut worker = Worker::start(&["--engine", &engines[0].url(), log]).await;
    let (tokenizer, events) = (tokenizer(), engines[0].scripted.next_call().await);
    let flags = ["--engine", &engines[1].url(), "--tokenizer", tokenizer.path().to_str().unwrap()];
    let mut peer = worker.bus.worker(INFERRY, &[&flags[..], &[log]].concat()).await;
    worker.process.logged("met a worker").await;
    peer.logged("met a worker").await;
    let events = [events, engines[1].scripted.next_call().await];
    let mut heard = worker.bus.nats.subscribe("llm.peer.v1.to.>").await.unwrap();

    let prompt = Vec::from_iter((0..160).map(|id| id % 150));
    let inbox = worker.stream(&json!({"prompt": prompt})).await;
    let (open, at, _) = select_all(engines.iter().map(|it| Box::pin(it.next_call()))).await;
    open.answer(&[97], "stop", 0);
    last_frame(inbox).await;
    // The engine's first events come late: after a broadcast, for which its worker looks at it.
    let mut broadcasts = worker.bus.nats.subscribe("llm.peer.v1.all.>").await.unwrap();
    let mut senders = std::collections::BTreeSet::new();
    while senders.len() < 2 {
        let message = in_time("a broadcast", broadcasts.next()).await.unwrap();
        senders.insert(serde_json::from_slice::<Value>(&message.payload).unwrap()["from"].as_u64());
    }
    let removed = Some(Data::Removed(KvRemoved { block_hashes: (4..10).collect() }));
    let changes = [stored(&prompt, 0), removed].map(|data| KvEvent { data }).into();
    events[at]
        .send_bytes(KvEventBatch { events: changes, ..KvEventBatch::default() }.encode_to_vec());
    let mut dropped = Value::Null;
    while dropped.is_null() {
        let message = in_time("the word", heard.next()).await.unwrap();
        dropped =
            serde_json::from_slice::<Value>(&message.payload).unwrap()["body"]["dropped"].clone();
    }
    assert_eq!(dropped["marks"].as_array().unwrap().len(), 6);
}
