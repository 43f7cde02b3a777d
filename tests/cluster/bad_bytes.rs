//! async-nats drops its connection when a message's header or reply subject is not UTF-8.

use futures_util::TryStreamExt;
use inferry_client::Client;
use inferry_schemas::{Fold, Job};
use inferry_testkit::Bus;
use tokio::io::AsyncWriteExt;
use tokio::net::TcpStream;

use crate::*;

const MESSAGES: [&[u8]; 2] = [
    b"PUB llm.v1.completion.story \xff 2\r\n{}\r\n",
    b"HPUB llm.v1.completion.story x 18 20\r\nNATS/1.0\r\nA: \xff\r\n\r\n{}\r\n",
];

#[tokio::test]
async fn a_running_answer_survives_messages_that_are_not_utf8() {
    let (bus, engine) = (Bus::start().await, PacedEngine::start(Duration::from_millis(10)));
    let mut worker = bus.worker(INFERRY, &["--engine", &engine.url()]).await;
    let client = Client::new(bus.nats.clone());
    let mut job = Job::completion("x");
    (job.max_tokens, job.ignore_eos, job.job_id) = (Some(200), Some(true), Some("j".into()));
    let undisturbed = client.answer("story", &job).await.unwrap();

    let mut sender = TcpStream::connect(("127.0.0.1", bus.server.port())).await.unwrap();
    sender.write_all(b"CONNECT {\"headers\":true}\r\n").await.unwrap();
    let (mut frames, mut fold) = (client.stream("story", &job).await.unwrap(), Fold::default());
    for (sent, message) in MESSAGES.into_iter().enumerate() {
        for _ in 0..20 {
            fold.push(frames.try_next().await.unwrap().unwrap().event);
        }
        bus.reach(&mut worker).await;
        sender.write_all(message).await.unwrap();
        worker.logged_times("NATS: connected", sent + 2).await;
    }
    let answer = loop {
        if let Some(outcome) = fold.push(frames.try_next().await.unwrap().unwrap().event) {
            break outcome.unwrap();
        }
    };
    assert_eq!(answer, undisturbed);
    assert_eq!(engine.calls().opened, 2, "the job went on, and was not sent again");
}
