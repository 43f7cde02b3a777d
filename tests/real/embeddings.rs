//! all-MiniLM-L6-v2, on an engine that embeds.

use futures_util::future::join_all;
use inferry_schemas::Embedding;

use crate::*;

const MODEL: &str = "sentence-transformers/all-MiniLM-L6-v2";
const TEXTS: [&str; 6] = [
    "The ferry leaves the harbour at noon.",
    "A boat departs from the port at midday.",
    "Interest rates rose again.",
    "Café 潮汐 🦀\n\tUNAFFORDABLE",
    "[CLS] a [SEP] b",
    " ",
];

impl Fleet {
    async fn embed(&self, job: &Value) -> Value {
        self.bus.request(&format!("llm.v1.embedding.{MODEL}"), job).await
    }

    async fn context(&self) -> usize {
        Client::new(self.bus.nats.clone()).models().await.unwrap()[0].context_length as usize
    }
}

fn vectors(entries: &Value) -> Vec<Vec<f32>> {
    let entries: Vec<Embedding> = serde_json::from_value(entries.clone()).unwrap();
    entries.into_iter().map(|it| it.embedding.into_floats().unwrap()).collect()
}

fn assert_close(ours: &[Vec<f32>], theirs: &[Vec<f32>]) {
    let lengths = |all: &[Vec<f32>]| Vec::from_iter(all.iter().map(Vec::len));
    assert_eq!(lengths(ours), lengths(theirs));
    let gaps = ours.iter().flatten().zip(theirs.iter().flatten()).map(|(a, b)| (a - b).abs());
    let widest = gaps.fold(0.0, f32::max);
    assert!(widest < 1e-5, "{widest}");
}

#[tokio::test]
#[ignore = "needs a real engine: ./dev real"]
async fn vectors_equal_those_of_vllms_http_server() {
    let fleet = Fleet::start().await;
    if !fleet.is_vllm() {
        return;
    }
    let long = "Tide after tide. ".repeat(300) + "The end.";
    for mut job in [
        json!({"input": TEXTS}),
        json!({"input": TEXTS[0], "encoding_format": "base64"}),
        json!({"input": [[101, 7592, 102], [2088]]}),
        json!({"input": "a ".repeat(fleet.context().await - 2)}),
        json!({"input": long, "truncate_prompt_tokens": -1}),
        json!({"input": long, "truncate_prompt_tokens": 9}),
    ] {
        job["model"] = MODEL.into();
        let (ours, theirs) = (fleet.embed(&job).await, over_http("/v1/embeddings", &job).await);
        assert_eq!(
            ours["usage"]["prompt_tokens"], theirs["usage"]["prompt_tokens"],
            "{ours} {theirs}"
        );
        assert_close(&vectors(&ours["embeddings"]), &vectors(&theirs["data"]));
    }
}

#[tokio::test]
#[ignore = "needs a real engine: ./dev real"]
async fn like_texts_lie_close_and_no_job_kills_the_engine() {
    let fleet = Fleet::start().await;
    let before = vectors(&fleet.embed(&json!({"input": TEXTS})).await["embeddings"]);
    let likeness = |to: usize| before[0].iter().zip(&before[to]).map(|(a, b)| a * b).sum::<f32>();
    assert!((likeness(0) - 1.0).abs() < 1e-4 && likeness(1) > likeness(2) + 0.2);

    let context = fleet.context().await;
    for (input, code) in [
        (json!([0]), None),
        (json!([30_521]), None),
        (json!([30_522]), Some(400)),
        (json!(vec![1037; context]), None),
        (json!(vec![1037; context + 1]), Some(400)),
        (json!([]), Some(400)),
    ] {
        let reply = fleet.embed(&json!({"input": input})).await;
        assert_eq!(reply["code"].as_u64(), code, "{reply}");
    }
    // These end while the engine is at work on them.
    let hurried = json!({"input": vec![vec![1037; context]; 200], "timeout_ms": 300});
    for reply in join_all((0..4).map(|_| fleet.embed(&hurried))).await {
        assert_eq!(reply["kind"], "timeout");
    }
    assert_close(&vectors(&fleet.embed(&json!({"input": TEXTS})).await["embeddings"]), &before);
}

#[tokio::test]
#[ignore = "needs a real engine: ./dev real"]
async fn the_largest_job_survives_the_killing_of_its_worker() {
    let mut fleet = Fleet::start().await;
    let client = Client::new(fleet.bus.nats.clone());
    let expected = client.embed(MODEL, TEXTS).await.unwrap();
    let job = Job::embedding(TEXTS.into_iter().cycle().take(2048));
    let answer = fleet.through_a_kill(MODEL, &job, 100).await;
    let expected = Vec::from_iter(expected.into_iter().cycle().take(2048));
    assert_close(&vectors(&json!(answer.embeddings)), &expected);
}
