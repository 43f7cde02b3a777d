//! Input files, good and bad.

use std::io::Write;

use crate::*;

#[tokio::test]
async fn a_row_takes_vllms_fields_and_gets_the_gateways_words() {
    let (site, engine) = (Site::start().await, scripted());
    let _worker = site.worker(&engine.url(), &[]).await;
    let cut = row("cut off", json!({"truncate_prompt_tokens": 3, "prompt_logprobs": 0}));
    let long = row("long", json!({"prompt": "x".repeat(5000)}));
    site.write("in.jsonl", [cut, long, row("barred", json!({"bad_words": ["x"]}))]);
    let answer = async {
        let (call, protocol) = (engine.next_call().await, inferry_engine::Protocol::VllmSmg);
        let seen = inferry_testkit::dialect::Seen::read(protocol, &call.bytes);
        let sampled = inferry_testkit::dialect::Sampled {
            ids: seen.prompt(),
            finish: "stop",
            cached_tokens: 0,
        };
        sampled.messages(protocol, &seen).into_iter().for_each(|it| call.send_bytes(it));
    };
    tokio::join!(site.batch(&RUN), answer).0.exits(SOME_FAILED);
    let output = site.read("out.jsonl");
    assert_eq!(texts(&output), json!(["off", null, null]));
    let scores = &output[0]["response"]["body"]["choices"][0]["prompt_logprobs"];
    assert_eq!(scores[2]["102"]["logprob"], -4.0);
    assert!(output[1].to_string().contains("maximum context length is 4096 tokens"));
    assert_eq!(output[2]["response"]["body"]["error"]["param"], "bad_words");
}

#[tokio::test]
async fn a_row_is_answered_as_the_same_live_job_is() {
    let (site, engine) = (Site::start().await, PacedEngine::start(Duration::ZERO));
    let _workers = (
        site.worker(&engine.url(), &[]).await,
        site.worker(&engine.url(), &["--model", "acme/Other 2.5", "--revision", "2"]).await,
    );
    let messages = json!([{"role": "user", "content": "Think."}]);
    let chat =
        json!({"model": "acme/Other 2.5", "messages": messages, "n": 2, "seed": 3, "odd": 1});
    let chat_row = json!({"custom_id": "c", "url": "/v1/chat/completions", "body": chat});
    site.write("in.jsonl", [chat_row, row("p", json!({"stream": true}))]);
    site.batch(&RUN).await.exits(0).says("2 rows, 2 succeeded, 0 failed");

    let live = site.bus.request("llm.v1.chat.acme/Other%202.5", &chat).await;
    let output = site.read("out.jsonl");
    let body = &output[0]["response"]["body"];
    for index in 0..2 {
        assert_eq!(body["choices"][index]["message"]["content"], live["choices"][index]["text"]);
    }
    assert_eq!(body["system_fingerprint"], live["fingerprint"]);
    assert_eq!(body["usage"]["completion_tokens"], live["usage"]["completion_tokens"]);
    assert!(body["warnings"][0].as_str().unwrap().contains("odd"));
    assert_eq!(column(&output, "/response/body/model"), json!(["acme/Other 2.5", MODEL]));
    let objects = column(&output, "/response/body/object");
    assert_eq!(objects, json!(["chat.completion", "text_completion"]));
    assert_eq!(column(&output, "/error"), json!([null, null]));
}

#[tokio::test]
async fn a_bad_row_fails_alone_with_its_line_number() {
    let (site, engine) = (Site::start().await, PacedEngine::start(Duration::ZERO));
    let _worker = site.worker(&engine.url(), &[]).await;
    let with = |id: &str, field: &str, value: Value| {
        let mut row = row(id, json!({}));
        row[field] = value;
        row.to_string().into_bytes()
    };
    let deep = format!(r#"{{"model":"story","x":{}{}}}"#, "[".repeat(9999), "]".repeat(9999));
    let deep = format!(r#"{{"custom_id":"deep","url":"/v1/completions","body":{deep}}}"#);
    let bad = [
        (b"[4]".to_vec(), Value::Null, "must be a JSON object"),
        (br#"{"custom_id":"cut","body":{"mo"#.to_vec(), json!("cut"), "not valid JSON"),
        (b"{\"custom_id\":\"old\",\"body\":\"caf\xe9\"}".to_vec(), json!("old"), "not UTF-8"),
        (with("", "custom_id", json!([1])), Value::Null, "custom_id: "),
        (with("get", "method", json!("GET")), json!("get"), "method: "),
        (with("url", "url", json!("/v1/moderations")), json!("url"), "url: "),
        (with("body", "body", json!("{}")), json!("body"), "body: "),
        (with("model", "body", json!({"prompt": "x"})), json!("model"), "body.model: "),
        (with("kind", "url", json!("/v1/chat/completions")), json!("kind"), "messages: "),
        (row("hot", json!({"temperature": 9})).to_string().into(), json!("hot"), "temperature"),
        (deep.into_bytes(), json!("deep"), "127 levels"),
    ];
    let good = |id| row(id, json!({})).to_string().into_bytes();
    let lines: Vec<_> = bad.iter().map(|(line, ..)| line.clone()).collect();
    let lines = [vec![good("first")], lines, vec![good("last")]].concat();
    std::fs::write(site.path("in.jsonl"), lines.join(&b'\n')).unwrap();

    site.batch(&["run", "in.jsonl", "--check"]).await.exits(SOME_FAILED).says("13 rows, 11 bad");
    site.batch(&RUN).await.exits(SOME_FAILED).says("bad row: line 2: ").says("11 failed");
    let output = site.read("out.jsonl");
    assert_eq!(statuses(&output), json!([vec![200], vec![400; 11], vec![200]].concat()));
    for (line, (_, id, problem)) in (2..).zip(bad) {
        let failure = &output[line - 1];
        let message = failure["error"]["message"].as_str().unwrap();
        assert!(message.starts_with(&format!("line {line}: ")), "{message}");
        assert!(message.contains(problem), "{message}");
        assert_eq!((&failure["custom_id"], &failure["error"]["line"]), (&id, &json!(line)));
    }
    assert_eq!(engine.calls().opened, 2);
}

#[tokio::test]
async fn a_file_is_the_same_batch_however_it_was_saved() {
    let (site, engine) = (Site::start().await, PacedEngine::start(Duration::ZERO));
    let _worker = site.worker(&engine.url(), &[]).await;
    let ids = [r#"7"#, r#""7""#, "123456789012345678901234567890", r#""a b.*>\r\n\u0000 潮🦀""#];
    let line = |id| row("é", json!({})).to_string().replacen(r#""é""#, id, 1) + "\n";
    let clean = ids.map(line).concat();
    let utf16 = |unit: fn(u16) -> [u8; 2]| {
        format!("\u{feff}{}", clean.replace('\n', "\r\n")).encode_utf16().flat_map(unit).collect()
    };
    let gzip = |bytes: &[u8]| {
        let mut zipper = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
        zipper.write_all(bytes).unwrap();
        zipper.finish().unwrap()
    };
    let (head, tail) = clean.as_bytes().split_at(50);
    let saved: [Vec<u8>; 9] = [
        clean.trim_end().into(),
        format!("\u{feff}{clean}").into(),
        clean.replace('\n', "\r\n").into(),
        clean.replace('\n', "\r").into(),
        format!("\n{}", clean.replace('\n', "\n \t\n")).into(),
        utf16(u16::to_le_bytes),
        utf16(u16::to_be_bytes),
        [gzip(head), gzip(tail)].concat(),
        gzip(&utf16(u16::to_le_bytes)),
    ];

    std::fs::write(site.path("in.jsonl"), &clean).unwrap();
    site.batch(&RUN).await.exits(0);
    let expected = std::fs::read_to_string(site.path("out.jsonl")).unwrap();
    for (line, id) in expected.lines().zip(ids) {
        assert!(line.contains(&format!(r#""custom_id":{id},"#)), "{line}");
    }
    for bytes in saved {
        std::fs::write(site.path("in.jsonl"), bytes).unwrap();
        std::fs::remove_file(site.path("out.jsonl")).unwrap();
        site.batch(&RUN).await.exits(0).says("Resuming");
        assert_eq!(std::fs::read_to_string(site.path("out.jsonl")).unwrap(), expected);
    }
    let mut piped = site.command(&["run", "-", "--output", "out.jsonl"]);
    let piped = piped.stdin(std::fs::File::open(site.path("in.jsonl")).unwrap()).output().await;
    assert!(piped.unwrap().status.success());
    assert_eq!(engine.calls().opened, ids.len());
}

#[tokio::test]
async fn a_file_that_is_wrong_as_a_whole_is_refused_before_anything_runs() {
    let site = Site::start().await;
    let [a, b] = ["é", "b"].map(|id| row(id, json!({})));
    let repeated = format!("{a}\n\n{b}\n{}\n", a.to_string().replace('é', "\\u00e9"));
    for (text, complaint) in [
        (repeated, r#"line 4 repeats the custom_id "\u00e9" of line 1"#),
        (json!([a, b]).to_string(), "one JSON array"),
        (format!("{:#}\n", json!([a, b])), "one JSON array"),
        ("\n".to_owned(), "no rows"),
    ] {
        std::fs::write(site.path("in.jsonl"), text).unwrap();
        site.batch(&RUN).await.exits(1).says(complaint);
        site.batch(&["run", "in.jsonl", "--check"]).await.exits(1).says(complaint);
    }

    site.write("in.jsonl", [a.clone()]);
    std::fs::hard_link(site.path("in.jsonl"), site.path("twin")).unwrap();
    for (output, complaint) in [
        ("./in.jsonl", "is the input"),
        ("twin", "is the input"),
        (".", "is a folder"),
        ("nowhere/out.jsonl", "can't write"),
    ] {
        site.batch(&["run", "in.jsonl", "--output", output]).await.exits(1).says(complaint);
    }
    site.batch(&[&RUN[..], &["--check"]].concat()).await.exits(0).says("1 rows, 0 bad");
    assert_eq!(site.read("in.jsonl"), [a]);
    assert!(site.list().await.is_empty() && !site.path("out.jsonl").exists());
}

#[tokio::test]
async fn a_model_that_nobody_serves_is_said_at_once() {
    let (site, engine) = (Site::start().await, PacedEngine::start(Duration::ZERO));
    let _worker = site.worker(&engine.url(), &[]).await;
    site.write("in.jsonl", [row("a", json!({})), row("b", json!({"model": "late"}))]);
    let complaint = r#"no worker serves "late" (line 2); the fleet serves {"story"}"#;
    site.batch(&RUN).await.exits(1).says(complaint).says("--if-unserved");
    assert!(site.list().await.is_empty());

    site.batch(&[&RUN[..], &["--if-unserved", "fail"]].concat()).await.exits(SOME_FAILED);
    assert_eq!(statuses(&site.read("out.jsonl")), json!([200, 404]));

    let mut run = site.spawn(&[&RUN[..], &["--if-unserved", "wait", "--retry-failed"]].concat());
    run.logged(complaint).await;
    let _late = site.worker(&engine.url(), &["--model", "late"]).await;
    ended(run).await.exits(0);
    assert_whole(&site);
    assert_eq!(engine.calls().opened, 2);
}

#[tokio::test]
async fn rows_and_results_may_be_larger_than_max_payload() {
    let site = Site::with("max_payload: 8192, jetstream { store_dir: STORE }").await;
    let engine = PacedEngine::start(Duration::ZERO);
    let _worker = site.worker(&engine.url(), &[]).await;
    let (long, long_id) = ("潮".repeat(10_000), "i".repeat(70_000));
    let mut named = row("named", json!({}));
    named["custom_id"] = long_id.into();
    let wordy = json!({"max_tokens": 500, "ignore_eos": true, "logprobs": 1});
    site.write(
        "in.jsonl",
        [row("e", json!({"prompt": long, "echo": true})), row("w", wordy), named],
    );
    site.batch(&RUN).await.exits(0);

    assert_whole(&site);
    let output = site.read("out.jsonl");
    assert!(texts(&output)[0].as_str().unwrap().starts_with(&format!("{long}Once")));
    let scores = &output[1]["response"]["body"]["choices"][0]["logprobs"]["token_logprobs"];
    assert_eq!(scores.as_array().unwrap().len(), 500);
}
