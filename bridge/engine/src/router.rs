//! Gives each call to the healthy server that suits it best, by cached prefix and load, and to
//! another if that one fails it early.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use futures_util::{Stream, StreamExt, TryFutureExt, stream};
use inferry_generation::{EngineInfo, Generation, Step};
use tokio::sync::watch;
use tokio::task::JoinSet;

use crate::adapters::{Part, Role};
use crate::expectation::can_take;
use crate::guard::{CallGuard, Fault};
use crate::member::Service;
use crate::rank::{Rank, Wanted};
use crate::roster::Members;
use crate::{Engine, EngineError, Server, Steps, split};
use inferry_affinity::{PrefixHasher, TokenHashes, choose};

/// SGLang reports a few tokens less than other engines for the same context.
const CONTEXT_SLACK: usize = 16;
/// One lost server is bad luck. After two, the job may be what kills them.
const MAX_SERVERS_LOST: usize = 2;

/// Before each new try of a call that a burst has cost its place. Then it is the caller's to retry.
const SHED_PAUSES_MS: [u64; 6] = [25, 50, 100, 200, 400, 800];

pub(crate) struct Router {
    members: watch::Receiver<Members>,
    /// What jobs are checked against.
    fleet: Arc<EngineInfo>,
    /// The roles that one answer takes, with decode last.
    roles: &'static [Role],
    /// Rotates, so that idle servers take turns.
    turn: AtomicUsize,
    _keeper: JoinSet<()>,
}

/// The servers as one call finds them.
struct Pool {
    members: Members,
    fleet: Arc<EngineInfo>,
    roles: &'static [Role],
    turn: usize,
}

impl Router {
    pub fn new(
        members: watch::Receiver<Members>,
        roles: &'static [Role],
        fleet: Arc<EngineInfo>,
        keeper: JoinSet<()>,
    ) -> Self {
        Self { members, fleet, roles, turn: 0.into(), _keeper: keeper }
    }
}

impl Engine for Router {
    fn is_available(&self) -> bool {
        let (members, roles) = (self.members.borrow(), self.roles);
        let serves =
            |role| members.iter().any(|member| member.role == role && member.service().is_some());
        roles.iter().copied().all(serves)
    }

    fn has_new_weights(&self) -> bool {
        let members = self.members.borrow();
        members.iter().any(|member| member.has_other_weights.load(Relaxed))
            && members.iter().all(|member| member.service().is_none())
    }

    fn pressure(&self) -> usize {
        let members = self.members.borrow();
        let services = members.iter().filter_map(|member| member.service());
        services.filter_map(|it| it.ranks.iter().map(Rank::pressure).min()).min().unwrap_or(0)
    }

    fn cached_share(&self, prompt: &TokenHashes) -> Option<f64> {
        let members = self.members.borrow();
        let readers = members.iter().filter(|member| member.role != Role::Decode);
        let services = Vec::from_iter(readers.filter_map(|member| member.service()));
        let mut ranks = services.iter().flat_map(|service| &service.ranks);
        ranks.try_fold(0.0, |best: f64, rank| Some(best.max(rank.cached_share(prompt)?)))
    }

    fn servers(&self) -> Vec<Server> {
        self.members.borrow().iter().map(|member| member.describe()).collect()
    }

    fn generate(&self, generation: Generation) -> Steps {
        let (members, fleet) = (Arc::clone(&self.members.borrow()), Arc::clone(&self.fleet));
        let pool =
            Pool { members, fleet, roles: self.roles, turn: self.turn.fetch_add(1, Relaxed) };
        // Boxed, so that a running call does not keep the room that its start needed.
        Box::pin(async move { pool.begin(&generation).await }).try_flatten_stream().boxed()
    }
}

impl Pool {
    /// Tries servers, each at most once, until one has begun its answer.
    async fn begin(
        &self,
        generation: &Generation,
    ) -> Result<impl Stream<Item = Result<Step, EngineError>> + use<>, EngineError> {
        let mut tried = vec![false; self.members.len()];
        let mut last_error = EngineError::Lost("no healthy one can take the job".to_owned());
        let turn = self.turn;
        let (prefix, mut servers_lost) = (self.wanted(generation), 0);
        let mut pauses = SHED_PAUSES_MS.into_iter();
        loop {
            let picks =
                self.roles.iter().map(|&role| self.pick(role, generation, &prefix, &tried, turn));
            let Some(mut picks) = picks.collect::<Option<Vec<_>>>() else { return Err(last_error) };
            let mut suspects: Vec<_> =
                picks.iter().map(|(at, guard)| (*at, Arc::clone(&guard.fault))).collect();
            let mut steps = match (picks.pop(), picks.pop()) {
                (Some((_, decode)), Some((_, prefill))) => split::call(prefill, decode, generation),
                (Some((_, whole)), None) => whole.call(generation, Part::Whole),
                _ => return Err(last_error),
            };
            last_error = match split::beginning(&mut steps).await {
                Ok(mut first) => {
                    first.server =
                        suspects.last().map(|(at, _)| self.members[*at].url.as_str().into());
                    return Ok(stream::iter([Ok(first)]).chain(steps));
                }
                // The job is at fault, so another server would say the same.
                Err(error @ (EngineError::Rejected(_) | EngineError::FailedUnderConstraint(_))) => {
                    return Err(error);
                }
                Err(EngineError::Shed(message)) => {
                    drop(steps);
                    let pause = pauses.next().ok_or(EngineError::Overloaded(message))?;
                    tokio::time::sleep(Duration::from_millis(pause + turn as u64 % pause)).await;
                    continue;
                }
                Err(error) => error,
            };
            let is_lost = |fault: &OnceLock<Fault>| fault.get() == Some(&Fault::ServerLost);
            servers_lost += suspects.iter().filter(|(_, fault)| is_lost(fault)).count();
            if servers_lost >= MAX_SERVERS_LOST {
                tracing::warn!("a call lost {servers_lost} engines, and is given to no other");
                return Err(last_error);
            }
            // The one that failed is replaced if it can be. Else its partner is, since either side
            // of a split may report the other's fault.
            suspects.sort_by_key(|(_, fault)| fault.get().is_none());
            let is_replaceable = |at: &usize| {
                let role = self.members[*at].role;
                self.candidates(role, generation, &tried).any(|(other, _)| other != *at)
            };
            match suspects.iter().map(|(at, _)| *at).find(is_replaceable) {
                Some(at) => tried[at] = true,
                None => return Err(last_error),
            }
        }
    }

    /// With no prefix where there is no choice of servers to read the prompt.
    fn wanted(&self, Generation { prompt, sampling, .. }: &Generation) -> Wanted {
        let readers = self.members.iter().filter(|member| member.role != Role::Decode);
        let token_hashes = sampling.images.is_empty().then(|| TokenHashes::of(prompt));
        if readers.map(|it| it.service().map_or(1, |it| it.ranks.len())).sum::<usize>() <= 1 {
            return Wanted { token_hashes, ..Wanted::default() };
        }
        let (mut hasher, mut written) = (PrefixHasher::default(), 0);
        for image in &sampling.images {
            hasher.write_ids(&prompt[written..image.position]);
            hasher.write_image(image.hash);
            written = image.position;
        }
        hasher.write_ids(&prompt[written..]);
        Wanted { prefix: hasher.finish(sampling.cache_key.as_deref()), token_hashes }
    }

    fn candidates(
        &self,
        role: Role,
        generation: &Generation,
        tried: &[bool],
    ) -> impl Iterator<Item = (usize, Arc<Service>)> {
        (self.members.iter().enumerate())
            .filter(move |&(at, member)| member.role == role && !tried[at])
            .filter_map(|(at, member)| Some((at, member.service()?)))
            .filter(|(_, it)| can_take(&it.adapter.profile().info, &self.fleet, generation))
    }

    fn pick(
        &self,
        role: Role,
        generation: &Generation,
        prompt: &Wanted,
        tried: &[bool],
        turn: usize,
    ) -> Option<(usize, CallGuard)> {
        let each_rank = |(at, service): (usize, Arc<Service>)| {
            (0..service.ranks.len()).map(move |rank| (at, Arc::clone(&service), rank))
        };
        let mut candidates =
            Vec::from_iter(self.candidates(role, generation, tried).flat_map(each_rank));
        let first = turn.checked_rem(candidates.len())?;
        candidates.rotate_left(first);
        let needed = generation.prompt.len() + generation.max_tokens as usize;
        let has_room = |(_, service, _): &(usize, Arc<Service>, usize)| {
            service.adapter.profile().info.context_length as usize + CONTEXT_SLACK >= needed
        };
        if candidates.iter().any(has_room) {
            candidates.retain(has_room);
        }
        let offers =
            Vec::from_iter(candidates.iter().map(|(_, it, rank)| it.ranks[*rank].offer(prompt)));
        let (at, service, rank) = candidates.swap_remove(choose(&offers)?);
        tracing::trace!(engine = self.members[at].url, rank, ?offers, "chose an engine");
        // A decode server is handed the prompt's cache, so only its load counts.
        if role != Role::Decode {
            service.ranks[rank].expect(prompt);
        }
        Some((at, CallGuard::new(Arc::clone(&self.members[at]), service, rank)))
    }
}
