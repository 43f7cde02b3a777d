//! A prompt that is too long, in the words that each API's clients look for.

use tonic::Status;

use crate::*;

fn of_length(path: &str, tokens: usize) -> Value {
    match path {
        COMPLETIONS => json!({"prompt": "x".repeat(tokens)}),
        // The template adds 20.
        _ => json!({"messages": [{"role": "user", "content": "x".repeat(tokens - 20)}]}),
    }
}

fn assert_too_long(path: &str, (status, body): (u16, Value), context: u32, numbers: &str) {
    let message = body["error"]["message"].as_str().unwrap();
    assert_eq!(status, 400, "{body}");
    if path == MESSAGES {
        assert!(message.starts_with(&format!("prompt is too long: {numbers}")), "{body}");
    } else {
        let words = format!("This model's maximum context length is {context} tokens");
        assert!(message.contains(&words), "{body}");
        assert_eq!(body["error"]["code"], "context_length_exceeded");
        assert_eq!(body["error"]["param"], if path == CHAT { "messages" } else { "prompt" });
    }
}

#[tokio::test]
async fn whatever_its_length() {
    let fleet = Fleet::start(&[]).await;
    for (tokens, numbers) in [
        (512, "512 tokens > 511 maximum"),
        (600, "600 tokens > 512 maximum"),
        (200_000, "messages: the prompt has over 512"),
    ] {
        for path in ROUTES {
            assert_too_long(
                path,
                fleet.gateway.ask(path, of_length(path, tokens)).await,
                512,
                numbers,
            );
        }
    }
}

#[tokio::test]
async fn also_if_only_the_engine_finds_it_so() {
    let fleet = Fleet::start(&[]).await;
    let invalid = Status::invalid_argument;
    for refusal in [
        invalid("The decoder prompt (length 300) is longer than the maximum model length of 256."),
        invalid("this model's maximum context length is 256 tokens, but the prompt contains 300"),
        invalid("Input length (300 tokens) exceeds the maximum allowed length (256 tokens)."),
        Status::internal("The prompt length (300.0) should not exceed max_num_tokens (256)"),
    ] {
        for (path, stream) in ROUTES.into_iter().zip([true, false, true]) {
            let mut fields = of_length(path, 300);
            // Or a constraint would get the blame.
            (fields["stream"], fields["regex"]) = (stream.into(), "a".into());
            let response = fleet.gateway.post(path, fields);
            fleet.engine.next_call().await.fail(refusal.clone());
            assert_too_long(path, whole(response.await).await, 256, "300 tokens > 256 maximum");
        }
    }
}
