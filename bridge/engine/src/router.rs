//! Gives each call to the least loaded healthy server, and to another if that one fails it early.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use futures_util::{StreamExt, TryFutureExt, stream};
use inferry_generation::{EngineInfo, Generation};
use tokio::task::JoinSet;

use crate::adapters::{Part, Role};
use crate::expectation::can_take;
use crate::member::{Lease, Member};
use crate::{Engine, EngineError, Steps, split};

pub(crate) struct Router {
    pool: Arc<Pool>,
    _watchers: JoinSet<()>,
}

struct Pool {
    members: Vec<Arc<Member>>,
    /// What jobs are checked against.
    fleet: Arc<EngineInfo>,
    /// The roles that one answer takes, with decode last.
    roles: &'static [Role],
    /// Rotates, so that idle servers take turns.
    turn: AtomicUsize,
}

impl Router {
    pub fn new(members: Vec<Arc<Member>>, fleet: Arc<EngineInfo>, watchers: JoinSet<()>) -> Self {
        let is_split = members.iter().any(|member| member.role == Role::Prefill);
        let roles: &[Role] = if is_split { &[Role::Prefill, Role::Decode] } else { &[Role::Whole] };
        Self { pool: Arc::new(Pool { members, fleet, roles, turn: 0.into() }), _watchers: watchers }
    }
}

impl Engine for Router {
    fn is_available(&self) -> bool {
        let Pool { members, roles, .. } = &*self.pool;
        let serves =
            |role| members.iter().any(|member| member.role == role && member.adapter().is_some());
        roles.iter().copied().all(serves)
    }

    fn generate(&self, generation: Generation) -> Steps {
        let pool = Arc::clone(&self.pool);
        // Boxed, so that a running call does not keep the room that its start needed.
        Box::pin(async move { pool.begin(&generation).await }).try_flatten_stream().boxed()
    }
}

impl Pool {
    /// Tries servers, each at most once, until one has begun its answer.
    async fn begin(&self, generation: &Generation) -> Result<Steps, EngineError> {
        let mut tried = vec![false; self.members.len()];
        let mut last_error = EngineError::Lost("no healthy one can take the job".to_owned());
        let turn = self.turn.fetch_add(1, Relaxed);
        loop {
            let picks = self.roles.iter().map(|&role| self.pick(role, generation, &tried, turn));
            let Some(mut picks) = picks.collect::<Option<Vec<_>>>() else { return Err(last_error) };
            let suspects: Vec<_> =
                picks.iter().map(|(at, lease)| (*at, Arc::clone(&lease.failed))).collect();
            let mut steps = match (picks.pop(), picks.pop()) {
                (Some((_, decode)), Some((_, prefill))) => split::call(prefill, decode, generation),
                (Some((_, whole)), None) => whole.call(generation, Part::Whole),
                _ => return Err(last_error),
            };
            last_error = match split::beginning(&mut steps).await {
                Ok(first) => return Ok(stream::iter([Ok(first)]).chain(steps).boxed()),
                // The job is at fault, so another server would say the same.
                Err(error @ EngineError::Rejected(_)) => return Err(error),
                Err(error @ EngineError::Failed(_)) if generation.sampling.constraint.is_some() => {
                    return Err(error);
                }
                Err(error) => error,
            };
            // A stream that just ends marks no lease, and then all are suspect.
            let any_marked = suspects.iter().any(|(_, failed)| failed.load(Relaxed));
            for (at, failed) in suspects {
                tried[at] = !any_marked || failed.load(Relaxed);
            }
        }
    }

    fn pick(
        &self,
        role: Role,
        generation: &Generation,
        tried: &[bool],
        turn: usize,
    ) -> Option<(usize, Lease)> {
        let candidates = (self.members.iter().enumerate())
            .filter(|&(at, member)| member.role == role && !tried[at])
            .filter_map(|(at, member)| Some((at, member.adapter()?)))
            .filter(|(_, adapter)| can_take(&adapter.profile().info, &self.fleet, generation));
        let mut candidates: Vec<_> = candidates.collect();
        let first = turn.checked_rem(candidates.len())?;
        candidates.rotate_left(first);
        let (at, adapter) =
            candidates.into_iter().min_by_key(|(at, _)| self.members[*at].calls())?;
        Some((at, Lease::new(Arc::clone(&self.members[at]), adapter)))
    }
}
