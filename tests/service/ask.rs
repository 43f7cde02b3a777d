//! `inferry ask`.

use inferry_testkit::chunk;

use crate::*;

fn ask(bus: &Bus, arguments: &[&str]) -> Process {
    Process::spawn(INFERRY, &[&["ask", "--nats", &bus.server.url()], arguments].concat())
}

#[tokio::test]
async fn ask_finds_the_only_model_and_prints_its_answer() {
    let fleet = Fleet::start(&[]).await;
    let mut ask = ask(&fleet.bus, &["--completion", "--max-tokens", "7", "two", "words"]);
    let call = fleet.engine.next_call().await;
    assert_eq!((call.prompt(), call.params().max_tokens), (&*ids("two words"), Some(7)));
    call.answer(&ids("Héllo"), "stop");
    assert!(ask.exit().await.success());
    assert_eq!(ask.stdout(), "Héllo\n");
}

#[tokio::test]
async fn ctrl_c_cancels_the_job() {
    let fleet = Fleet::start(&[]).await;
    let mut ask = ask(&fleet.bus, &["--model", MODEL, "--json", "Hi"]);
    let call = fleet.engine.next_call().await;
    call.send(chunk(&ids("so far")));
    ask.printed(r#""text":"so far""#).await;
    ask.signal("INT");
    call.aborted().await;
    assert_eq!(ask.exit().await.code(), Some(130));
}

#[tokio::test]
async fn ask_fails_with_the_reason() {
    let (fleet, empty) = (Fleet::start(&[]).await, Bus::start().await);
    for (bus, arguments, words) in [
        (&empty, &["Hi"][..], "no worker answers"),
        (&fleet.bus, &["--model", "nobody", "Hi"], "no worker serves the model \"nobody\""),
        (&fleet.bus, &["--temperature", "9", "Hi"], "temperature: must be from 0 to 2"),
    ] {
        let mut ask = ask(bus, arguments);
        assert_eq!(ask.exit().await.code(), Some(1));
        assert!(ask.stderr().contains(words), "{}", ask.stderr());
    }
}
