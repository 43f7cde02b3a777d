#![cfg(test)]

use inferry_schemas::{Encoding, Event, Fold, Frame, Job, JobKind, Subjects};
use serde_json::{Value, json};

fn frame(json: &Value) -> Frame {
    Encoding::Json.decode(json.to_string().as_bytes()).unwrap()
}

/// One of each type, with every field set, and its frozen bincode.
fn samples() -> Vec<(Value, &'static str)> {
    let usage = json!({"prompt_tokens": 1, "completion_tokens": 300, "cached_tokens": 3, "reasoning_tokens": 4});
    let logprobs = json!([{"id": 7, "token": "t", "bytes": [116], "logprob": -0.5,
        "top_logprobs": [{"id": 8, "token": "u", "bytes": [117], "logprob": -2.0}]}]);
    let calls = json!([{"index": 1, "id": "c", "function": {"name": "f", "arguments": "{}"}}]);
    let prompt = json!({"index": 2, "text": "p", "token_ids": [9], "more": true,
        "logprobs": [{"id": 9, "token": "p", "bytes": [112], "logprob": null}]});
    let delta = json!({"index": 2, "text": "t", "reasoning": "r", "tool_calls": calls,
        "token_ids": [7], "logprobs": logprobs, "finish_reason": "length", "matched_stop": 7,
        "hidden_states": [[1.0]]});
    let with = |body: &Value, more: Value| {
        let mut body = body.as_object().unwrap().clone();
        body.extend(more.as_object().unwrap().clone());
        Value::Object(body)
    };
    let choice = with(&delta, json!({"prompt": prompt, "matched_stop": "s"}));
    vec![
        (
            json!({"type": "start", "seq": 0, "id": "i", "model": "m", "fingerprint": "f",
                "worker": "w", "control": "c", "warnings": ["x"]}),
            "01000169016d016601770163010178",
        ),
        (with(&prompt, json!({"type": "prompt", "seq": 1})), "02010201700109010901700170000001"),
        (
            with(&delta, json!({"type": "delta", "seq": 2})),
            "030202017401720101010163010166027b7d010701070174017401000000bf010801750175000000c0\
             010101010701010000803f",
        ),
        (json!({"type": "ping", "seq": 3, "control": "c"}), "04030163"),
        (json!({"type": "done", "seq": 3, "usage": usage}), "050301fb2c010304"),
        (
            json!({"type": "error", "seq": 3, "code": 503, "kind": "k", "message": "m",
                "param": "p", "retryable": true}),
            "0603fbf701016b016d01017001",
        ),
        (
            json!({"type": "result", "seq": 0, "id": "i", "model": "m", "fingerprint": "f",
                "warnings": [], "usage": usage, "choices": [choice]}),
            "07000169016d01660001fb2c0103040102017401720101010163010166027b7d0107010701740174\
             01000000bf010801750175000000c001010100017301010000803f010201700109010901700170000001",
        ),
    ]
}

#[test]
fn every_frame_keeps_its_json_and_its_bincode() {
    for (json, hex) in samples() {
        let frame = frame(&json);
        let written: Value =
            serde_json::from_slice(&Encoding::Json.encode(&frame).unwrap()).unwrap();
        assert_eq!(written, json);
        let binary = Encoding::Bincode.encode(&frame).unwrap();
        assert_eq!(binary.iter().map(|byte| format!("{byte:02x}")).collect::<String>(), hex);
        assert_eq!(Encoding::Bincode.decode(&binary).unwrap(), frame);
    }
}

#[test]
fn cut_padded_or_oversized_bincode_is_an_error() {
    for (json, _) in samples() {
        let binary = Encoding::Bincode.encode(&frame(&json)).unwrap();
        assert!((0..binary.len()).all(|end| Encoding::Bincode.decode(&binary[..end]).is_err()));
        assert!(Encoding::Bincode.decode(&[binary, vec![0]].concat()).is_err());
    }
    let claims_an_exabyte = [4, 0, 253, 0, 0, 0, 0, 0, 0, 0, 16];
    assert!(Encoding::Bincode.decode(&claims_an_exabyte).is_err());
}

#[test]
fn readers_pass_over_what_is_newer_in_both_encodings() {
    let newer = br#"{"type":"progress","seq":5,"percent":40}"#;
    let wrapped = [&[0, newer.len() as u8], newer.as_slice()].concat();
    assert_eq!(Encoding::Json.decode(newer).unwrap(), Frame::new(5, Event::Unknown));
    assert_eq!(Encoding::Bincode.decode(&wrapped).unwrap(), Frame::new(5, Event::Unknown));

    let delta =
        frame(&json!({"type": "delta", "seq": 1, "index": 0, "mood": 1, "finish_reason": "new"}));
    let binary = Encoding::Bincode.encode(&delta).unwrap();
    assert_eq!((binary[0], Encoding::Bincode.decode(&binary).unwrap()), (0, delta));
}

#[test]
fn the_fold_sums_interleaved_choices_and_split_pieces() {
    let call = |function| json!([{"index": 0, "function": function}]);
    let events = [
        json!({"type": "start", "id": "i", "model": "m", "fingerprint": "f", "warnings": ["w"]}),
        json!({"type": "prompt", "index": 1, "text": "a", "token_ids": [1], "more": true}),
        json!({"type": "prompt", "index": 1, "text": "b", "token_ids": [2]}),
        json!({"type": "delta", "index": 1, "text": "c", "token_ids": [3]}),
        json!({"type": "delta", "index": 0, "tool_calls": call(json!({"name": "f", "arguments": "{"}))}),
        json!({"type": "ping"}),
        json!({"type": "delta", "index": 1, "text": "d", "token_ids": [4], "finish_reason": "stop", "matched_stop": "x"}),
        json!({"type": "delta", "index": 0, "tool_calls": call(json!({"arguments": "}"})), "finish_reason": "tool_calls"}),
        json!({"type": "done", "usage": {"completion_tokens": 2}}),
    ];
    let mut fold = Fold::default();
    let answer =
        events.into_iter().find_map(|event| fold.push(serde_json::from_value(event).unwrap()));
    let answer = json!(answer.unwrap().unwrap());
    assert_eq!((&answer["id"], &answer["warnings"]), (&json!("i"), &json!(["w"])));
    assert_eq!(answer["usage"]["completion_tokens"], 2);
    assert_eq!(
        answer["choices"],
        json!([
            {"index": 0, "text": "", "token_ids": [], "finish_reason": "tool_calls",
                "tool_calls": call(json!({"name": "f", "arguments": "{}"}))},
            {"index": 1, "text": "cd", "token_ids": [3, 4], "finish_reason": "stop", "matched_stop": "x",
                "prompt": {"index": 1, "text": "ab", "token_ids": [1, 2], "more": false}},
        ])
    );
}

#[test]
fn a_subject_escapes_only_what_nats_would_misread() {
    for (model, token) in [
        ("acme/Big-2.5-7B", "acme/Big-2.5-7B"),
        ("a b\t\r\n*>%", "a%20b%09%0D%0A%2A%3E%25"),
        ("é", "%C3%A9"),
        (".a..b.", "%2Ea.%2Eb%2E"),
        ("a...b", "a.%2E.b"),
        ("$x:y@z", "$x:y@z"),
    ] {
        assert_eq!(Subjects::default().job(JobKind::Chat, model), format!("llm.v1.chat.{token}"));
    }
    assert_eq!("acme.llm".parse::<Subjects>().unwrap().models(), "acme.llm.v1.models");
    for prefix in ["", "a.", "a b", "*", "$SYS"] {
        assert!(prefix.parse::<Subjects>().is_err(), "{prefix}");
    }
}

#[test]
fn accept_picks_the_first_encoding_that_it_lists() {
    for (accept, encoding) in [
        ("application/x-bincode", Encoding::Bincode),
        ("text/html, Application/X-Bincode;q=0.9", Encoding::Bincode),
        ("application/json, application/x-bincode", Encoding::Json),
        ("*/*", Encoding::Json),
    ] {
        assert_eq!(Encoding::from_accept(accept), encoding, "{accept}");
    }
}

#[test]
fn a_body_that_is_no_job_is_a_400_that_names_the_field() {
    let deep = format!(r#"{{"metadata":{}{}}}"#, "[".repeat(100_000), "]".repeat(100_000));
    let long = format!(r#"{{"temperature":"{}"}}"#, "é".repeat(100_000));
    let cases: [(&[u8], Option<&str>, &str); 14] = [
        (b"", None, "not valid JSON"),
        (b"[1]", None, "a JSON object"),
        (b"{} {}", None, "trailing"),
        (br#"{"prompt":"a"#, Some("prompt"), "not valid JSON"),
        (b"{\"prompt\":\"\xff\"}", Some("prompt"), "valid UTF-8"),
        (br#"{"prompt":"\ud800"}"#, Some("prompt"), "surrogate"),
        (br#"{"prompt":"\udc00"}"#, Some("prompt"), "surrogate"),
        (br#"{"prompt":[1,"a"]}"#, Some("prompt"), "a list of either"),
        (br#"{"prompt":[-1]}"#, Some("prompt"), "token ids"),
        (br#"{"n":1.5}"#, Some("n"), "a whole number"),
        (br#"{"n":1,"n":2}"#, None, "duplicate field `n`"),
        (br#"{"messages":[{"role":"user","content":3}]}"#, Some("messages"), "messages[0].content"),
        (deep.as_bytes(), Some("metadata"), "127 levels"),
        (long.as_bytes(), Some("temperature"), "expected a number"),
    ];
    for (body, param, words) in cases {
        let error = Job::from_json(body).unwrap_err();
        assert_eq!((error.code, error.param.as_deref()), (400, param), "{error}");
        assert!(error.message.contains(words) && error.message.len() < 2000, "{error}");
    }
}

#[test]
fn stream_is_found_in_a_body_that_is_otherwise_broken() {
    assert!(Job::asks_to_stream(b"{\"prompt\":\"\xff\",\"n\":[],\"stream\":true,"));
    assert!(!Job::asks_to_stream(br#"{"metadata":{"stream":true},"stream":null}"#));
}

#[test]
fn a_whole_number_may_be_written_with_a_point() {
    let job = Job::from_json(br#"{"max_tokens":20.0,"seed":9007199254740993,"n":null}"#).unwrap();
    assert_eq!((job.max_tokens, job.seed, job.n), (Some(20), Some(9_007_199_254_740_993), None));
    for wrong in ["20.5", "1e30", r#""20""#] {
        let error = Job::from_json(format!(r#"{{"max_tokens":{wrong}}}"#).as_bytes()).unwrap_err();
        assert!(
            error.message.starts_with("max_tokens: ") && error.message.contains("whole number")
        );
    }
}

#[test]
fn an_error_with_a_newer_field_travels_as_json_within_bincode() {
    use inferry_schemas::{ErrorKind, JobError};
    let plain = JobError::new(ErrorKind::Overloaded, "full");
    let newer = plain.clone().with_retry_after(std::time::Duration::from_millis(70));
    for (error, variant) in [(plain, 6), (newer, 0)] {
        let frame = Frame::new(0, Event::Error(error));
        let bytes = Encoding::Bincode.encode(&frame).unwrap();
        assert_eq!((bytes[0], Encoding::Bincode.decode(&bytes).unwrap()), (variant, frame));
    }
}
