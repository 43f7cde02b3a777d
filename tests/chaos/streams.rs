//! The jobs, and their readers.

use std::time::Duration;

use futures_util::{StreamExt, TryStreamExt, stream};
use inferry_client::{Client, Error};
use inferry_schemas::{Answer, Event, Fold, Job};
use inferry_testkit::{Bus, PacedEngine, story};
use serde_json::json;
use tokio::time::{Instant, sleep};

use crate::INFERRY;

/// Streams take turns at this many jobs.
const JOBS: usize = 250;

/// The features' periods share no factor, so that they come up in most combinations.
fn job(stream: usize) -> Job {
    let number = stream % JOBS;
    let think = if number % 3 == 1 { story::THINK } else { "" };
    let mut job = json!({"job_id": format!("job-{number}"), "seed": number, "max_tokens": 500});
    if number.is_multiple_of(3) {
        (job["prompt"], job["echo"]) = (format!("Tale {number}:").into(), (number % 2 == 1).into());
    } else {
        job["messages"] = json!([{"role": "user", "content": format!("Tale {number}. {think}")}]);
        if number % 5 == 1 {
            job["tools"] = json!([{"type": "function", "function": {"name": story::TOOL}}]);
        }
    }
    match number % 7 {
        0 | 1 => job["stop"] = story::STOP.into(),
        2 => job["max_tokens"] = 25.into(),
        3 => job["n"] = 2.into(),
        _ => {}
    }
    if number % 11 < 3 && job["echo"] != true {
        job["logprobs"] = if job["prompt"].is_null() { true.into() } else { 1.into() };
    }
    // Too large for one message.
    if number == 100 {
        job["user"] = "u".repeat(1 << 20).into();
    }
    serde_json::from_value(job).unwrap()
}

/// The answers of a worker that nothing happens to.
pub async fn undisturbed() -> Vec<Answer> {
    let (bus, engine) = (Bus::start().await, PacedEngine::start(Duration::ZERO));
    let _worker = bus.worker(INFERRY, &["--engine", &engine.url()]).await;
    let client = &Client::new(bus.nats.clone());
    let answer = async |number| client.answer(PacedEngine::MODEL, &job(number)).await;
    let answers: Vec<_> =
        stream::iter(0..JOBS).map(answer).buffered(16).try_collect().await.unwrap();

    let choices = || answers.iter().flat_map(|answer| &answer.choices);
    assert!(choices().any(|choice| choice.text.contains('🦀') && choice.matched_stop.is_some()));
    assert!(choices().any(|choice| !choice.reasoning.is_empty() && choice.tool_calls.len() == 2));
    assert!(choices().any(|choice| choice.index == 1 && !choice.logprobs.is_empty()));
    answers
}

#[derive(Default)]
pub struct Reading {
    /// Between two frames, after the first.
    pub longest_pause: Duration,
    /// Whether the job was sent again by hand, since at first no worker could be seen.
    pub met_no_worker: bool,
}

/// Reads a job's frames one by one, or for every fourth job asks for the whole answer.
pub async fn read(client: &Client, number: usize) -> (Result<Answer, Error>, Reading) {
    let (job, mut reading) = (job(number), Reading::default());
    let mut attempt = async || {
        let mut frames = client.stream(PacedEngine::MODEL, &job).await?;
        if number % 4 == 3 {
            return frames.answer().await;
        }
        let (mut fold, mut last, mut seq) = (Fold::default(), None, 0);
        loop {
            let frame = frames.try_next().await;
            let pause = last.replace(Instant::now()).map(|last| last.elapsed());
            reading.longest_pause = reading.longest_pause.max(pause.unwrap_or_default());
            let frame = frame?.expect("a last frame");
            assert_eq!((frame.seq, matches!(frame.event, Event::Start(_))), (seq, seq == 0));
            seq += 1;
            if let Some(outcome) = fold.push(frame.event) {
                return Ok(outcome?);
            }
        }
    };
    let mut met_no_worker = false;
    loop {
        let sent = Instant::now();
        match attempt().await {
            // By design a fresh job does not wait for a worker to appear. One that had begun does.
            Err(Error::NoWorker { .. }) if sent.elapsed() < Duration::from_secs(10) => {
                met_no_worker = true;
                sleep(Duration::from_millis(500)).await;
            }
            outcome => return (outcome, Reading { met_no_worker, ..reading }),
        }
    }
}

/// Walks away from a job that would never end, so that only the fleet can clean up after it.
pub async fn abandon(client: &Client, after: Duration) {
    let mut job = Job::completion("For ever:");
    (job.ignore_eos, job.max_tokens) = (Some(true), Some(1_000_000));
    let _ = tokio::time::timeout(after, client.answer(PacedEngine::MODEL, &job)).await;
}
