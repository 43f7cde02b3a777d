use futures_util::StreamExt;

use crate::*;

#[tokio::test]
async fn the_worker_is_a_nats_service() {
    let fleet = Fleet::start(&[]).await;
    fleet.assert_still_serves().await;
    fleet.send(&json!({"prompt": ""})).await.frame().await;

    let ask = async |subject: &str| fleet.bus.request(subject, &json!({})).await;
    let ping = ask("$SRV.PING").await;
    assert_eq!(
        (&ping["type"], &ping["name"]),
        (&json!("io.nats.micro.v1.ping_response"), &json!("inferry"))
    );
    let info = ask("$SRV.INFO.inferry").await;
    assert_eq!(column(info["endpoints"].as_array().unwrap(), "subject"), json!([CHAT, COMPLETION]));
    let stats = ask(&format!("$SRV.STATS.inferry.{}", ping["id"].as_str().unwrap())).await;
    let completions = &stats["endpoints"][1];
    assert_eq!((&completions["num_requests"], &completions["num_errors"]), (&json!(2), &json!(1)));

    let served = json!({"model": MODEL, "worker": ping["id"], "fingerprint": ping["metadata"]["fingerprint"], "context_length": 4096, "kinds": ["chat", "completion"], "batch_format": 2});
    let mut listed = ask("llm.v1.models").await;
    // This server has no JetStream, which the worker may have found out by now.
    listed.as_object_mut().unwrap().remove("batch_obstacle");
    assert_eq!(listed, served);
}

#[tokio::test]
async fn workers_of_one_model_share_its_jobs() {
    let fleet = Fleet::start(&[]).await;
    let _second = fleet.bus.worker(INFERRY, &["--engine", &fleet.engine.url()]).await;
    let mut workers = std::collections::BTreeSet::new();
    for _ in 0..40 {
        let mut inbox = fleet.stream(json!({})).await;
        fleet.engine.next_call().await.answer(&[Toy::EOS], "stop");
        let frames = inbox.rest().await;
        assert_eq!(column(&frames, "type"), json!(["start", "delta", "done"]));
        workers.insert(frames[0]["worker"].to_string());
    }
    assert_eq!((workers.len(), fleet.engine.is_idle().await), (2, true));
}

#[tokio::test]
async fn the_prefix_and_the_model_name_make_the_subject() {
    let fleet = Fleet::start(&["--prefix", "acme.ai", "--model", "my model*"]).await;
    let job = json!({"prompt": "x", "echo": true, "max_tokens": 0});
    let result = fleet.bus.request("acme.ai.v1.completion.my%20model%2A", &job).await;
    assert_eq!(
        (&result["model"], &result["choices"][0]["prompt"]["text"]),
        (&json!("my model*"), &json!("x"))
    );
}

#[tokio::test]
async fn a_reply_subject_cannot_aim_the_worker_at_the_fleet_or_the_system() {
    let fleet = Fleet::start(&[]).await;
    let nats = &fleet.bus.nats;
    for target in ["llm.v1.chat.other", "$APP.admin"] {
        let mut watcher = nats.subscribe(target).await.unwrap();
        for subject in [COMPLETION, "llm.v1.models", "$SRV.PING"] {
            nats.publish_with_reply(subject, target, r#"{"prompt":"x"}"#.into()).await.unwrap();
        }
        nats.publish(COMPLETION, r#"{"prompt":"x"}"#.into()).await.unwrap();
        fleet.assert_still_serves().await;
        nats.publish(target, "first".into()).await.unwrap();
        assert_eq!(watcher.next().await.unwrap().payload, "first");
    }
}
