//! The programs in `docs/clients.md`, on packages that are installed outside the checkout.

use std::time::Duration;

use inferry_client::Client;
use inferry_local::DEMO_MODEL;
use inferry_schemas::{Job, Message};
use inferry_testkit::{Bus, PacedEngine, Process, dev_output};

use crate::{INFERRY, ROOT};

async fn outlives_its_worker(language: &str, tool: &str) {
    let (bus, engine) = (Bus::start().await, PacedEngine::start(Duration::from_millis(100)));
    let page = std::fs::read_to_string(format!("{ROOT}/docs/clients.md")).unwrap();
    let block = page.split("```").find_map(|it| it.strip_prefix(&format!("{language}\n")));
    let program = block.unwrap().replace("nats://127.0.0.1:4222", &bus.server.url());
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("program"), program).unwrap();
    let path = folder.path().to_str().unwrap();
    let script = format!("{ROOT}/tests/clients/install.sh");
    let mut install = Process::spawn(&script, &[language, path, &dev_output(tool)]);
    assert!(install.exit().await.success(), "{}{}", install.stdout(), install.stderr());

    let flags = ["--engine", &engine.url(), "--model", DEMO_MODEL];
    let first = bus.worker(INFERRY, &flags).await;
    let mut caller = Process::spawn("sh", &[&format!("{path}/run")]);
    caller.printed("Once").await;
    first.signal("KILL");
    let _second = bus.worker(INFERRY, &flags).await;
    assert!(caller.exit().await.success(), "{}", caller.stderr());
    assert_eq!(engine.calls().opened, 2);

    let mut job = Job::chat(vec![Message::user("Why is the sky blue?")]);
    job.max_tokens = Some(40);
    let expected = Client::new(bus.nats).answer(DEMO_MODEL, &job).await.unwrap();
    assert_eq!(caller.stdout(), expected.choices[0].text);
}

#[tokio::test]
async fn the_python_program_outlives_its_worker() {
    outlives_its_worker("python", "sdks").await;
}

#[tokio::test]
async fn the_typescript_program_outlives_its_worker() {
    outlives_its_worker("ts", "node").await;
}

#[tokio::test]
async fn the_go_program_outlives_its_worker() {
    outlives_its_worker("go", "go").await;
}
