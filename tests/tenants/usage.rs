//! Usage records, and the recipe that makes a bill of them.

use inferry_testkit::{chunk, dev_output};

use crate::*;

#[tokio::test]
async fn each_attempt_that_reached_an_engine_has_one_record_with_no_text() {
    let fleet = Fleet::start("", 1, 1).await;
    let mut records = fleet.bus.nats.subscribe("llm.usage.v1.>").await.unwrap();
    assert_eq!(fleet.send("a", json!({"n": 0})).await.frame().await["code"], 400);
    let job = json!({"prompt": "secret", "job_id": "one", "stream": true});
    let (mut inbox, call) = (fleet.send("a", job).await, fleet.engine.next_call().await);
    call.send(chunk(&[97, 98]));
    let (start, _chunk) = (inbox.frame().await, inbox.frame().await);
    fleet.bus.send(start["control"].as_str().unwrap(), r#"{"op":"cancel"}"#).await;

    let message = in_time("the record", records.next()).await.unwrap();
    assert_eq!(message.subject.as_str(), format!("llm.usage.v1.a.{MODEL}"));
    assert!(message.headers.unwrap().get("Nats-Msg-Id").is_some());
    let mut record: Value = serde_json::from_slice(&message.payload).unwrap();
    let times = ["queue_ms", "first_token_ms", "total_ms"]
        .map(|field| record.as_object_mut().unwrap().remove(field).unwrap().as_u64().unwrap());
    assert!(times.is_sorted());
    let expected = json!({"job_id": "one", "tenant": "a", "model": MODEL, "worker": start["worker"],
        "outcome": "cancelled", "prompt_tokens": 6, "cached_tokens": 0, "resumed_tokens": 0,
        "completion_tokens": 2});
    assert_eq!(record, expected);
}

#[tokio::test]
async fn a_prompt_is_billed_unless_the_engine_failed_before_its_first_token() {
    let fleet = Fleet::start("", 1, 1).await;
    let mut records = fleet.records().await;
    let _refused = fleet.send("abc", json!({})).await;
    fleet.engine.next_call().await.fail(tonic::Status::resource_exhausted("full"));
    let record = records.next().await;
    assert_eq!((&record["outcome"], &record["prompt_tokens"]), (&json!("overloaded"), &json!(0)));

    let fingerprint = fleet.bus.request("llm.v1.models", &json!({})).await["fingerprint"].take();
    let pinned = json!({"job_id": "x", "fingerprint": fingerprint, "timeout_ms": 1000});
    let _silent = (fleet.send("abc", pinned).await, fleet.engine.next_call().await);
    let record = records.next().await;
    assert_eq!((&record["outcome"], &record["prompt_tokens"]), (&json!("timeout"), &json!(3)));
}

#[tokio::test]
async fn a_row_that_gives_way_pays_for_its_prompt_once() {
    let fleet = Fleet::start("", 1, 1).await;
    let mut records = fleet.records().await;
    fleet.write("in.jsonl", &rows("row", 0..1));
    let mut run = fleet.run("batch run in.jsonl --output out.jsonl --tenant rows");
    let call = fleet.engine.next_call().await;
    let _live = fleet.send("live", json!({})).await;
    call.aborted().await;
    assert_eq!([fleet.answer_next().await, fleet.answer_next().await], ["live", "row"]);
    assert!(run.exit().await.success());
    let (_live, row) = (records.next().await, records.next().await);
    assert_eq!((&row["tenant"], &row["prompt_tokens"]), (&json!("rows"), &json!(3)));
}

#[tokio::test]
async fn the_recipe_keeps_the_records_and_sums_them_by_tenant() {
    let fleet = Fleet::start("", 2, 1).await;
    let recipe = async |command: &str| {
        let script = concat!(env!("CARGO_MANIFEST_DIR"), "/examples/usage.py");
        let url = fleet.bus.server.url();
        let mut process = Process::spawn(&dev_output("sdks"), &[script, &url, command]);
        assert!(process.exit().await.success(), "{}", process.stderr());
        process.stdout()
    };
    recipe("keep").await;
    let header =
        "tenant,model,attempts,prompt_tokens,cached_tokens,resumed_tokens,completion_tokens\n";
    assert_eq!(recipe("2001-01").await, header);

    let mut records = fleet.bus.nats.subscribe("llm.usage.v1.>").await.unwrap();
    for tenant in ["ads", "a,b", "ads"] {
        let _inbox = fleet.send(tenant, json!({})).await;
        fleet.answer_next().await;
    }
    // A record that is sent again counts once. The reply shows that the stream has them all.
    for record in records.by_ref().take(3).collect::<Vec<_>>().await {
        let (nats, headers) = (&fleet.bus.nats, record.headers.unwrap());
        nats.request_with_headers(record.subject, headers, record.payload).await.unwrap();
    }
    let sums = format!("{header}\"a,b\",{MODEL},1,3,0,0,1\nads,{MODEL},2,6,0,0,2\n");
    assert_eq!(recipe(&jiff::Timestamp::now().strftime("%Y-%m").to_string()).await, sums);
    assert_eq!(recipe("2001-01").await, header);
}
