//! `/v1/embeddings`.

use tokio::process::Command;

use crate::stand_in::StandIn;
use crate::*;

/// 0.5 and -2, and 0.1 and 3.
const VECTORS: [&str; 2] = ["AAAAPwAAAMA=", "zczMPQAAQEA="];

fn frames() -> Vec<Value> {
    let frame =
        |index: usize| json!({"type": "embedding", "index": index, "embedding": VECTORS[index]});
    vec![frame(1), frame(0)]
}

#[tokio::test]
async fn vectors_come_in_order_and_in_the_form_that_was_asked_for() {
    let mut fleet = StandIn::start(&[]).await;
    let floats = json!([[0.5, -2.0], [0.1, 3.0]]);
    for (format, input, vectors) in [
        (json!(null), json!(["a", "b"]), &floats),
        (json!("float"), json!([[1], [2, 3]]), &floats),
        (json!("base64"), json!(["a", "b"]), &json!(VECTORS)),
    ] {
        let fields = json!({"input": input, "encoding_format": format, "dimensions": 2});
        let response = fleet.gateway.post(EMBEDDINGS, fields);
        let (subject, job) = fleet.serve(frames()).await;
        assert_eq!(subject, format!("llm.v1.embedding.{MODEL}"));
        assert_eq!((&job["input"], &job["dimensions"]), (&input, &json!(2)));
        assert_eq!(job["encoding_format"], "base64");

        let entry =
            |at: usize| json!({"object": "embedding", "index": at, "embedding": vectors[at]});
        let list = json!({"object": "list", "id": "job-1", "model": MODEL,
            "data": [entry(0), entry(1)], "usage": {"prompt_tokens": 7, "total_tokens": 7}});
        assert_eq!(whole(response.await).await, (200, list));
    }
}

#[tokio::test]
async fn the_official_sdk_reads_its_default_form() {
    let mut python = Command::new(inferry_testkit::dev_output("sdks"));
    let mut fleet = StandIn::start(&[]).await;
    let script = format!(
        "import openai\n\
         client = openai.OpenAI(base_url='http://{}/v1', api_key='none')\n\
         answer = client.embeddings.create(model='{MODEL}', input=['a', 'b'])\n\
         print(answer.data[0].embedding, answer.usage.total_tokens)",
        fleet.gateway.address
    );
    let mut python = Process::from_command(python.args(["-c", &script]).env_clear());
    fleet.serve(frames()).await;
    python.printed("[0.5, -2.0] 7").await;
}

#[tokio::test]
async fn a_bad_request_is_a_400_and_a_bad_vector_a_502() {
    let mut fleet = StandIn::start(&[]).await;
    for (fields, named) in [
        (json!({"input": null}), "input"),
        (json!({"input": ["a", 1]}), "input"),
        (json!({"model": null}), "model"),
        (json!({"encoding_format": "int8"}), "encoding_format"),
        (json!({"dimensions": "few"}), "dimensions"),
        (json!({"stream": true}), "stream"),
        (json!({"messages": []}), "messages"),
        (json!({"prompt": "a"}), "prompt"),
    ] {
        fleet.refusal(EMBEDDINGS, fields, named).await;
    }
    assert_eq!(fleet.gateway.ask(EMBEDDINGS, json!({"model": "nobody"})).await.0, 404);

    let response = fleet.gateway.post(EMBEDDINGS, json!({}));
    fleet.serve(vec![json!({"type": "embedding", "index": 0, "embedding": "AA=="})]).await;
    assert_eq!(response.await.status(), 502);
}
