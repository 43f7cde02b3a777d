//! What a scheduler makes of messages that it should not have got.

use std::time::Instant;

use inferry_scheduler::message::{Body, GrantId, Message, PeerId};
use inferry_scheduler::{
    Action, Config, Event, JobId, Movable, Policy, Refusal, Rules, Scheduler, TenantId, Ticket,
};
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};
use serde_json::{Value, json};

use crate::scenario::{LIVE, ms};
use crate::traffic::prefix_of;

struct Worker(Scheduler, Instant);

impl Worker {
    fn new(id: u64) -> Self {
        let (fingerprint, slots, batch_slots, max_queue) = (1, 1, 1, 8);
        let config = Config {
            id: PeerId(id),
            fingerprint,
            site: 0,
            slots,
            batch_slots,
            max_queue,
            affinity_wait: ms(50),
        };
        let now = Instant::now();
        Self(Scheduler::new(config, now), now)
    }

    fn handle(&mut self, event: Event) -> Vec<Action> {
        self.0.handle(self.1, event);
        std::iter::from_fn(|| self.0.poll_action()).collect()
    }

    /// The last message that an event makes it send.
    fn says(&mut self, event: Event) -> Message {
        let mut messages = self.handle(event).into_iter().filter_map(|action| match action {
            Action::Send(_, it) | Action::Broadcast(it) | Action::Move(.., it) => Some(it),
            _ => None,
        });
        messages.next_back().unwrap()
    }

    fn job(&self, id: u64) -> Event {
        let movable = Some(Movable { bytes: 1, is_pinned: false, streams: true });
        let (tenant, deadline, max_tokens, is_row, prefix) = Default::default();
        let ticket = Ticket {
            tenant,
            class: LIVE,
            arrived: self.1,
            deadline,
            max_tokens,
            is_row,
            movable,
            prefix,
        };
        Event::Arrived(JobId(id), ticket)
    }
}

#[test]
fn a_repeated_or_late_message_changes_nothing() {
    let (mut full, mut free) = (Worker::new(1), Worker::new(2));
    let hello = free.says(Event::Timeout);
    free.handle(Event::Received(full.says(Event::Received(hello))));
    full.handle(full.job(1));
    let ask = full.says(full.job(2));
    let grant = free.says(Event::Received(ask.clone()));
    let offer = full.says(Event::Received(grant.clone()));
    full.handle(full.job(3));
    assert!(full.handle(Event::Received(grant)).is_empty());

    let taken = free.says(Event::Offered(JobId(1), offer.clone()));
    let again = free.handle(Event::Offered(JobId(2), offer));
    assert!(matches!(again[..], [Action::Refuse(JobId(2), Refusal::NotGranted)]));
    assert!(matches!(full.handle(Event::Received(taken.clone()))[0], Action::Moved(JobId(2))));
    let returned =
        Message { body: Body::Returned { grant: GrantId(1), job: JobId(2) }, ..taken.clone() };
    for late in [taken, returned] {
        assert!(full.handle(Event::Received(late)).is_empty());
    }
    free.handle(Event::Ended(JobId(1)));
    assert!(free.handle(Event::Received(ask)).is_empty());
    assert_eq!(free.0.holdings().slots_busy, 0);
}

#[test]
fn only_a_whole_message_of_this_version_is_read() {
    let hello = Worker::new(1).says(Event::Timeout);
    let text = hello.encode();
    assert_eq!(
        Message::decode(text.replace("\"seq\"", "\"new\":1,\"seq\"").as_bytes()),
        Some(hello)
    );
    let bad = [
        text.replace("\"version\":1", "\"version\":2"),
        text.replace("\"body\":\"status\"", "\"body\":\"novel\""),
        text[..text.len() - 1].to_owned(),
        text.clone() + &" ".repeat(1 << 20),
        String::new(),
    ];
    for bad in bad {
        assert_eq!(Message::decode(bad.as_bytes()), None);
    }
}

/// Replaces some numbers by extreme ones.
fn garble(value: &mut Value, random: &mut StdRng) {
    let extremes =
        [0, 1, 2, -1, i32::MIN.into(), i32::MAX.into(), u32::MAX.into(), i64::MAX, i64::MIN];
    match value {
        Value::Number(_) if random.random_bool(0.1) => *value = json!(extremes.choose(random)),
        Value::Array(items) => items.iter_mut().take(4).for_each(|item| garble(item, random)),
        Value::Object(fields) => fields.values_mut().for_each(|field| garble(field, random)),
        _ => {}
    }
}

#[test]
fn no_number_in_a_message_makes_a_scheduler_panic_or_keep_a_slot() {
    let mut random = StdRng::seed_from_u64(1);
    let mut workers = [0, 1].map(Worker::new);
    let (max_concurrency, tokens_per_minute) = (1.try_into().ok(), 100_000.try_into().ok());
    let limited = Rules { weight: 2.0, max_concurrency, tokens_per_minute: None };
    let rationed = Rules { tokens_per_minute, ..limited };
    let policy = Policy {
        listed: [(TenantId(0), Rules::default()), (TenantId(2), rationed)].into(),
        unlisted: limited,
    };
    workers.iter_mut().for_each(|worker| drop(worker.handle(Event::Policy(policy.clone()))));
    let (mut events, mut delivered) = (Vec::new(), 0);
    for id in 0..20_000 {
        workers.iter_mut().for_each(|worker| worker.1 += ms(20));
        let (at, mut job) = (random.random_range(0..2), workers[0].job(id));
        if let Event::Arrived(_, ticket) = &mut job {
            (ticket.tenant, ticket.prefix) = (TenantId(id % 2), Some(prefix_of(&[id % 5])));
        }
        events.extend([(at, job), (at, Event::Spent(TenantId(2), 1)), (at, Event::Timeout)]);
        events.extend([0, 1].map(|at| (at, Event::Ended(JobId(id.wrapping_sub(3))))));
        while let Some((at, event)) = events.pop() {
            for action in workers[at].handle(event) {
                let (Action::Send(_, sent) | Action::Broadcast(sent) | Action::Move(.., sent)) =
                    action
                else {
                    continue;
                };
                let mut value = json!(sent);
                garble(&mut value, &mut random);
                // Garbled wants can keep two workers talking, so some messages are lost.
                let read = Message::decode(value.to_string().as_bytes())
                    .filter(|_| random.random_bool(0.9));
                delivered += usize::from(read.is_some());
                events.extend(read.map(|message| match message.body {
                    Body::Job { .. } => (1 - at, Event::Offered(JobId(u64::MAX), message)),
                    _ => (1 - at, Event::Received(message)),
                }));
                workers[1 - at].handle(Event::Ended(JobId(u64::MAX)));
            }
        }
    }
    assert!(delivered > 20_000);
    for worker in &mut workers {
        worker.handle(Event::Drain);
        (19_990..20_000)
            .chain([u64::MAX])
            .for_each(|id| drop(worker.handle(Event::Ended(JobId(id)))));
        worker.1 += ms(1000);
        worker.handle(Event::Timeout);
        assert_eq!(worker.0.holdings().slots_busy, 0);
    }
}
