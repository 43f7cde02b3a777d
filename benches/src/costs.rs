//! CPU, memory and a job's latency, beside SMG's.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use anyhow::ensure;
use futures_util::future::try_join_all;
use serde_json::{Value, json};

use crate::Bench;
use crate::caller::{Caller, chat, message, question};
use crate::engine::Behaviour;
use crate::prose::Prose;
use crate::report::{Comparison, Sample, figure};
use crate::subject::{Kind, Subject};
use crate::usage::Usage;

const TOKENS: u32 = 400;
const PROMPT_BYTES: usize = 32 << 10;
const SMG_WITH_CACHE: Kind =
    Kind::Smg { gateways: 1, flags: &["--policy", "round_robin", "--tokenizer-cache-enable-l1"] };

/// What a round of a load did.
pub struct Done {
    /// What its cost is divided by: tokens or jobs.
    count: usize,
    /// The same for every subject.
    pub answer: (String, usize),
    latency_ms: f64,
}

#[derive(Clone, Default)]
struct Costs {
    cpu_us: Sample,
    memory_mib: Sample,
    latency_ms: Sample,
}

/// Runs a load on each subject in turns, and checks that they all ask and answer the same.
async fn rounds<const N: usize>(
    bench: &Bench,
    kinds: [Kind; N],
    (interval_ms, engines): (u64, usize),
    load: impl AsyncFn(&Caller, u64) -> anyhow::Result<Done>,
) -> anyhow::Result<[Costs; N]> {
    let mut subjects = Vec::new();
    for kind in kinds {
        subjects.push(Subject::start(bench, kind, &Behaviour::paced(interval_ms), engines).await?);
    }
    let mut all = kinds.map(|_| Costs::default());
    for round in 0..bench.args.rounds {
        let mut expected = None;
        for ((subject, kind), costs) in subjects.iter().zip(kinds).zip(&mut all) {
            let (caller, traffic) = (&subject.callers[0], traffic(&subject.callers[0]));
            let (done, parts) = subject.measure(load(caller, round)).await?;
            let hashes = subject.engines.iter().map(|engine| engine.take_notes().prompts_hash);
            let seen = (hashes.fold(0, u64::wrapping_add), done.answer);
            let (ids, answer) = expected.get_or_insert(seen.clone());
            ensure!(*answer == seen.1, "the answers differ");
            ensure!(*ids == seen.0 || matches!(kind, Kind::Floor), "the prompts' ids differ");
            let micros = |usage: &Usage| usage.cpu.as_secs_f64() * 1e6 / done.count as f64;
            let total = Usage::total(&parts);
            costs.cpu_us.0.push(micros(&total));
            costs.memory_mib.0.push(total.peak_mib);
            costs.latency_ms.0.push(done.latency_ms);
            if bench.args.details {
                for (name, part) in &parts {
                    eprint!("{name} {} µs, {:.0} MiB; ", figure(micros(part)), part.peak_mib);
                }
                let bytes = (self::traffic(caller) - traffic) as usize / done.count;
                eprintln!("{bytes} bytes from NATS to the caller");
            }
        }
    }
    Ok(all)
}

fn traffic(caller: &Caller) -> u64 {
    match caller {
        Caller::Nats(client) => client.nats().statistics().in_bytes.load(Relaxed),
        Caller::Plain(nats) => nats.statistics().in_bytes.load(Relaxed),
        Caller::Http { .. } => 0,
    }
}

/// Runs all streams at once, to their end.
pub async fn streams(
    caller: &Caller,
    count: usize,
    tokens: u32,
    fields: &Value,
) -> anyhow::Result<Done> {
    let stream = async |number| {
        let received = caller.stream(chat(&question(number), tokens, fields.clone())).await?;
        anyhow::Ok((received.text, received.top_logprobs))
    };
    let mut answers = try_join_all((0..count).map(stream)).await?;
    answers.dedup();
    ensure!(answers.len() == 1, "the streams' answers differ");
    Ok(Done { count: count * tokens as usize, answer: answers.remove(0), latency_ms: f64::NAN })
}

pub async fn one_at_a_time(
    caller: &Caller,
    jobs: impl Iterator<Item = Value>,
) -> anyhow::Result<Done> {
    let (mut waits, mut text) = (Sample::default(), String::new());
    for job in jobs {
        let started = Instant::now();
        text = caller.stream(job).await?.text;
        waits.0.push(started.elapsed().as_secs_f64() * 1e3);
    }
    Ok(Done { count: waits.0.len(), answer: (text, 0), latency_ms: waits.median() })
}

pub fn new_prompts(seed: u64, count: usize, bytes: usize) -> impl Iterator<Item = Value> {
    let mut prose = Prose::new(seed);
    (0..count).map(move |_| chat(&[message("user", &prose.text(bytes))], 1, json!({})))
}

/// Conversations that each grow from 22 KB to 42 KB, by a question and an answer of 200 bytes each.
/// The cost of their first, new prompt counts too.
fn growing_conversations(seed: u64) -> impl Iterator<Item = Value> {
    let (mut prose, mut messages) = (Prose::new(seed), Vec::new());
    (0..500).map(move |job| {
        if job % 50 == 0 {
            messages = vec![message("user", &prose.text(1000))];
            for _ in 0..21 {
                messages.extend(["assistant", "user"].map(|role| message(role, &prose.text(500))));
            }
        }
        messages.extend(["assistant", "user"].map(|role| message(role, &prose.text(200))));
        chat(&messages, 1, json!({}))
    })
}

fn compare(
    load: &'static str,
    unit: &'static str,
    costs: [&Sample; 2],
    target: Option<f64>,
) -> Comparison {
    let [ours, theirs] = costs.map(Sample::clone);
    Comparison { load, unit, ours, theirs, target }
}

pub async fn tokens(bench: &Bench) -> anyhow::Result<Vec<Comparison>> {
    let stops = json!({"stop": ["\n\nUser:", "<|stop|>"]});
    let load = async |caller: &Caller, _| streams(caller, 256, TOKENS, &stops).await;
    let kinds = [Kind::Plain, Kind::NATS, Kind::SMG, Kind::HTTP, Kind::Floor];
    let [plain, client, smg, http, floor] = rounds(bench, kinds, (20, 1), load).await?;
    let cpu = |load, ours: &Costs, target| compare(load, "µs", [&ours.cpu_us, &smg.cpu_us], target);
    Ok(vec![
        cpu("A token, to a plain NATS caller", &plain, Some(3.0)),
        cpu("A token, to the Rust client", &client, Some(4.0)),
        cpu("A token, through the gateway", &http, Some(1.5)),
        cpu("A token, by a bare relay to a plain caller", &floor, None),
        compare("Memory at 256 streams", "MiB", [&plain.memory_mib, &smg.memory_mib], Some(2.0)),
    ])
}

pub async fn logprobs(bench: &Bench) -> anyhow::Result<Vec<Comparison>> {
    let fields = json!({"logprobs": true, "top_logprobs": 5});
    let load = async |caller: &Caller, _| streams(caller, 128, TOKENS, &fields).await;
    let [plain, smg] = rounds(bench, [Kind::Plain, Kind::SMG], (20, 1), load).await?;
    let load = "A token with top-5 logprobs, to a plain caller";
    Ok(vec![compare(load, "µs", [&plain.cpu_us, &smg.cpu_us], Some(2.5))])
}

pub async fn prompts(bench: &Bench) -> anyhow::Result<Vec<Comparison>> {
    let load = async |caller: &Caller, round| {
        one_at_a_time(caller, new_prompts(round, 250, PROMPT_BYTES)).await
    };
    let [new, smg] = rounds(bench, [Kind::NATS, Kind::SMG], (0, 1), load).await?;
    let load =
        async |caller: &Caller, round| one_at_a_time(caller, growing_conversations(round)).await;
    let [grown, cached] = rounds(bench, [Kind::NATS, SMG_WITH_CACHE], (0, 1), load).await?;
    let growing = "A growing chat, with SMG's tokenizer cache on";
    Ok(vec![
        compare("A new 32 KB prompt", "µs", [&new.cpu_us, &smg.cpu_us], Some(6.0)),
        compare(growing, "µs", [&grown.cpu_us, &cached.cpu_us], Some(2.0)),
    ])
}

pub async fn jobs(bench: &Bench) -> anyhow::Result<Vec<Comparison>> {
    let jobs = || (0..2000).map(|number| chat(&question(number), 1, json!({})));
    let load = async |caller: &Caller, _| one_at_a_time(caller, jobs()).await;
    let [nats, smg, http] =
        rounds(bench, [Kind::NATS, Kind::SMG, Kind::HTTP], (0, 1), load).await?;
    let latency = |load, ours: &Costs, target| {
        compare(load, "ms", [&ours.latency_ms, &smg.latency_ms], target)
    };
    Ok(vec![
        latency("A one-token job's latency, over NATS", &nats, Some(1.3)),
        latency("A one-token job's latency, through the gateway", &http, None),
    ])
}

/// Both fleets have eight engines. The prompts are long enough for workers to ask who has them cached.
pub async fn workers(bench: &Bench) -> anyhow::Result<Vec<Comparison>> {
    let load = async |caller: &Caller, round| {
        let user = |user| one_at_a_time(caller, new_prompts(16 * round + user, 200, 2000));
        let mut all = try_join_all((0..16).map(user)).await?;
        Ok(Done { count: all.iter().map(|done| done.count).sum(), ..all.remove(0) })
    };
    let eight = |flags| Kind::Inferry { workers: 8, gateways: 0, flags };
    let smg = Kind::Smg { gateways: 1, flags: &["--policy", "cache_aware"] };
    let kinds = [Kind::NATS, eight(&["--affinity-wait-ms", "0"]), eight(&[]), smg];
    let [one, apart, eight, smg] = rounds(bench, kinds, (0, 8), load).await?;
    let cpu = |load, ours: &Costs| compare(load, "µs", [&ours.cpu_us, &smg.cpu_us], None);
    Ok(vec![
        cpu("A 2 KB job, on one worker", &one),
        cpu("A 2 KB job, on eight workers without affinity", &apart),
        cpu("A 2 KB job, on eight workers", &eight),
    ])
}
