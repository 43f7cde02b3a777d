//! An engine that answers every call by itself, a token of its [`story`] at a time.

use std::net::SocketAddr;
use std::time::Duration;

use inferry_proto::vllm_smg::generate_response::Response;
use inferry_proto::vllm_smg::{Chunk, ModelInfo};
use tokio::process::Command;
use tokio::sync::watch;
use tokio::task::JoinHandle;

use crate::{Call, Process, Script, ScriptedEngine, Toy, complete, in_time, scored_chunk, story};

const PROCESS_VARIABLE: &str = "PACED_ENGINE";

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Calls {
    pub opened: usize,
    pub open: usize,
}

/// It hands out its own tokenizer, and honours `max_tokens`, `ignore_eos`, `seed` and `logprobs`.
/// Dropping it cuts its connections.
pub struct PacedEngine {
    server: ScriptedEngine,
    calls: watch::Receiver<Calls>,
    answering: JoinHandle<()>,
}

impl PacedEngine {
    pub const MODEL: &str = "story";

    /// Each token takes `pace`, which may be zero.
    pub fn start(pace: Duration) -> Self {
        Self::start_at(pace, "127.0.0.1:0".parse().unwrap())
    }

    pub fn start_at(pace: Duration, address: SocketAddr) -> Self {
        let info = ModelInfo {
            served_model_name: Self::MODEL.to_owned(),
            max_context_length: 1 << 22,
            eos_token_ids: vec![Toy::EOS.cast_signed()],
            ..ModelInfo::default()
        };
        let script = Script { tokenizer: Some(story::tokenizer().files()), ..Script::new(info) };
        let mut server = ScriptedEngine::start_at(script, address);
        let (mut incoming, (counts, calls)) =
            (server.take_calls(), watch::channel(Calls::default()));
        let answering = tokio::spawn(async move {
            while let Some(call) = incoming.recv().await {
                counts.send_modify(|n| *n = Calls { opened: n.opened + 1, open: n.open + 1 });
                let counts = counts.clone();
                tokio::spawn(async move {
                    tokio::select! {
                        () = answer(&call, pace) => {}
                        () = call.closed() => {}
                    }
                    counts.send_modify(|n| n.open -= 1);
                });
            }
        });
        Self { server, calls, answering }
    }

    pub fn address(&self) -> SocketAddr {
        self.server.address
    }

    pub fn url(&self) -> String {
        self.server.url()
    }

    pub fn calls(&self) -> Calls {
        *self.calls.borrow()
    }

    pub async fn until(&self, holds: impl FnMut(&Calls) -> bool) {
        in_time("a count of engine calls", self.calls.clone().wait_for(holds)).await.unwrap();
    }
}

impl Drop for PacedEngine {
    fn drop(&mut self) {
        self.answering.abort();
    }
}

async fn answer(call: &Call, pace: Duration) {
    let params = call.params();
    let limit = params.max_tokens.map_or(usize::MAX, |limit| limit as usize);
    for (position, id) in story::after(call.prompt(), params.seed).take(limit) {
        if pace.is_zero() {
            tokio::task::yield_now().await;
        } else {
            tokio::time::sleep(pace).await;
        }
        let mut output_logprobs = params.logprobs.and(scored_chunk(&[id]).output_logprobs);
        if let Some(scores) = &mut output_logprobs {
            let logprob = (position % 64 + 1) as f32 / -64.0;
            (scores.token_logprobs[0], scores.top_logprobs[0].values[0]) = (logprob, logprob);
        }
        call.send(Response::Chunk(Chunk {
            token_ids: vec![id],
            output_logprobs,
            ..Chunk::default()
        }));
        if id == Toy::EOS && !params.ignore_eos {
            return call.send(complete("stop"));
        }
    }
    call.send(complete("length"));
}

/// A [`PacedEngine`] in a process of its own, to be killed or paused. The process is the running
/// test program, which must have an ignored test `paced_engine` that calls [`Self::main`].
pub struct PacedProcess(pub Process);

impl PacedProcess {
    pub fn spawn(pace: Duration, address: SocketAddr) -> Self {
        let mut command = Command::new(std::env::current_exe().unwrap());
        command.args(["--exact", "paced_engine", "--ignored", "--nocapture"]);
        command.env(PROCESS_VARIABLE, format!("{address} {}", pace.as_millis()));
        Self(Process::from_command(&mut command))
    }

    /// Serves for ever, unless the program was not started by [`Self::spawn`].
    pub async fn main() {
        let Ok(setting) = std::env::var(PROCESS_VARIABLE) else { return };
        let (address, pace) = setting.split_once(' ').unwrap();
        let pace = Duration::from_millis(pace.parse().unwrap());
        let mut engine = PacedEngine::start_at(pace, address.parse().unwrap());
        loop {
            let Calls { opened, open } = *engine.calls.borrow_and_update();
            eprintln!("calls {opened} {open};");
            engine.calls.changed().await.unwrap();
        }
    }

    /// What the process last reported, or `None` before it listens.
    pub fn calls(&self) -> Option<Calls> {
        let log = self.0.stderr();
        let (opened, open) = log.rsplit_once(';')?.0.rsplit_once("calls ")?.1.split_once(' ')?;
        Some(Calls { opened: opened.parse().ok()?, open: open.parse().ok()? })
    }
}
