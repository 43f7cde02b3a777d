//! A gateway whose worker is the test itself, which so sees each job as it is on the bus.

use async_nats::Subscriber;
use futures_util::StreamExt;
use inferry_schemas::Encoding;

use crate::*;

pub struct StandIn {
    pub gateway: Gateway,
    bus: Bus,
    jobs: Subscriber,
}

impl StandIn {
    pub async fn start(gateway_flags: &[&str]) -> Self {
        let bus = Bus::start().await;
        let jobs = bus.nats.subscribe("llm.v1.*.acme/Toy-2.5").await.unwrap();
        // Once this is answered, the server has the subscription.
        bus.nats.request("nobody", "".into()).await.unwrap_err();
        Self { gateway: Gateway::start(&bus, gateway_flags).await, bus, jobs }
    }

    /// Answers the next job with these frames between `start` and `done`. Gives its subject and body.
    pub async fn serve(&mut self, frames: Vec<Value>) -> (String, Value) {
        let start = json!({"type": "start", "id": "job-1", "model": MODEL, "control": "control"});
        let done = json!({"type": "done", "usage": {"prompt_tokens": 7}});
        let encode = |(seq, mut frame): (usize, Value)| {
            frame["seq"] = seq.into();
            Encoding::Bincode.encode(&serde_json::from_value(frame).unwrap()).unwrap()
        };
        let frames = [vec![start], frames, vec![done]].concat().into_iter().enumerate();
        self.reply(frames.map(encode).chain([Vec::new()]).collect()).await
    }

    /// Answers the next request with these messages.
    pub async fn reply(&mut self, messages: Vec<Vec<u8>>) -> (String, Value) {
        let job = in_time("a job", self.jobs.next()).await.unwrap();
        for message in messages {
            self.bus.nats.publish(job.reply.clone().unwrap(), message.into()).await.unwrap();
        }
        (job.subject.to_string(), serde_json::from_slice(&job.payload).unwrap())
    }

    /// The job that a chat on this route becomes.
    pub async fn job_of(&mut self, path: &str, fields: Value) -> Value {
        let response = self.gateway.post(path, fields);
        tokio::pin!(response);
        let said = json!({"type": "delta", "index": 0, "text": "ok", "finish_reason": "stop"});
        let (_, job) = tokio::select! {
            biased;
            job = self.serve(vec![said]) => job,
            refusal = &mut response => panic!("{:?}", whole(refusal).await),
        };
        assert_eq!(response.await.status(), 200);
        job
    }

    /// The message of the 400 that this request must get, which must start with the path `named`.
    pub async fn refusal(&self, path: &str, fields: Value, named: &str) -> String {
        let (status, body) = self.gateway.ask(path, fields).await;
        let message = body["error"]["message"].as_str().unwrap_or_default();
        assert!(status == 400 && message.starts_with(&format!("{named}: ")), "{named}: {body}");
        if path != MESSAGES {
            assert_eq!(body["error"]["param"], named.split(['.', '[']).next().unwrap());
        }
        message.to_owned()
    }
}
