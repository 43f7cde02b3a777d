//! The official Python SDKs. Their tests are in `sdk/`, and the engine's side of them is here.

use tokio::process::Command;

use crate::*;

const ROOT: &str = env!("CARGO_MANIFEST_DIR");

async fn run(tests: &str, context: usize) {
    let mut python = Command::new(inferry_testkit::dev_output("sdks"));
    let engine = engine(&story::tokenizer(), context);
    let mut fleet = Fleet::with(engine, &[], &["--api-key", "key"]).await;
    python.arg(format!("{ROOT}/tests/gateway/sdk/{tests}")).env_clear();
    let mut python =
        Process::from_command(python.env("GATEWAY", format!("http://{}", fleet.gateway.address)));
    let status = loop {
        tokio::select! {
            call = fleet.engine.next_call() => answer(call, &mut fleet, &mut python).await,
            status = python.exit() => break status,
        }
    };
    assert!(status.success() && python.stdout().contains("mid-answer"), "{}", python.stderr());
}

async fn answer(call: Call, fleet: &mut Fleet, python: &mut Process) {
    let prompt = prompt_of(&call);
    if prompt.contains("Garble") {
        garble(call);
    } else if prompt.contains("Die") {
        // The worker dies inside a character, once the SDK has seen what came before.
        let said = ids("One two é three");
        let (first, rest) = said.split_at("One two ".len() + 1);
        call.send(chunk(first));
        python.printed("mid-answer").await;
        fleet.replace_worker().await;
        let next = fleet.engine.next_call().await;
        assert_eq!(next.prompt(), [call.prompt(), first].concat());
        next.answer(&[rest, &[Toy::EOS]].concat(), "stop");
    } else if prompt.contains("<s>tool: 1 row") {
        assert!(prompt.contains(r#"{"input": "SELECT 1"}"#), "{prompt}");
        send_text(call, "One.");
    } else if prompt.contains("<s>tool: 06:12") {
        assert!(prompt.contains("<think>Tables.</think>Let me see.") && prompt.contains("Brest"));
        send_text(call, "At 06:12.");
    } else if prompt.contains("As JSON") {
        send_text(call, r#"{"port": "Brest"}"#);
    } else if prompt.contains("sea__tide") {
        send_text(call, &FULL_TURN.replace("tide", "sea__tide"));
    } else if prompt.contains("<tools>") && prompt.contains(r#""input""#) {
        let custom =
            r#"<tool_call>{"name": "sql", "arguments": {"input": "SELECT \"é\""}}</tool_call>"#;
        send_text(
            call,
            &format!("{custom}{}", &FULL_TURN[FULL_TURN.find("<tool_call>").unwrap()..]),
        );
    } else if prompt.contains("<tools>") {
        send_text(call, FULL_TURN);
    } else {
        send_text(call, "Hello. Bye.");
    }
}

#[tokio::test]
async fn openai() {
    run("test_openai.py", CONTEXT).await;
}

#[tokio::test]
async fn anthropic() {
    run("test_anthropic.py", CONTEXT).await;
}

#[tokio::test]
async fn openai_responses() {
    run("test_responses.py", 2048).await;
}
