//! A full fleet: who gets the next slot, and what is refused.

use std::time::Duration;

use futures_util::future::{join_all, select_all};
use futures_util::{StreamExt, TryStreamExt};
use inferry_client::Error;
use inferry_schemas::Job;
use inferry_testkit::{Call, PacedEngine, chunk, in_time};

use crate::*;

async fn paced(
    bus: &Bus,
    count: usize,
    pace_ms: u64,
    flags: &[&str],
) -> Vec<(PacedEngine, Process)> {
    let start = async |_| {
        let engine = PacedEngine::start(Duration::from_millis(pace_ms));
        let worker = bus.worker(INFERRY, &[&["--engine", &engine.url()], flags].concat()).await;
        (engine, worker)
    };
    join_all((0..count).map(start)).await
}

fn tokens(count: i64) -> Job {
    let mut job = Job::completion("x");
    (job.max_tokens, job.ignore_eos) = (Some(count), Some(true));
    job
}

/// Waits until what these many workers hold, by `$SRV.STATS`, is as wanted.
async fn until_held(
    bus: &Bus,
    subject: &str,
    workers: usize,
    is_wanted: impl Fn(&[Value]) -> bool,
) {
    let mut every = tokio::time::interval(Duration::from_millis(50));
    let watching = async {
        loop {
            let (mut replies, mut held) = (bus.send(subject, "").await, Vec::new());
            for _ in 0..workers {
                held.push(replies.any_frame().await["endpoints"][0]["data"].take());
            }
            if is_wanted(&held) {
                return;
            }
            every.tick().await;
        }
    };
    in_time("the workers' holdings", watching).await;
}

async fn until_waiting(bus: &Bus, workers: usize, jobs: u64) {
    let waiting = |held: &Value| held["jobs_waiting"].as_u64().unwrap();
    until_held(bus, "$SRV.STATS", workers, |all| all.iter().map(waiting).sum::<u64>() == jobs)
        .await;
}

async fn next_call(engines: &[&ScriptedEngine]) -> Call {
    select_all(engines.iter().map(|engine| Box::pin(engine.next_call()))).await.0
}

#[tokio::test]
async fn no_begun_answer_is_lost_to_full_queues() {
    let bus = Bus::start().await;
    let workers = paced(&bus, 3, 100, &["--max-concurrency", "4", "--max-queue", "2"]).await;
    // A refusal or two would use this up.
    let client = Client::new(bus.nats.clone()).with_patience(Duration::from_secs(4));
    let (job, mut begun) = (tokens(30), Vec::new());
    for _ in 0..12 {
        let mut frames = client.stream(PacedEngine::MODEL, &job).await.unwrap();
        frames.try_next().await.unwrap();
        begun.push(frames.answer());
    }
    let crowd = join_all((12..120).map(async |_| {
        loop {
            let _ = client.answer(PacedEngine::MODEL, &job).await;
        }
    }));
    workers[0].0.until(|calls| calls.open == 4).await;
    workers[0].1.signal("KILL");
    let answers =
        tokio::select! { answers = join_all(begun) => answers, _ = crowd => unreachable!() };
    for answer in answers {
        assert_eq!(answer.unwrap().usage.completion_tokens, 30);
    }
}

#[tokio::test]
async fn a_dead_workers_answers_get_the_next_slots() {
    let flags = ["--max-concurrency", "8"];
    let fleet = Fleet::start(&flags).await;
    let others = [fleet.add_worker(&flags).await, fleet.add_worker(&flags).await];
    let (client, job) = (fleet.client(), Job::completion("x"));
    let mut streams = Vec::new();
    for _ in 0..120 {
        streams.push(client.stream(MODEL, &job).await.unwrap());
    }
    let [mut doomed, mut running, mut held] = [(); 3].map(|()| Vec::new());
    for _ in 0..8 {
        doomed.push(fleet.engine.next_call().await);
        running.push(others[0].0.next_call().await);
        held.push(others[1].0.next_call().await);
    }
    doomed.iter().for_each(|call| call.send(chunk(&ids("y"))));
    let frames = futures_util::stream::select_all(streams.iter_mut());
    assert_eq!(frames.take(24 + 8).count().await, 32);
    fleet.worker.signal("KILL");
    until_waiting(&fleet.bus, 2, 96 + 8).await;

    // Always at the same worker, so that those that wait at the other must move.
    for call in running {
        call.answer(&[97], "stop");
        held.push(others[0].0.next_call().await);
        assert_eq!(held.last().unwrap().prompt(), ids("xy"));
    }
}

#[tokio::test]
async fn the_fleet_serves_by_priority_then_age_and_flex_jobs_last() {
    let fleet = Fleet::start(&["--max-concurrency", "1"]).await;
    let (other, _worker) = fleet.add_worker(&["--max-concurrency", "1"]).await;
    let mut inboxes = vec![fleet.stream(json!({})).await, fleet.stream(json!({})).await];
    let (mut call, _held) = (fleet.engine.next_call().await, other.next_call().await);
    let waiting = [
        json!({"prompt": "flex", "service_tier": "flex", "priority": -9}),
        json!({"prompt": "low", "priority": 3}),
        json!({"prompt": "old"}),
        json!({"prompt": "new", "priority": 0.0}),
        json!({"prompt": "high", "priority": -1}),
    ];
    for fields in waiting {
        inboxes.push(fleet.queued(fields).await.0);
    }
    for prompt in ["high", "old", "new", "low", "flex"] {
        call.answer(&[97], "stop");
        call = next_call(&[&fleet.engine, &other]).await;
        assert_eq!(call.prompt(), ids(prompt));
    }
}

#[tokio::test]
async fn a_bad_job_is_refused_while_every_slot_is_taken() {
    let fleet = Fleet::start(&["--max-concurrency", "1"]).await;
    let (_running, _call) = (fleet.stream(json!({})).await, fleet.engine.next_call().await);
    let priorities =
        [json!("high"), json!(1.5), json!(true), json!(1e30)].map(|it| ("priority", it));
    for (field, value) in
        priorities.into_iter().chain([("temperature", json!(9)), ("max_tokens", json!(-1))])
    {
        let error = &fleet.stream(json!({field: value})).await.rest().await[0];
        assert_eq!((&error["code"], &error["param"]), (&json!(400), &json!(field)));
    }
}

#[tokio::test]
async fn a_flex_stream_gives_way_and_goes_on_unless_it_is_seeded() {
    let fleet = Fleet::start(&["--max-concurrency", "2", "--engine-timeout", "2"]).await;
    let fields = json!({"service_tier": "flex", "max_tokens": 9, "stop": "ñ!"});
    let mut flex = fleet.stream(fields).await;
    let first = fleet.engine.next_call().await;
    first.send(chunk(&[97, 0xc3]));
    assert_eq!(
        (flex.frame().await["type"].take(), flex.frame().await["text"].take()),
        ("start".into(), "a".into())
    );
    let mut seeded =
        fleet.stream(json!({"service_tier": "flex", "seed": 1, "max_tokens": 99})).await;
    let left_alone = fleet.engine.next_call().await;

    let _live = [
        fleet.stream(json!({"prompt": "1", "max_tokens": 99})).await,
        fleet.stream(json!({"prompt": "2"})).await,
    ];
    first.aborted().await;
    let live = fleet.engine.next_call().await;
    // The pause outlasts --engine-timeout.
    for _ in 0..3 {
        [&live, &left_alone].iter().for_each(|call| call.send(chunk(&[97])));
        assert_eq!(flex.any_frame().await["type"], "ping");
    }
    live.answer(&[97], "stop");
    fleet.engine.next_call().await.answer(&[97], "stop");
    let again = fleet.engine.next_call().await;
    assert_eq!((again.prompt(), again.params().max_tokens), (&[120, 97, 0xc3][..], Some(7)));
    again.answer(&[0xb1, 98, 0xc3, 0xb1, 33], "length");
    let frames = flex.rest().await;
    assert_eq!(String::from_iter(frames.iter().filter_map(|frame| frame["text"].as_str())), "ñb");
    assert_eq!(frames.last().unwrap()["usage"]["completion_tokens"], 7);
    left_alone.answer(&[97], "stop");
    assert_eq!(seeded.rest().await.last().unwrap()["usage"]["completion_tokens"], 4);
}

#[tokio::test]
async fn a_continuation_fails_in_time_if_only_another_revision_is_healthy() {
    let mut fleet = Fleet::start(&[]).await;
    let client = fleet.client().with_patience(Duration::from_secs(3));
    let mut frames = client.stream(MODEL, &Job::completion("x")).await.unwrap();
    let call = fleet.engine.next_call().await;
    frames.try_next().await.unwrap();
    let (engine, _worker) = fleet.add_worker(&["--revision", "2"]).await;
    drop((std::mem::replace(&mut fleet.engine, engine), call));
    let outcome = in_time("the error", frames.answer()).await;
    assert!(matches!(outcome, Err(Error::Job(error)) if [409, 503].contains(&error.code)));
    assert!(fleet.engine.is_idle().await);
}

#[tokio::test]
async fn a_worker_that_wakes_runs_no_job_that_was_answered_elsewhere() {
    // Under a wildcard, as across accounts, the server can't tell that a caller has left.
    for hides_absence in [false, true] {
        let bus = Bus::start().await;
        let mut workers = paced(&bus, 4, 0, &[]).await;
        let _tap = bus.nats.subscribe(if hides_absence { "_INBOX.>" } else { "none" }).await;
        let stats = format!("$SRV.STATS.inferry.{}", workers[0].1.logged_after("worker=\"").await);
        workers[0].1.signal("STOP");
        let (client, job) = (Client::new(bus.nats.clone()), tokens(3));
        for answer in join_all((0..40).map(|_| client.answer(PacedEngine::MODEL, &job))).await {
            answer.unwrap();
        }
        workers[0].1.signal("CONT");
        until_held(&bus, &stats, 1, |held| held[0]["errors"] != json!({}) && held[0]["jobs"] == 0)
            .await;
        assert_eq!(workers.iter().map(|(engine, _)| engine.calls().opened).sum::<usize>(), 40);
    }
}

#[tokio::test]
async fn a_worker_that_wakes_runs_the_jobs_whose_callers_still_wait() {
    let fleet = Fleet::start(&[]).await;
    let mut echoes = fleet.bus.nats.subscribe("llm.peer.v1.echo.*").await.unwrap();
    echoes.by_ref().take(2).count().await;
    fleet.worker.signal("STOP");
    let mut inboxes = [fleet.stream(json!({})).await, fleet.send(&json!({"prompt": "x"})).await];
    // A client's wait for its first frame is the clock.
    let hasty = fleet.client().with_admission_patience(Duration::ZERO);
    assert!(matches!(hasty.answer(MODEL, &Job::completion("y")).await, Err(Error::Silent(_))));
    fleet.worker.signal("CONT");
    for _ in 0..2 {
        let call = fleet.engine.next_call().await;
        assert_eq!(call.prompt(), ids("x"));
        call.answer(&[97], "stop");
    }
    assert_eq!(inboxes[0].rest().await.last().unwrap()["type"], "done");
    assert_eq!(inboxes[1].frame().await["type"], "result");
}

#[tokio::test]
async fn under_tenfold_overload_most_calls_make_whole_answers() {
    let bus = Bus::start().await;
    let workers = paced(&bus, 2, 100, &["--max-concurrency", "4"]).await;
    let (client, mut job) = (Client::new(bus.nats.clone()), tokens(5));
    job.timeout_ms = Some(2500);
    let caller = async |_| {
        let mut answers = 0;
        for _ in 0..6 {
            match client.answer(PacedEngine::MODEL, &job).await {
                Ok(_) => answers += 1,
                Err(error) => assert!(matches!(error, Error::Job(error) if error.code == 504)),
            }
        }
        answers
    };
    let answers: usize = join_all((0..80).map(caller)).await.into_iter().sum();
    let calls: usize = workers.iter().map(|(engine, _)| engine.calls().opened).sum();
    assert!(answers > 80 && answers * 10 >= calls * 8, "{answers} answers of {calls} calls");
}

#[tokio::test]
async fn a_429_says_when_to_come_back_in_both_encodings() {
    let fleet = Fleet::start(&["--max-concurrency", "1", "--max-queue", "0"]).await;
    let (_running, _call) = (fleet.stream(json!({})).await, fleet.engine.next_call().await);
    for encoding in [inferry_schemas::Encoding::Json, inferry_schemas::Encoding::Bincode] {
        let client = fleet.client().with_encoding(encoding).with_admission_patience(Duration::ZERO);
        let Err(Error::Job(error)) = client.answer(MODEL, &Job::completion("x")).await else {
            panic!()
        };
        assert!(error.code == 429 && (50..=5000).contains(&error.retry_after_ms.unwrap()));
    }
}
