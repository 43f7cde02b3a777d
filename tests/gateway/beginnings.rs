//! How a stream begins, and what a continued answer says of itself.

use tonic::Status;

use crate::*;

#[tokio::test]
async fn an_engines_refusal_is_a_status_for_a_stream_too() {
    let fleet = Fleet::start(&[]).await;
    for path in ROUTES {
        let response = fleet.gateway.post(path, json!({"stream": true, "regex": "("}));
        fleet.engine.next_call().await.fail(Status::invalid_argument("a bad pattern"));
        assert_eq!(whole(response.await).await.0, 400);
    }
}

#[tokio::test]
async fn with_no_token_for_long_a_stream_begins_with_keep_alives_and_no_event() {
    let fleet = Fleet::start(&[]).await;
    let responses = ROUTES.map(|path| fleet.gateway.post(path, json!({"stream": true})));
    let (mut begun, mut calls) = (Vec::new(), Vec::new());
    for response in responses {
        calls.push(fleet.engine.next_call().await);
        let mut response = response.await;
        assert_eq!(response.chunk().await.unwrap().unwrap(), ": keep-alive\n\n");
        begun.push(response);
    }
    calls.into_iter().for_each(|call| send_text(call, "ok"));
    assert_eq!(events(begun.pop().unwrap()).await[0]["type"], "message_start");
    assert_eq!(events(begun.remove(0)).await[0]["choices"][0]["delta"]["role"], "assistant");
}

#[tokio::test]
async fn a_continued_answer_says_how_often_at_its_end() {
    let fleet = Fleet::start(&[]).await;
    for (path, streams, faults) in
        ROUTES.into_iter().flat_map(|it| [(it, true, 2), (it, false, 1), (it, true, 0)])
    {
        let response = fleet.gateway.post(path, json!({"stream": streams}));
        for _ in 0..faults {
            let call = fleet.engine.next_call().await;
            call.send(chunk(&ids("a")));
            call.fail(Status::unavailable("gone"));
        }
        send_text(fleet.engine.next_call().await, "b");
        let last = match streams {
            true => events(response.await).await.into_iter().rfind(Value::is_object).unwrap(),
            false => whole(response.await).await.1,
        };
        assert_eq!(last["continuations"], json!((faults > 0).then_some(faults)), "{path}: {last}");
    }
}
