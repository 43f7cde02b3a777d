use futures_util::TryStreamExt;
use inferry_client::Error;
use inferry_schemas::{Encoding, Event, FinishReason, Job, Logprobs};
use inferry_testkit::chunk;

use crate::*;

#[tokio::test]
async fn the_answer_is_the_same_whole_or_folded_and_in_both_encodings() {
    let fleet = Fleet::start(&[]).await;
    let mut job = Job::completion("x");
    job.logprobs = Some(Logprobs::Top(2));
    (job.job_id, job.return_token_ids) = (Some("same".into()), Some(true));
    let engine = async || fleet.engine.next_call().await.answer(&ids("añ\u{0}"), "length");

    let mut answers = Vec::new();
    for encoding in [Encoding::Json, Encoding::Bincode] {
        let client = fleet.client().with_encoding(encoding);
        answers.push(tokio::join!(client.answer(MODEL, &job), engine()).0.unwrap());

        let mut headers = async_nats::HeaderMap::new();
        headers.insert("accept", encoding.media_type());
        let request =
            fleet.bus.nats.request_with_headers(COMPLETION, headers, json!(job).to_string().into());
        let frame = encoding.decode(&tokio::join!(request, engine()).0.unwrap().payload).unwrap();
        let Event::Result(answer) = frame.event else { panic!("{frame:?}") };
        answers.push(answer);
    }
    assert_eq!(
        (answers[0].choices[0].text.as_str(), answers[0].choices[0].logprobs.len()),
        ("añ\u{0}", 4)
    );
    assert!(answers.iter().all(|answer| *answer == answers[0]), "{answers:#?}");
}

#[tokio::test]
async fn cancelling_or_dropping_the_stream_ends_the_job_even_in_the_queue() {
    let mut fleet = Fleet::start(&["--max-concurrency", "1"]).await;
    let (client, job) = (fleet.client(), Job::completion("x"));
    let mut frames = client.stream(MODEL, &job).await.unwrap();
    let call = fleet.engine.next_call().await;

    drop(client.stream(MODEL, &job).await.unwrap());
    fleet.worker.logged("completion_tokens=0").await;
    let queued = client.stream(MODEL, &job).await.unwrap();
    queued.cancel();
    assert_eq!(
        queued.answer().await.unwrap().choices[0].finish_reason,
        Some(FinishReason::Cancelled)
    );

    call.send(chunk(&[97]));
    assert!(matches!(frames.try_next().await.unwrap().unwrap().event, Event::Start(_)));
    drop(frames);
    call.aborted().await;
    fleet.assert_still_serves().await;
}

#[tokio::test]
async fn failures_are_typed() {
    let fleet = Fleet::start(&[]).await;
    let answer =
        async |model, prompt: &str| fleet.client().answer(model, &Job::completion(prompt)).await;
    assert!(
        matches!(answer("nobody", "x").await, Err(Error::NoWorker { model, .. }) if model == "nobody")
    );
    assert!(matches!(answer(MODEL, "").await, Err(Error::Job(error)) if error.code == 400));
    let mut job = Job::completion("x");
    job.top_p = Some(f64::NAN);
    assert!(
        matches!(fleet.client().answer(MODEL, &job).await, Err(Error::Job(error)) if error.code == 400)
    );
    assert!(matches!(answer(MODEL, &"x".repeat(32 << 20)).await, Err(Error::TooLarge { .. })));
}

#[tokio::test]
async fn bad_ids_a_huge_answer_and_an_endless_name_each_end_in_an_error() {
    let fleet = Fleet::start(&[]).await;
    let (client, job) = (fleet.client(), Job::completion("x"));
    let frames = client.stream(MODEL, &job).await.unwrap();
    for _ in 0..2 {
        fleet.engine.next_call().await.answer(&[97, 77_777], "stop");
    }
    assert!(matches!(frames.answer().await, Err(Error::Job(it)) if it.kind == "undecodable_token"));

    let frames = client.stream(MODEL, &job).await.unwrap();
    let call = fleet.engine.next_call().await;
    assert!(matches!(frames.answer_within(9).await, Err(Error::Job(it)) if it.code == 413));
    call.aborted().await;

    assert!(matches!(client.answer(&"m".repeat(5000), &job).await, Err(Error::NoWorker { .. })));
    fleet.assert_still_serves().await;
}

#[tokio::test]
async fn a_jobs_own_field_may_be_given_among_the_others() {
    let fleet = Fleet::start(&[]).await;
    let mut job = Job::completion("x");
    (job.max_tokens, job.job_id) = (Some(9), Some("typed".into()));
    job.other.extend([("max_tokens".into(), json!(1)), ("job_id".into(), json!("other"))]);
    job.other.insert("stream".into(), json!(false));
    let frames = fleet.client().stream(MODEL, &job).await.unwrap();
    let call = fleet.engine.next_call().await;
    assert_eq!(call.params().max_tokens, Some(1));
    call.answer(&[97], "length");
    assert_eq!(frames.answer().await.unwrap().id, "other");
}
