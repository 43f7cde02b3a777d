//! The programs in `examples/`, against a real worker.

#![cfg(test)]

#[path = "../../examples/frontend.rs"]
#[expect(dead_code, reason = "its `main` reads the terminal")]
mod frontend;

use std::time::Duration;

use inferry_client::Client;
use inferry_schemas::{Job, Message};
use inferry_testkit::{Bus, PacedEngine, Process, dev_output};

const INFERRY: &str = env!("CARGO_BIN_EXE_inferry");
const ROOT: &str = env!("CARGO_MANIFEST_DIR");
const MODEL: &str = PacedEngine::MODEL;

struct Fleet {
    bus: Bus,
    engine: PacedEngine,
    worker: Process,
}

impl Fleet {
    async fn start(pace: Duration) -> Self {
        let (bus, engine) = (Bus::start().await, PacedEngine::start(pace));
        let worker = bus.worker(INFERRY, &["--engine", &engine.url()]).await;
        Self { bus, engine, worker }
    }

    /// The answer as an example prints it.
    async fn expected(&self, messages: &[Message]) -> String {
        let answer =
            Client::new(self.bus.nats.clone()).answer(MODEL, &Job::chat(messages.to_vec())).await;
        answer.unwrap().choices.remove(0).text + "\n"
    }

    fn run(&self, interpreter: &str, example: &str, model: &str) -> Process {
        let script = format!("{ROOT}/examples/{example}");
        Process::spawn(interpreter, &[&script, &self.bus.server.url(), model, "Hi"])
    }
}

#[tokio::test]
async fn the_python_and_javascript_callers_answer_or_say_why_not() {
    let fleet = Fleet::start(Duration::ZERO).await;
    let expected = fleet.expected(&[Message::user("Hi")]).await;
    for (interpreter, example) in
        [(dev_output("sdks"), "recover.py"), (dev_output("node"), "ask.mjs")]
    {
        let mut caller = fleet.run(&interpreter, example, MODEL);
        assert!(caller.exit().await.success(), "{}", caller.stderr());
        assert_eq!(caller.stdout(), expected);

        let mut caller = fleet.run(&interpreter, example, "nobody");
        assert_eq!(caller.exit().await.code(), Some(1));
        assert!(caller.stderr().starts_with("error: no worker"), "{}", caller.stderr());
    }
}

#[tokio::test]
async fn the_python_caller_outlives_its_worker() {
    let fleet = Fleet::start(Duration::from_millis(100)).await;
    let mut caller = fleet.run(&dev_output("sdks"), "recover.py", MODEL);
    caller.printed("Once").await;
    fleet.worker.signal("KILL");
    let _second = fleet.bus.worker(INFERRY, &["--engine", &fleet.engine.url()]).await;
    assert!(caller.exit().await.success(), "{}", caller.stderr());
    assert_eq!(fleet.engine.calls().opened, 2);
    assert_eq!(caller.stdout(), fleet.expected(&[Message::user("Hi")]).await);
}

#[tokio::test]
async fn the_rust_frontend_holds_a_conversation() {
    let fleet = Fleet::start(Duration::ZERO).await;
    let first = fleet.expected(&[Message::user("Hi")]).await;
    let turns = [
        Message::user("Hi"),
        Message::assistant(first.trim_end_matches('\n')),
        Message::user("More"),
    ];
    let expected = first + &fleet.expected(&turns).await;

    let (client, mut output) = (Client::new(fleet.bus.nats.clone()), Vec::new());
    frontend::chat(&client, MODEL, &b"Hi\nMore\n"[..], &mut output).await.unwrap();
    assert_eq!(String::from_utf8(output).unwrap(), expected);
}
