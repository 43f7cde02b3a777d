//! Request ids, CORS, keep-alives and the drain.

use crate::*;

#[tokio::test]
async fn each_response_has_a_request_id_and_a_plain_one_of_the_callers_is_kept() {
    let bus = Bus::start().await;
    let gateway = Gateway::start(&bus, &[]).await;
    let id_for = async |given: &str| {
        let response = send(gateway.request("GET", "/nowhere").header("x-request-id", given)).await;
        assert_eq!(response.headers()["x-request-id"], response.headers()["request-id"]);
        response.headers()["request-id"].to_str().unwrap().to_owned()
    };
    assert_eq!(id_for("trace-7").await, "trace-7");
    let made = [id_for("two words").await, id_for(&"x".repeat(129)).await];
    assert!(made.iter().all(|id| id.starts_with("req_")) && made[0] != made[1]);
}

#[tokio::test]
async fn only_the_origins_that_are_named_get_cors_headers() {
    let bus = Bus::start().await;
    let (ours, theirs) = ("https://chat.example.com", "https://other.example.com");
    let cases: [(&[&str], _); 3] = [
        (&[], [None, None]),
        (&["--cors-origin", ours, "--api-key", "key"], [Some(ours), None]),
        (&["--cors-origin", "*"], [Some("*"), Some("*")]),
    ];
    for (flags, expected) in cases {
        let gateway = Gateway::start(&bus, flags).await;
        for (origin, expected) in [ours, theirs].into_iter().zip(expected) {
            let preflight = (gateway.request("OPTIONS", CHAT).header("origin", origin))
                .header("access-control-request-method", "POST")
                .header("access-control-request-headers", "authorization");
            let preflight = send(preflight).await;
            assert!(preflight.status().is_success());
            assert_eq!(
                preflight.headers().contains_key("access-control-allow-headers"),
                expected.is_some()
            );
            let refusal = send(gateway.request("POST", CHAT).header("origin", origin)).await;
            for response in [preflight, refusal] {
                let allowed = response.headers().get("access-control-allow-origin");
                assert_eq!(allowed.map(|it| it.to_str().unwrap()), expected);
            }
        }
    }
}

#[tokio::test]
async fn a_silent_stream_is_kept_alive() {
    let fleet = Fleet::start(&[]).await;
    let mut streams = Vec::new();
    for (path, sign) in [(CHAT, ": keep-alive\n\n"), (MESSAGES, "event: ping\n")] {
        let response = fleet.gateway.post(path, json!({"stream": true}));
        let call = fleet.engine.next_call().await;
        call.send(chunk(&ids("a")));
        streams.push((response.await, sign, call));
    }
    for (response, sign, _) in &mut streams {
        read_text(response, sign).await;
    }
}

#[tokio::test]
async fn sigterm_lets_open_requests_finish_and_refuses_new_ones() {
    let mut fleet = Fleet::start(&[]).await;
    let idle = TcpStream::connect(&fleet.gateway.address).await.unwrap();
    let streamed = fleet.gateway.post(CHAT, json!({"stream": true}));
    let folded = fleet.gateway.post(MESSAGES, json!({}));
    let calls = [fleet.engine.next_call().await, fleet.engine.next_call().await];

    fleet.gateway.process.signal("TERM");
    assert_eq!(read_to_close(idle).await, "");
    for (path, status) in [("/health", 200), ("/ready", 503)] {
        assert_eq!(fleet.gateway.get(path).await.0, status);
    }
    assert_eq!(fleet.gateway.ask(CHAT, json!({})).await.0, 503);

    calls.into_iter().for_each(|call| send_text(call, "ok"));
    assert_eq!(events(streamed.await).await.last().unwrap(), "[DONE]");
    assert_eq!(whole(folded.await).await.1["content"][0]["text"], "ok");
    assert!(fleet.gateway.process.exit().await.success());
}

#[tokio::test]
async fn the_end_of_a_drain_is_an_error_to_each_caller() {
    for (timeout, signals) in [("0", 1), ("3600", 2)] {
        let mut fleet = Fleet::start(&["--drain-timeout", timeout]).await;
        let streamed = fleet.gateway.post(MESSAGES, json!({"stream": true})).await;
        let folded = fleet.gateway.post(CHAT, json!({}));
        let calls = [fleet.engine.next_call().await, fleet.engine.next_call().await];
        for _ in 0..signals {
            fleet.gateway.process.signal("TERM");
            fleet.gateway.process.logged("draining").await;
        }
        assert_eq!(events(streamed).await.last().unwrap()["error"]["type"], "overloaded_error");
        assert_eq!(whole(folded.await).await.0, 503);
        assert!(fleet.gateway.process.exit().await.success());
        for call in calls {
            call.aborted().await;
        }
    }
}
