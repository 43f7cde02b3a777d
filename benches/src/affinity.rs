//! How much of the prompts four engines find in their caches, and how evenly they are loaded.

use std::time::Duration;

use futures_util::future::try_join_all;
use rand::RngExt;
use serde_json::json;

use crate::Bench;
use crate::caller::{chat, message};
use crate::engine::{Behaviour, Engine};
use crate::prose::Prose;
use crate::report::{Sample, print_head, print_row};
use crate::subject::{Kind, Subject};

const ENGINES: usize = 4;
const USERS: u64 = 48;
const JOBS_PER_USER: usize = 16;
/// Half of what all users' longest conversations take together.
const CACHE_TOKENS: usize = 64_000;
const CACHE_AWARE: &[&str] = &["--policy", "cache_aware"];

const SUBJECTS: [(&str, Kind); 6] = [
    ("Random choice", Kind::Smg { gateways: 1, flags: &["--policy", "random"] }),
    ("SMG `cache_aware`", Kind::Smg { gateways: 1, flags: CACHE_AWARE }),
    ("SMG `cache_aware`, 2 gateways", Kind::Smg { gateways: 2, flags: CACHE_AWARE }),
    ("inferry, 1 worker", Kind::Inferry { workers: 1, gateways: 1, flags: &[] }),
    ("inferry, 4 workers", Kind::Inferry { workers: 4, gateways: 1, flags: &[] }),
    ("inferry, 4 workers, 2 gateways", Kind::Inferry { workers: 4, gateways: 2, flags: &[] }),
];

struct Workload {
    name: &'static str,
    system_bytes: usize,
    turns: usize,
}

const WORKLOADS: [Workload; 3] = [
    Workload { name: "Chats of 8 turns", system_bytes: 0, turns: 8 },
    Workload { name: "One 8 KB system prompt, 1 turn", system_bytes: 8000, turns: 1 },
    Workload { name: "One 8 KB system prompt, 8 turns", system_bytes: 8000, turns: 8 },
];

pub async fn run(bench: &Bench) -> anyhow::Result<()> {
    let prefill = Duration::from_micros(20);
    let behaviour = Behaviour { cache_tokens: CACHE_TOKENS, prefill, ..Behaviour::paced(20) };
    let mut rows = WORKLOADS.map(|_| Vec::new());
    for (name, kind) in SUBJECTS {
        let subject = Subject::start(bench, kind, &behaviour, ENGINES).await?;
        for ((workload, rows), number) in WORKLOADS.iter().zip(&mut rows).zip(0..) {
            let mut samples: [Sample; 3] = Default::default();
            for round in 0..bench.args.rounds {
                let figures = workload.run(&subject, (round * 10 + number) * 1000).await?;
                samples.iter_mut().zip(figures).for_each(|(sample, it)| sample.0.push(it));
            }
            let [cached, calls, moment] = samples;
            rows.push([
                name.into(),
                cached.with_spread("%"),
                calls.with_spread(""),
                moment.with_spread(""),
            ]);
        }
    }
    for (workload, rows) in WORKLOADS.iter().zip(rows) {
        let columns = ["", "Cached", "Busiest ÷ mean, of all calls", "Of calls at one moment"];
        print_head(workload.name, &columns);
        rows.iter().for_each(|row| print_row(row));
    }
    Ok(())
}

impl Workload {
    /// The share of cached tokens in percent, and the two measures of balance.
    async fn run(&self, subject: &Subject, seed: u64) -> anyhow::Result<[f64; 3]> {
        let system = Prose::new(seed).text(self.system_bytes);
        let users = (1..=USERS).map(|user| self.user(subject, &system, Prose::new(seed + user)));
        let mut moments = Vec::new();
        let watch = async {
            loop {
                tokio::time::sleep(Duration::from_millis(10)).await;
                moments.push(Vec::from_iter(subject.engines.iter().map(Engine::running)));
            }
        };
        tokio::select! {
            outcome = subject.measure(try_join_all(users)) => drop(outcome?),
            () = watch => {}
        }
        let notes = Vec::from_iter(subject.engines.iter().map(Engine::take_notes));
        let cached: usize = notes.iter().map(|notes| notes.cached_tokens).sum();
        let all: usize = notes.iter().map(|notes| notes.prompt_tokens).sum();
        let calls = Vec::from_iter(notes.iter().map(|notes| notes.calls));
        Ok([100.0 * cached as f64 / all as f64, imbalance(&[calls]), imbalance(&moments)])
    }

    async fn user(&self, subject: &Subject, system: &str, mut prose: Prose) -> anyhow::Result<()> {
        let mut messages = Vec::new();
        for job in 0..JOBS_PER_USER {
            if job % self.turns == 0 {
                messages = Vec::from_iter((!system.is_empty()).then(|| message("system", system)));
            }
            tokio::time::sleep(Duration::from_millis(prose.random.random_range(0..200))).await;
            let bytes = prose.random.random_range(400..2400);
            messages.push(message("user", &prose.text(bytes)));
            // As behind a load balancer, any turn may go to any gateway.
            let caller =
                &subject.callers[prose.random.random::<u32>() as usize % subject.callers.len()];
            let received =
                caller.stream(chat(&messages, prose.random.random_range(5..15), json!({}))).await?;
            messages.push(message("assistant", &received.text));
        }
        Ok(())
    }
}

/// The busiest engine's load over the mean, across these counts.
fn imbalance(counts: &[Vec<usize>]) -> f64 {
    let busiest: usize = counts.iter().filter_map(|loads| loads.iter().max()).sum();
    (busiest * ENGINES) as f64 / counts.iter().flatten().sum::<usize>() as f64
}
