//! 1,000 streams, while workers, engines and NATS servers are killed, paused and restarted.
//! The seed fixes the faults' order and lengths, but not what they hit in flight.

#![cfg(test)]

mod faults;
mod fleet;
mod link;
mod streams;
mod usage;

use std::time::Duration;

use futures_util::future::join_all;
use inferry_client::Client;
use inferry_schemas::Encoding;
use inferry_testkit::{Inbox, PacedProcess};
use serde_json::Value;
use tokio::time::{Instant, sleep, timeout};

use fleet::Fleet;

const INFERRY: &str = env!("CARGO_BIN_EXE_inferry");
const STREAMS: usize = 1000;
/// Besides those.
const ABANDONED: u32 = 50;
const GAUGES: [&str; 4] = ["slots_busy", "jobs", "replay_bytes", "upload_bytes"];

struct Run {
    seed: u64,
    /// With partitions, longer pauses, and the loss of all servers at once.
    is_long: bool,
    /// No process gets a SIGKILL, so the usage records must be whole.
    is_gentle: bool,
    /// Of one token.
    pace: Duration,
    /// Of one worker. All three can't hold the peak, so the fleet is full.
    slots: usize,
    arrivals_for: Duration,
    faults_for: Duration,
    /// Between two faults of one lane, on average.
    rest: Duration,
    retry_for: Duration,
}

#[tokio::test]
#[ignore = "the other tests run it, as an engine's process"]
async fn paced_engine() {
    PacedProcess::main().await;
}

#[tokio::test]
async fn answers_outlive_kills_and_pauses() {
    survive(short_run()).await;
}

#[tokio::test]
async fn usage_records_add_up_through_restarts_and_pauses() {
    survive(Run { is_gentle: true, ..short_run() }).await;
}

fn short_run() -> Run {
    Run {
        seed: setting("CHAOS_SEED", 1),
        is_long: false,
        is_gentle: false,
        pace: Duration::from_millis(40),
        slots: 128,
        arrivals_for: Duration::from_secs(10),
        faults_for: Duration::from_secs(8),
        rest: Duration::from_millis(1500),
        // A loaded machine must not be taken for an outage.
        retry_for: Duration::from_secs(120),
    }
}

#[tokio::test]
#[ignore = "takes three minutes: ./dev chaos"]
async fn answers_outlive_a_long_run_with_partitions() {
    survive(Run {
        seed: setting("CHAOS_SEED", 1),
        is_long: true,
        is_gentle: false,
        pace: Duration::from_millis(700),
        slots: setting("CHAOS_SLOTS", 128) as usize,
        arrivals_for: Duration::from_secs(40),
        faults_for: Duration::from_secs(120),
        rest: Duration::from_secs(setting("CHAOS_REST", 15)),
        retry_for: Duration::from_secs(30),
    })
    .await;
}

fn setting(variable: &str, default: u64) -> u64 {
    std::env::var(variable).map_or(default, |value| value.parse().expect("a whole number"))
}

async fn survive(run: Run) {
    static ONE_AT_A_TIME: tokio::sync::Mutex<()> = tokio::sync::Mutex::const_new(());
    let _turn = ONE_AT_A_TIME.lock().await;
    let expected = streams::undisturbed().await;
    let expected = Vec::from_iter(expected.into_iter().cycle().take(STREAMS));
    let mut fleet = Fleet::of_servers().await;
    let ledger = usage::Ledger::open(fleet.direct("batch", 0).await).await;
    fleet.add_workers(run.pace, run.slots).await;
    let mut callers = Vec::new();
    for (user, tenant) in [("app", "a"), ("partner", "b"), ("app", "c")] {
        let caller = fleet.caller(user).await.with_tenant(tenant.parse().unwrap());
        let caller = caller.with_patience(run.retry_for).with_admission_patience(run.retry_for);
        callers.extend([caller.clone(), caller.with_encoding(Encoding::Bincode)]);
    }
    until_idle(&fleet).await;

    let began = Instant::now();
    let arrival = |number: usize, of: usize| -> (Client, Duration) {
        // 13 is no period of the jobs' features, so each caller gets jobs of every kind.
        let caller = callers[number % 13 % callers.len()].clone();
        (caller, run.arrivals_for.mul_f64(number as f64 / of as f64))
    };
    let readers = join_all((0..STREAMS).map(|number| {
        let (caller, delay) = arrival(number, STREAMS);
        tokio::spawn(async move {
            sleep(delay).await;
            streams::read(&caller, number).await
        })
    }));
    let quitters = join_all((0..ABANDONED).map(async |number| {
        let (caller, delay) = arrival(number as usize, ABANDONED as usize);
        sleep(delay).await;
        streams::abandon(&caller, run.pace * 2 * number).await;
    }));
    let work = async { tokio::join!(readers, quitters, faults::inflict(&mut fleet, &run)) };
    let (outcomes, _, faults) = timeout(Duration::from_secs(600), work).await.expect("an end");
    let (outcomes, readings): (Vec<_>, Vec<_>) = outcomes.into_iter().map(Result::unwrap).unzip();
    let ended = Instant::now();

    let mut wrong = 0;
    for ((got, wanted), reading) in outcomes.iter().zip(&expected).zip(&readings) {
        match got {
            Ok(got) if got == wanted => continue,
            Ok(got) => println!("got {got:?}\nnot {wanted:?}"),
            Err(error) => println!("{}, paused {:.0?}: {error}", wanted.id, reading.longest_pause),
        }
        wrong += 1;
    }
    assert_eq!(wrong, 0, "answers differ from their undisturbed ones");
    until_idle(&fleet).await;

    let choices: usize = expected.iter().map(|answer| answer.choices.len()).sum();
    let calls_of = |it: &fleet::Engine| it.earlier_calls + it.process.calls().unwrap().opened;
    let calls: usize = fleet.engines.iter().map(calls_of).sum();
    let tokens: u64 = expected.iter().map(|answer| answer.usage.completion_tokens).sum();
    let mut pauses = Vec::from_iter(readings.iter().map(|reading| reading.longest_pause));
    pauses.retain(|pause| !pause.is_zero());
    pauses.sort();
    let [median, p99, worst] = [50, 99, 100].map(|rank| pauses[(pauses.len() - 1) * rank / 100]);
    let resent = readings.iter().filter(|reading| reading.met_no_worker).count();
    println!("seed {}, {:.0?}, faults {faults:#?}", run.seed, ended - began);
    println!("{STREAMS} equal answers: {tokens} tokens, {choices} choices, {calls} engine calls");
    println!("a stream's longest pause: median {median:.1?}, p99 {p99:.1?}, worst {worst:.1?}");
    println!("{resent} fresh jobs found no worker; all was idle {:.0?} later", ended.elapsed());

    if run.is_gentle {
        ledger.assert_adds_up_to(&expected).await;
    }
    assert!(calls > choices + ABANDONED as usize, "no fault hit a running answer");
    for worker in &fleet.workers {
        let log = worker.earlier_log.clone() + &worker.process.stderr();
        let is_bad = |line: &&str| line.contains("panicked") || line.contains("Violation");
        assert_eq!(log.lines().find(is_bad), None);
    }
}

/// Waits until each server reaches every worker, and no call, slot or buffer is left.
async fn until_idle(fleet: &Fleet) {
    let deadline = Instant::now() + Duration::from_secs(90);
    for server in 0..fleet.servers.len() {
        let status = fleet.direct("status", server).await;
        while let Err(left) = leftovers(fleet, &status).await {
            assert!(Instant::now() < deadline, "{left}");
            sleep(Duration::from_millis(250)).await;
        }
    }
}

async fn leftovers(fleet: &Fleet, status: &async_nats::Client) -> Result<(), String> {
    let mut replies = Inbox::of(status, "$SRV.STATS.inferry", "").await;
    for _ in &fleet.workers {
        let reply = timeout(Duration::from_secs(1), replies.message()).await.ok();
        let stats = reply.and_then(|reply| serde_json::from_slice::<Value>(&reply.payload).ok());
        let data = &stats.ok_or("a worker does not answer")?["endpoints"][0]["data"];
        if GAUGES.iter().any(|gauge| data[gauge] != 0) {
            return Err(format!("a worker still holds {data}"));
        }
    }
    match fleet.engines.iter().find_map(|it| it.process.calls().filter(|calls| calls.open > 0)) {
        Some(calls) => Err(format!("an engine still has {calls:?}")),
        None => Ok(()),
    }
}
