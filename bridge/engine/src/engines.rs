//! All of a worker's servers, from their addresses to one [`Engine`].

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use futures_util::stream::FuturesUnordered;
use futures_util::{StreamExt, future};
use inferry_generation::{EngineInfo, Weights};
use tokio::sync::watch;
use tokio::task::{AbortHandle, JoinSet};
use tokio::time::{Instant, timeout_at};

use crate::adapters::{Adapter, Profile, Role};
use crate::expectation::{Expectation, check_role, other_pooling};
use crate::member::{Member, Misfit};
use crate::roster::{Members, Roster};
use crate::router::Router;
use crate::{Engine, EngineError, Protocol, Server, SetupError};

const RETRY_AFTER: Duration = Duration::from_millis(250);
/// Once there are enough servers to start with, how long the others have to answer.
const STRAGGLER_WAIT: Duration = Duration::from_secs(2);

#[derive(Clone, Debug, Default)]
pub struct Options {
    /// Whole engines; with `prefills`, the decode servers. A `dns://` name stands for its addresses.
    pub engines: Vec<String>,
    /// More of those, one on each line. It may change.
    pub file: Option<PathBuf>,
    pub prefills: Vec<String>,
    /// The protocols to try. Empty means all.
    pub protocols: Vec<Protocol>,
    /// A file of PEM certificates to trust, beside the system's. It may change.
    pub ca: Option<PathBuf>,
    /// The name that jobs ask for. If a server has a LoRA adapter of that name, it answers.
    pub model: Option<String>,
}

pub struct Engines {
    roster: Roster,
    protocols: Vec<Protocol>,
}

/// The servers, once enough of them have answered to serve.
pub struct Connected {
    engines: Engines,
    found: Vec<Found>,
    /// What holds for all of those.
    pub info: EngineInfo,
}

/// A server that has answered, and its position in the roster.
type Found = (usize, Arc<dyn Adapter>);

impl Engines {
    /// Checks the addresses, and does not connect yet.
    pub fn new(options: Options) -> Result<Self, SetupError> {
        let named = &options.protocols;
        let protocols = if named.is_empty() { Protocol::ALL.to_vec() } else { named.clone() };
        Ok(Self { roster: Roster::new(options)?, protocols })
    }

    /// Asks each server what it is, once.
    pub async fn examine(&mut self) -> Vec<(Server, Result<EngineInfo, EngineError>)> {
        self.roster.look().await;
        let examine = async |member: &Arc<Member>| {
            let found = member.detect(&self.protocols).await;
            let protocol = found.as_ref().ok().map(|adapter| adapter.profile().protocol);
            let info = found.and_then(|adapter| {
                check_role(adapter.profile(), member.role).map_err(EngineError::Nonsense)?;
                Ok(adapter.profile().info.clone())
            });
            (Server { protocol, ..member.describe() }, info)
        };
        future::join_all(self.roster.members.iter().map(examine)).await
    }

    /// Waits until a server of each role is up.
    pub async fn connect(mut self) -> Result<Connected, SetupError> {
        self.roster.look().await;
        let mut found = loop {
            let (members, roles) = (Arc::clone(&self.roster.members), self.roster.roles());
            tokio::select! {
                found = enough(&members, roles, &self.protocols) => break found?,
                () = self.roster.change() => {}
            }
        };
        found.sort_by_key(|(at, _)| *at);
        let infos = found.iter().map(|(_, adapter)| adapter.profile().info.clone());
        let mut info = infos.reduce(|all, info| all.and(&info)).ok_or_else(|| SetupError {
            url: String::new(),
            problem: "no engine was named".to_owned(),
        })?;
        // Servers that disagree are not mixed, and the first one's weights are the worker's.
        let profiles = found.iter().map(|(_, adapter)| adapter.profile());
        let is_alike = |it: &&Profile| {
            it.info.weights.checkpoint.is_none()
                || it.info.weights.checkpoint == info.weights.checkpoint
        };
        let telling = profiles.filter(is_alike).find(|it| it.protocol.reports_weight_version());
        info.weights.version = telling.and_then(|it| it.info.weights.version.clone());
        if self.roster.roles().contains(&Role::Prefill) {
            info.capabilities.engine.push_str(" with a prefill server");
            // The prompt's stay on one server, and the answer's on the other.
            info.capabilities.hidden_states = false;
        }
        Ok(Connected { engines: self, found, info })
    }
}

/// Waits until one of the `members` of each role is up, and a little for the others.
async fn enough(
    members: &Members,
    roles: &[Role],
    protocols: &[Protocol],
) -> Result<Vec<Found>, SetupError> {
    let answers = members.iter().enumerate().map(|(at, member)| wait_for(at, member, protocols));
    let (mut answers, mut found) = (FuturesUnordered::from_iter(answers), Vec::<Found>::new());
    while !roles.iter().all(|&role| found.iter().any(|(at, _)| members[*at].role == role)) {
        let Some(answer) = answers.next().await else {
            tracing::info!("waiting for an engine's address");
            return future::pending().await;
        };
        found.push(answer?);
    }
    let deadline = Instant::now() + STRAGGLER_WAIT;
    while let Ok(Some(answer)) = timeout_at(deadline, answers.next()).await {
        found.push(answer?);
    }
    Ok(found)
}

async fn wait_for(at: usize, member: &Member, protocols: &[Protocol]) -> Result<Found, SetupError> {
    let unusable = |problem| SetupError { url: member.url.clone(), problem };
    let mut last_cause = String::new();
    loop {
        match member.detect(protocols).await {
            Ok(adapter) => {
                return check_role(adapter.profile(), member.role)
                    .map(|()| (at, adapter))
                    .map_err(unusable);
            }
            Err(EngineError::Unimplemented(problem) | EngineError::Nonsense(problem)) => {
                return Err(unusable(problem));
            }
            Err(error) => {
                let cause = error.to_string();
                if cause != last_cause {
                    tracing::info!(engine = member.url, cause, "waiting for the engine");
                }
                last_cause = cause;
                tokio::time::sleep(RETRY_AFTER).await;
            }
        }
    }
}

impl Connected {
    /// A zip of the model's tokenizer files, from the first server that will send one.
    pub async fn tokenizer_archive(&self) -> Result<Vec<u8>, EngineError> {
        let mut outcome = Err(EngineError::unfinished());
        for (_, adapter) in &self.found {
            outcome = adapter.tokenizer_archive().await;
            if outcome.is_ok() {
                break;
            }
        }
        outcome
    }

    /// What each server names as its tokenizer: a hub id, or a path on its machine.
    pub fn tokenizers(&self) -> impl Iterator<Item = &str> {
        self.found.iter().filter_map(|(_, adapter)| adapter.profile().info.tokenizer.as_deref())
    }

    /// Puts the servers in service, and watches them for as long as the engine lives.
    pub fn serve(self, expected: Expectation) -> Result<Arc<dyn Engine>, SetupError> {
        let Self { engines: Engines { roster, protocols }, found, info } = self;
        let (members, info) = (Arc::clone(&roster.members), Arc::new(info));
        // The two sides of a split must agree on how they meet.
        let prefill = found.iter().find(|(at, _)| members[*at].role == Role::Prefill);
        let split_protocol = prefill.map(|(_, adapter)| adapter.profile().protocol);
        // Prefill servers may have the model at a path of their own.
        let prefill_weights = prefill.map(|(_, adapter)| Weights {
            checkpoint: adapter.profile().info.weights.checkpoint.clone(),
            ..info.weights.clone()
        });
        let fleet = Arc::clone(&info);
        let accept = move |server: &Profile, role| {
            check_role(server, role).map_err(Misfit::Other)?;
            if let Some(protocol) = split_protocol.filter(|&protocol| protocol != server.protocol) {
                return Err(Misfit::Other(format!(
                    "prefill speaks {}, and every server of a split must",
                    protocol.name()
                )));
            }
            expected.check(server, &fleet).map_err(Misfit::Other)?;
            let weights = prefill_weights.as_ref().filter(|_| role == Role::Prefill);
            other_pooling(&server.info, &fleet)
                .or_else(|| expected.other_weights(server, weights.unwrap_or(&fleet.weights)))
                .map(Misfit::Weights)
                .map_or(Ok(()), Err)
        };
        for (at, adapter) in found {
            let member = &members[at];
            match accept(adapter.profile(), member.role) {
                Ok(()) => member.put_in_service(adapter),
                // As in the middle of an upgrade. Its watcher says so.
                Err(Misfit::Weights(_)) => {}
                Err(Misfit::Other(problem)) => {
                    return Err(SetupError { url: member.url.clone(), problem });
                }
            }
        }
        let watch = move |member: Arc<Member>| {
            let (accept, protocols) = (accept.clone(), protocols.clone());
            async move { member.watch(&protocols, |server| accept(server, member.role)).await }
        };
        let ((current, members), roles) = (watch::channel(members), roster.roles());
        let mut keeper = JoinSet::new();
        keeper.spawn(keep(roster, current, watch));
        Ok(Arc::new(Router::new(members, roles, info, keeper)))
    }
}

/// Has each member watched, as they come and go. One that has gone gets no more calls, and finishes
/// those that it has.
async fn keep<F>(
    mut roster: Roster,
    current: watch::Sender<Members>,
    watch: impl Fn(Arc<Member>) -> F,
) where
    F: Future<Output = ()> + Send + 'static,
{
    let (mut tasks, mut watched) = (JoinSet::new(), Vec::<(Arc<Member>, AbortHandle)>::new());
    loop {
        let has_gone =
            |(old, _): &mut (Arc<Member>, _)| !roster.members.iter().any(|it| Arc::ptr_eq(it, old));
        for (member, watcher) in watched.extract_if(.., has_gone) {
            tracing::info!(engine = member.url, "engine removed");
            watcher.abort();
        }
        for member in roster.members.iter() {
            if !watched.iter().any(|(old, _)| Arc::ptr_eq(old, member)) {
                watched.push((Arc::clone(member), tasks.spawn(watch(Arc::clone(member)))));
            }
        }
        while tasks.try_join_next().is_some() {}
        roster.change().await;
        current.send_replace(Arc::clone(&roster.members));
    }
}
