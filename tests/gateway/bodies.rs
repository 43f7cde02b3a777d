//! One caller's body costs the others nothing.

use inferry_tenants::KeyHash;

use crate::*;

const MIB: usize = 1 << 20;

fn list(item: &str, count: usize) -> String {
    format!("[{}]", vec![item; count].join(","))
}

/// The route's smallest request, with a field that is already JSON.
fn body_with(path: &str, field: &str, json: &str) -> String {
    body(path, json!({field: "HERE"})).replace("\"HERE\"", json)
}

async fn ask(gateway: &Gateway, path: &str, body: String) -> (u16, Value) {
    whole(send(gateway.request("POST", path).body(body)).await).await
}

#[cfg(target_os = "linux")]
fn peak_bytes(process: &Process) -> usize {
    let status = std::fs::read_to_string(format!("/proc/{}/status", process.id())).unwrap();
    let kib = status.split_once("VmHWM:").unwrap().1.split_whitespace().next().unwrap();
    kib.parse::<usize>().unwrap() << 10
}

#[tokio::test]
async fn a_body_of_too_many_values_is_refused_on_every_route() {
    let gateway = Gateway::start(&Bus::start().await, &[]).await;
    let objects = list(r#"{"a":0}"#, 200_000);
    for path in [CHAT, COMPLETIONS, MESSAGES, "/v1/messages/count_tokens", "/tokenize"] {
        let (status, body) = ask(&gateway, path, body_with(path, "metadata", &objects)).await;
        let message = body["error"]["message"].as_str().unwrap();
        assert!(status == 400 && message.starts_with("metadata: too many JSON values"), "{body}");
    }
}

#[tokio::test]
#[cfg(target_os = "linux")]
async fn a_dense_body_takes_a_small_multiple_of_its_size() {
    let fleet = Fleet::start(&[]).await;
    let idle = [&fleet.gateway.process, &fleet.worker].map(peak_bytes);
    let (objects, ids) = (list(r#"{"a":0}"#, MIB / 2), list("7", 2 * MIB));
    let resume = format!(r#"[{{"index":0,"token_ids":{ids}}}]"#);
    for (field, json) in [("metadata", objects), ("prompt", ids), ("resume", resume)] {
        let body = body_with(COMPLETIONS, field, &json);
        let (status, reply) = ask(&fleet.gateway, COMPLETIONS, body).await;
        assert_eq!((status, &reply["error"]["param"]), (400, &json!(field)), "{reply}");
    }
    let peak = [&fleet.gateway.process, &fleet.worker].map(peak_bytes);
    for (peak, idle) in peak.into_iter().zip(idle) {
        assert!(peak - idle < 25 * 4 * MIB, "{} MiB", (peak - idle) / MIB);
    }
}

#[tokio::test]
#[cfg(target_os = "linux")]
async fn the_thread_that_moves_tokens_leaves_large_bodies_to_others() {
    // With one, that is the main thread.
    let fleet = Fleet::start(&["--threads", "1"]).await;
    let id = fleet.gateway.process.id();
    let cpu = || {
        [format!("/proc/{id}/task/{id}/stat"), format!("/proc/{id}/stat")].map(|path| {
            let stat = std::fs::read_to_string(path).unwrap();
            let ticks = stat.rsplit_once(") ").unwrap().1.split(' ').skip(11).take(2);
            ticks.map(|it| it.parse::<u64>().unwrap()).sum::<u64>()
        })
    };
    let turns = list(r#"{"role":"user","content":"Hi"}"#, 80_000);
    for path in [CHAT, MESSAGES, "/v1/messages/count_tokens", "/tokenize"] {
        // With a model that nobody serves, all the work is the gateway's.
        let body = format!(r#"{{"model":"nobody","max_tokens":1,"messages":{turns}}}"#);
        let before = cpu();
        assert_eq!(ask(&fleet.gateway, path, body).await.0, 404);
        let (own, all) = (cpu()[0] - before[0], cpu()[1] - before[1]);
        assert!(own <= 3 + all / 5, "{path}: {own} of {all} ticks");
    }
}

#[tokio::test]
async fn a_tenant_whose_bodies_fill_its_share_keeps_no_other_out() {
    let policy = tempfile::NamedTempFile::new().unwrap();
    let table = |name| format!("[tenants.{name}]\nkey_sha256 = [\"{}\"]\n", KeyHash::of(name));
    std::fs::write(&policy, table("hog") + &table("other")).unwrap();
    let flags = ["--policy", policy.path().to_str().unwrap(), "--client-timeout", "600"];
    let fleet = Fleet::start(&flags).await;
    let status = async |key| {
        let body = body("/tokenize", json!({"user": "u".repeat(MIB)}));
        let request = fleet.gateway.request("POST", "/tokenize").bearer_auth(key);
        send(request.body(body)).await.status()
    };

    // Together they leave less than a request needs, and none of them ends.
    let head = format!("x-api-key: hog\r\ncontent-length: {}", 32 * MIB);
    let (most, mut uploads) = (vec![b' '; 32 * MIB - 1], Vec::new());
    for _ in 0..16 {
        let mut upload = fleet.gateway.raw(CHAT, &head, "").await;
        upload.write_all(&most).await.unwrap();
        uploads.push(upload);
    }
    // A probe may take the room of an upload's last bytes, which ends that upload.
    in_time("a full share", async {
        while status("hog").await != 429 {
            let mut upload = fleet.gateway.raw(CHAT, &head, "").await;
            let _ = upload.write_all(&most).await;
            uploads.push(upload);
        }
    })
    .await;
    assert_eq!(status("other").await, 200);

    drop(uploads);
    in_time("room", async { while status("hog").await != 200 {} }).await;
}
