//! A real NATS server, and a caller that knows only the protocol.

use async_nats::{HeaderMap, Message, Subscriber};
use futures_util::StreamExt;
use inferry_local::NatsServer;
use serde_json::Value;

use crate::{Process, in_time};

pub struct Bus {
    pub server: NatsServer,
    pub nats: async_nats::Client,
}

impl Bus {
    pub async fn start() -> Self {
        Self::on(NatsServer::start(None, &[]).await.unwrap()).await
    }

    /// On a port that no other test takes while the server is down.
    pub async fn restartable() -> Self {
        Self::on(crate::start_on(crate::spare_port(), &[]).await).await
    }

    pub async fn on(server: NatsServer) -> Self {
        let nats = async_nats::connect(server.url()).await.unwrap();
        Self { server, nats }
    }

    /// Runs `inferry worker` on this bus, and waits until it can be reached.
    pub async fn worker(&self, inferry: &str, flags: &[&str]) -> Process {
        let url = self.server.url();
        let mut worker = Process::spawn(inferry, &[&["worker", "--nats", &url], flags].concat());
        self.reach(&mut worker).await;
        worker
    }

    pub async fn reach(&self, worker: &mut Process) {
        let ping = format!("$SRV.PING.inferry.{}", worker.logged_after("worker=\"").await);
        let answered = async { while self.nats.request(ping.clone(), "".into()).await.is_err() {} };
        in_time("the worker's subscriptions", answered).await;
    }

    pub async fn send(&self, subject: &str, body: impl Into<Vec<u8>>) -> Inbox {
        Inbox::of(&self.nats, subject, body).await
    }

    /// The one reply to a plain request.
    pub async fn request(&self, subject: &str, body: &Value) -> Value {
        self.send(subject, body.to_string()).await.any_frame().await
    }
}

pub struct Inbox(Subscriber);

impl Inbox {
    /// Publishes `body`, and takes the replies to it.
    pub async fn of(nats: &async_nats::Client, subject: &str, body: impl Into<Vec<u8>>) -> Self {
        Self::with_headers(nats, subject, HeaderMap::new(), body).await
    }

    pub async fn with_headers(
        nats: &async_nats::Client,
        subject: &str,
        headers: HeaderMap,
        body: impl Into<Vec<u8>>,
    ) -> Self {
        let (subject, address, body) = (subject.to_owned(), nats.new_inbox(), body.into().into());
        let inbox = Self(nats.subscribe(address.clone()).await.unwrap());
        nats.publish_with_reply_and_headers(subject, address, headers, body).await.unwrap();
        inbox
    }

    pub async fn message(&mut self) -> Message {
        in_time("a reply", self.0.next()).await.unwrap()
    }

    pub async fn any_frame(&mut self) -> Value {
        let message = self.message().await;
        serde_json::from_slice(&message.payload).unwrap_or_else(|_| panic!("{message:?}"))
    }

    /// The next frame that is no ping.
    pub async fn frame(&mut self) -> Value {
        loop {
            let frame = self.any_frame().await;
            if frame["type"] != "ping" {
                return frame;
            }
        }
    }

    /// The frames up to the last one, which must be followed by the empty message.
    pub async fn rest(&mut self) -> Vec<Value> {
        let mut frames = vec![self.frame().await];
        while !matches!(frames.last().unwrap()["type"].as_str(), Some("done" | "error")) {
            frames.push(self.frame().await);
        }
        assert!(self.message().await.payload.is_empty());
        frames
    }

    /// What has come and not been read.
    pub fn unread(&mut self) -> Option<Message> {
        futures_util::FutureExt::now_or_never(self.0.next()).flatten()
    }
}
