//! Jobs that are larger than one message.

use async_nats::{HeaderMap, Message};
use inferry_schemas::Job;

use crate::*;

async fn send_part(fleet: &Fleet, subject: &str, place: &str, body: &str) -> Message {
    let mut headers = HeaderMap::new();
    headers.insert("Inferry-Part", place);
    let (subject, body) = (subject.to_owned(), body.to_owned());
    fleet.bus.nats.request_with_headers(subject, headers, body.into()).await.unwrap()
}

fn header(message: &Message, name: &str) -> String {
    message.headers.as_ref().and_then(|it| it.get(name)).expect(name).to_string()
}

fn code(message: &Message) -> String {
    header(message, "Nats-Service-Error-Code")
}

#[tokio::test]
async fn the_largest_job_reaches_one_of_two_workers_whole() {
    let fleet = Fleet::start(&[]).await;
    let _second = fleet.bus.worker(INFERRY, &["--engine", &fleet.engine.url()]).await;
    let mut job = Job::completion("the end");
    job.other.insert("user".into(), "".into());
    job.other["user"] = "u".repeat(Job::MAX_BYTES - json!(job).to_string().len()).into();
    let frames = fleet.client().stream(MODEL, &job).await.unwrap();
    let call = fleet.engine.next_call().await;
    assert_eq!(call.prompt(), ids("the end"));
    call.answer(&ids("ok"), "stop");
    assert_eq!(frames.answer().await.unwrap().choices[0].text, "ok");
}

#[tokio::test]
async fn any_client_can_send_parts_and_bad_ones_are_refused() {
    let fleet = Fleet::start(&[]).await;
    let begin = async || {
        header(&send_part(&fleet, COMPLETION, "0/14", r#"{"prom"#).await, "Inferry-Next-Part")
    };
    let next = begin().await;
    assert!(next.starts_with("llm.v1."));
    let engine = async { fleet.engine.next_call().await.answer(&ids("ok"), "stop") };
    let (reply, ()) = tokio::join!(send_part(&fleet, &next, "6/14", r#"pt":"x"}"#), engine);
    assert_eq!(
        serde_json::from_slice::<Value>(&reply.payload).unwrap()["choices"][0]["text"],
        "ok"
    );

    assert_eq!(code(&send_part(&fleet, &next, "6/14", "again").await), "408");
    for (place, body) in [("7/14", "x"), ("6/15", "x"), ("6/14", "far too long"), ("6", "x")] {
        assert_eq!(code(&send_part(&fleet, &begin().await, place, body).await), "400");
    }
    assert_eq!(code(&send_part(&fleet, COMPLETION, "0/1", "{}").await), "400");
    assert_eq!(code(&send_part(&fleet, COMPLETION, "0/99000000", "{").await), "413");
    assert_eq!(code(&send_part(&fleet, COMPLETION, &format!("0/{}", u64::MAX), "{").await), "413");
}

#[tokio::test]
async fn abandoned_uploads_are_bounded_hold_up_no_small_job_and_expire() {
    let fleet = Fleet::start(&[]).await;
    let begin = async || send_part(&fleet, COMPLETION, "0/32000000", "{").await;
    for _ in 0..8 {
        header(&begin().await, "Inferry-Next-Part");
    }
    assert_eq!(code(&begin().await), "429");
    fleet.assert_still_serves().await;
    fleet.holds_no("upload_bytes").await;
    header(&begin().await, "Inferry-Next-Part");
}
