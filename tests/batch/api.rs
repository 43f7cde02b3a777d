//! `/v1/files` and `/v1/batches`.

use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::*;

struct Gateway {
    process: Process,
    address: String,
    key: &'static str,
}

impl Gateway {
    async fn start(site: &Site, flags: &[&str]) -> Self {
        Self::on(site, "127.0.0.1:0", flags).await
    }

    async fn on(site: &Site, address: &str, flags: &[&str]) -> Self {
        let own = ["gateway", "--nats", &site.bus.server.url(), "--listen", address];
        let mut process = Process::spawn(INFERRY, &[&own, flags].concat());
        let address = process.logged_after("listening at http://").await;
        process.logged("ready").await;
        Self { process, address, key: "a" }
    }

    async fn send(&self, line: &str, body: Vec<u8>) -> (u16, String) {
        let (method, path) = line.split_once(' ').unwrap();
        let client = reqwest::Client::builder().no_proxy().tls_certs_only([]).build().unwrap();
        let request =
            client.request(method.parse().unwrap(), format!("http://{}/v1/{path}", self.address));
        let request = request
            .bearer_auth(self.key)
            .header("content-type", "multipart/form-data; boundary=BOUNDARY");
        let response = in_time(line, request.body(body).send()).await.unwrap();
        (response.status().as_u16(), response.text().await.unwrap())
    }

    async fn call(&self, line: &str, body: impl Into<Vec<u8>>) -> Value {
        let (status, text) = self.send(line, body.into()).await;
        assert_eq!(status, 200, "{line}: {text}");
        serde_json::from_str(&text).unwrap()
    }

    async fn status(&self, line: &str) -> u16 {
        self.send(line, Vec::new()).await.0
    }

    async fn upload(&self, rows: impl IntoIterator<Item = Value>) -> String {
        let text: String = rows.into_iter().map(|row| format!("{row}\n")).collect();
        id(&self.call("POST files", form("batch", "in.jsonl", text.as_bytes())).await)
    }

    async fn create(&self, file: &str, window: &str) -> String {
        let body = json!({"input_file_id": file, "endpoint": "/v1/completions", "completion_window": window});
        id(&self.call("POST batches", body.to_string()).await)
    }

    async fn until(&self, batch: &str, pointer: &str, value: impl Into<Value>) -> Value {
        let (line, value) = (format!("GET batches/{batch}"), value.into());
        let poll = async {
            loop {
                match self.call(&line, "").await {
                    batch if batch.pointer(pointer) == Some(&value) => return batch,
                    _ => tokio::time::sleep(Duration::from_millis(50)).await,
                }
            }
        };
        in_time(&value.to_string(), poll).await
    }

    async fn lines(&self, file: &Value) -> Vec<Value> {
        let file = file.as_str().unwrap();
        let (status, text) = self.send(&format!("GET files/{file}/content"), Vec::new()).await;
        assert_eq!(
            (status, &self.call(&format!("GET files/{file}"), "").await["bytes"]),
            (200, &json!(text.len()))
        );
        parse(&text)
    }
}

fn id(object: &Value) -> String {
    object["id"].as_str().unwrap().to_owned()
}

fn form(purpose: &str, name: &str, bytes: &[u8]) -> Vec<u8> {
    let part = "--BOUNDARY\r\ncontent-disposition: form-data; name=";
    let (head, tail) = (
        format!("{part}\"file\"; filename=\"{name}\"\r\n\r\n"),
        format!("\r\n{part}\"purpose\"\r\n\r\n{purpose}\r\n--BOUNDARY--\r\n"),
    );
    [head.as_bytes(), bytes, tail.as_bytes()].concat()
}

async fn stored_bytes(site: &Site) -> u64 {
    let listed = site.api("STREAM.LIST", json!({})).await;
    listed["streams"]
        .as_array()
        .unwrap()
        .iter()
        .map(|it| it["state"]["bytes"].as_u64().unwrap())
        .sum()
}

async fn sdk_through_kills(count: usize) {
    let python = inferry_testkit::dev_output("sdks");
    let (mut site, engine) = (Site::start().await, PacedEngine::start(Duration::ZERO));
    let (url, flags) = (engine.url(), ["--max-concurrency", "16"]);
    let (worker, _other) = (site.worker(&url, &flags).await, site.worker(&url, &flags).await);
    let address = format!("127.0.0.1:{}", spare_port());
    let mut gateway = Gateway::on(&site, &address, &[]).await;
    site.write(
        "in.jsonl",
        [row("bad", json!({"top_p": 7}))].into_iter().chain(rows("r", count - 1)),
    );
    let mut command = Command::new(python);
    command.arg(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/batch/sdk.py")).env_clear();
    let mut sdk = Process::from_command(command.arg(&address).arg(site.path("in.jsonl")));

    // Before it has queued the rows, and then while they run.
    sdk.printed("created").await;
    for calls in [0, count / 5] {
        engine.until(|now| now.opened >= calls).await;
        gateway.process.signal("KILL");
        gateway.process.exit().await;
        gateway = Gateway::on(&site, &address, &[]).await;
    }
    engine.until(|calls| calls.opened >= 2 * count / 5).await;
    worker.signal("KILL");
    engine.until(|calls| calls.opened >= 3 * count / 5).await;
    site = site.restart("jetstream { store_dir: STORE }").await;
    engine.until(|calls| calls.opened >= count - 1).await;
    assert!(sdk.exit().await.success(), "{}", sdk.stderr());
    assert!(engine.calls().opened < count + 200, "{:?}", engine.calls());
    let left = stored_bytes(&site).await;
    assert!(left < 1000, "{left} bytes are left");
}

#[tokio::test]
async fn the_sdk_gets_one_result_a_row_while_a_gateway_a_worker_and_nats_are_killed() {
    sdk_through_kills(5_000).await;
}

#[tokio::test]
#[ignore = "it takes minutes"]
async fn long_sdk_run() {
    sdk_through_kills(50_000).await;
}

#[tokio::test]
async fn a_batch_is_cancelled_or_runs_out_of_time_and_keeps_its_results() {
    let (site, engine) = (Site::start().await, scripted());
    let _worker = site.worker(&engine.url(), &["--max-concurrency", "1"]).await;
    let (first, second) = (Gateway::start(&site, &[]).await, Gateway::start(&site, &[]).await);
    let file = first.upload(rows("r", 3)).await;
    for (window, status, code) in
        [("24h", "cancelled", "batch_cancelled"), ("8s", "expired", "batch_expired")]
    {
        let batch = second.create(&file, window).await;
        echo(engine.next_call().await);
        let running = engine.next_call().await;
        let seen = first.until(&batch, "/request_counts/completed", 1).await;
        assert_eq!(
            (&seen["status"], &seen["output_file_id"]),
            (&json!("in_progress"), &Value::Null)
        );
        assert_eq!(site.status(&batch).await["input"], "in.jsonl");
        if status == "cancelled" {
            assert_eq!(
                first.call(&format!("POST batches/{batch}/cancel"), "").await["status"],
                "cancelling"
            );
        }
        running.aborted().await;
        let ended = second.until(&batch, "/status", status).await;
        assert_eq!(ended["request_counts"], json!({"total": 3, "completed": 1, "failed": 2}));
        assert!(ended[format!("{status}_at")].is_u64());
        assert_eq!(texts(&first.lines(&ended["output_file_id"]).await), json!(["r0"]));
        assert_eq!(
            column(&first.lines(&ended["error_file_id"]).await, "/error/code"),
            json!([code, code])
        );
    }
    let newest = first.call("GET batches?limit=1", "").await;
    assert_eq!(
        (&newest["data"][0]["status"], &newest["has_more"]),
        (&json!("expired"), &json!(true))
    );
    let last = newest["last_id"].as_str().unwrap();
    assert_eq!(first.status(&format!("POST batches/{last}/cancel")).await, 409);
    let rest = first.call(&format!("GET batches?after={last}"), "").await;
    assert_eq!(column(rest["data"].as_array().unwrap(), "/status"), json!(["cancelled"]));
}

#[tokio::test]
async fn a_tenant_sees_only_its_own() {
    let (site, engine) = (Site::start().await, PacedEngine::start(Duration::ZERO));
    let _worker = site.worker(&engine.url(), &[]).await;
    // The hashes of the keys `a` and `b`.
    let policy = r#"
        tenants.a.key_sha256 = ["ca978112ca1bbdcafac231b39a23dc4da786eff8147c4e72b9807785afee48bb"]
        tenants.b.key_sha256 = ["3e23e8160039594a33894f6564e1b1348bbd7a0088d42c4acb73eeaed59c009d"]
        tenants.b.models = ["other"]"#;
    std::fs::write(site.path("policy.toml"), policy).unwrap();
    let mut gateway =
        Gateway::start(&site, &["--policy", site.path("policy.toml").to_str().unwrap()]).await;
    let file = gateway.upload(rows("r", 2)).await;
    let batch = gateway.create(&file, "24h").await;
    let output = gateway.until(&batch, "/status", "completed").await["output_file_id"].take();
    assert_eq!(site.status(&batch).await["tenant"], "a");

    gateway.key = "b";
    for file in [&file, output.as_str().unwrap(), "*", "%3E", "..%2F..%2Fetc"] {
        for line in [
            format!("GET files/{file}"),
            format!("GET files/{file}/content"),
            format!("DELETE files/{file}"),
        ] {
            assert_eq!(gateway.status(&line).await, 404, "{line}");
        }
    }
    for line in [
        format!("GET batches/{batch}"),
        format!("POST batches/{batch}/cancel"),
        "GET batches/~files".into(),
    ] {
        assert_eq!(gateway.status(&line).await, 404, "{line}");
    }
    let body = json!({"input_file_id": file, "endpoint": "/v1/completions"}).to_string();
    assert_eq!(gateway.send("POST batches", body.into()).await.0, 404);
    for list in ["GET files", "GET batches"] {
        assert_eq!(gateway.call(list, "").await["data"], json!([]));
    }
    let own = gateway.create(&gateway.upload(rows("r", 1)).await, "24h").await;
    let errors = gateway.until(&own, "/status", "completed").await["error_file_id"].take();
    assert_eq!(statuses(&gateway.lines(&errors).await), json!([403]));

    site.write("in.jsonl", rows("c", 2));
    let typed = site.submit(&["in.jsonl", "--tenant", "b"]).await;
    let output = gateway.until(&typed, "/status", "completed").await["output_file_id"].take();
    assert_eq!(gateway.lines(&output).await.len(), 2);
}

#[tokio::test]
async fn bad_files_rows_and_requests_are_named() {
    let (site, engine) = (Site::start().await, PacedEngine::start(Duration::ZERO));
    let _worker = site.worker(&engine.url(), &[]).await;
    let gateway = Gateway::start(&site, &[]).await;
    let endless_head = [b"--BOUNDARY\r\nx: ".to_vec(), vec![b'x'; 5 << 20]].concat();
    for (body, complaint) in [
        (form("fine-tune", "a", b"{}"), "purpose: "),
        (form("batch", "a", b""), "empty"),
        (form("batch", "a", b"{}")[..80].to_vec(), "cut or malformed"),
        (endless_head, "cut or malformed"),
    ] {
        let (status, text) = gateway.send("POST files", body).await;
        assert!(status == 400 && text.contains(complaint), "{status} {text}");
    }
    let mut socket = tokio::net::TcpStream::connect(&gateway.address).await.unwrap();
    let head = "POST /v1/files HTTP/1.1\r\nhost: a\r\ncontent-type: multipart/form-data; boundary=B\r\ncontent-length: 600000000\r\n\r\n";
    socket.write_all(head.as_bytes()).await.unwrap();
    let mut status = [0; 12];
    in_time("a refusal", socket.read_exact(&mut status)).await.unwrap();
    assert_eq!(&status, b"HTTP/1.1 413");
    in_time("the refused files' removal", async { while stored_bytes(&site).await > 0 {} }).await;

    let name = "../../<b>é.jsonl";
    let file = gateway.call("POST files", form("batch", name, b"[]")).await;
    assert_eq!(file["filename"], name);
    for (field, value) in [
        ("endpoint", json!("/v1/images")),
        ("completion_window", json!("soon")),
        ("metadata", json!({"a": 1})),
    ] {
        let mut body = json!({"input_file_id": file["id"], "endpoint": "/v1/completions"});
        body[field] = value;
        let (status, text) = gateway.send("POST batches", body.to_string().into()).await;
        assert_eq!((status, &parse(&text)[0]["error"]["param"]), (400, &json!(field)));
    }
    let repeated = gateway.upload([row("a", json!({})), row("a", json!({}))]).await;
    for (file, complaint) in [(id(&file), "one JSON array"), (repeated, "line 2 repeats")] {
        let failed = gateway.until(&gateway.create(&file, "24h").await, "/status", "failed").await;
        assert!(
            failed["errors"]["data"][0]["message"].as_str().unwrap().contains(complaint),
            "{failed}"
        );
    }

    let mut chat = row("chat", json!({}));
    chat["url"] = "/v1/chat/completions".into();
    let file = gateway
        .upload([json!("x"), chat, row("typo", json!({"model": "stroy"})), row("good", json!({}))])
        .await;
    let batch = gateway.create(&file, "24h").await;
    gateway.call(&format!("DELETE files/{file}"), "").await;
    assert_eq!(gateway.status(&format!("GET files/{file}")).await, 404);
    let ended = gateway.until(&batch, "/status", "completed").await;
    let mut errors = gateway.lines(&ended["error_file_id"]).await;
    errors.sort_by_key(|line| line["error"]["line"].as_u64());
    assert_eq!(
        (statuses(&errors), column(&errors, "/error/line")),
        (json!([400, 400, 404]), json!([1, 2, 3]))
    );
    assert_eq!(
        column(&gateway.lines(&ended["output_file_id"]).await, "/custom_id"),
        json!(["good"])
    );
}

#[tokio::test]
async fn files_and_finished_batches_expire() {
    let (site, engine) = (Site::start().await, PacedEngine::start(Duration::ZERO));
    let worker = site.worker(&engine.url(), &[]).await;
    let gateway = Gateway::start(&site, &["--batch-retention", "6s"]).await;
    let file = gateway.upload(rows("r", 2)).await;
    let batch = gateway.create(&file, "24h").await;
    gateway.until(&batch, "/status", "completed").await;
    drop(worker);
    let emptied = async {
        while stored_bytes(&site).await > 0 {
            tokio::time::sleep(Duration::from_millis(200)).await;
        }
    };
    in_time("the store to empty", emptied).await;
    for line in [format!("GET files/{file}"), format!("GET batches/{batch}")] {
        assert_eq!(gateway.status(&line).await, 404);
    }
}

#[tokio::test]
async fn a_hosted_account_with_two_streams_runs_batch_after_batch() {
    let limits = "max_bytes_required: true, max_file: 30MB, max_streams: 2, max_consumers: 1";
    let site = Site::with(&hosting::account("", limits)).await;
    let engine = PacedEngine::start(Duration::ZERO);
    let _worker = site.worker(&engine.url(), &[]).await;
    let gateway = Gateway::start(&site, &[]).await;
    let padded = |number: usize| row(&number.to_string(), json!({"user": "x".repeat(20_000)}));
    let file = gateway.upload((0..150).map(padded)).await;
    for _ in 0..2 {
        let batch = gateway.create(&file, "24h").await;
        let output = gateway.until(&batch, "/status", "completed").await["output_file_id"].take();
        assert_eq!(gateway.lines(&output).await.len(), 150);
        let body = json!({"input_file_id": file, "endpoint": "/v1/completions"}).to_string();
        assert_eq!(gateway.send("POST batches", body.into()).await.0, 507);
        gateway.call(&format!("DELETE files/{}", output.as_str().unwrap()), "").await;
    }
}

#[tokio::test]
async fn a_gateway_with_no_jetstream_says_so() {
    let site = Site::with("").await;
    let (status, text) = Gateway::start(&site, &[]).await.send("GET files", Vec::new()).await;
    assert!(status == 503 && text.contains("--jetstream"), "{status} {text}");
}
