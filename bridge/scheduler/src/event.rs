//! What a scheduler is told, and what it asks for.

use std::time::{Duration, Instant};

use inferry_affinity::PrefixHashes;
use serde::{Deserialize, Serialize};

use crate::message::{Message, PeerId};
use crate::{Flow, Policy, TenantId};

/// One request for one slot: a job, a further choice of one, or a call that gave way. The worker
/// numbers them, and never uses a number twice.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct JobId(pub u64);

/// Within a tenant, the order of service is that of these fields, and then the oldest first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Class {
    /// It runs on spare capacity: a batch row or a flex job.
    pub is_spare: bool,
    /// It is no continuation.
    pub is_fresh: bool,
    pub priority: i64,
}

/// All that the scheduler knows of a job.
#[derive(Clone, Debug)]
pub struct Ticket {
    pub tenant: TenantId,
    pub class: Class,
    /// At the first worker that had it.
    pub arrived: Instant,
    pub deadline: Option<Instant>,
    pub max_tokens: u32,
    /// It counts against the batches' share.
    pub is_row: bool,
    /// `None` for work that is bound to this worker, which `--max-queue` does not count either.
    pub movable: Option<Movable>,
    pub prefix: Option<PrefixHashes>,
}

impl Ticket {
    pub(crate) fn flow(&self) -> Flow {
        Flow { is_spare: self.class.is_spare, tenant: self.tenant }
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Movable {
    pub bytes: usize,
    /// Only a worker with this one's fingerprint can run it.
    pub is_pinned: bool,
    /// Its caller would splice the frames of two runs.
    pub streams: bool,
}

/// What it costs a spare-capacity call to give its slot up. The cheapest goes first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum GivesWay {
    /// Its row has not arrived yet.
    Freely,
    /// It goes on later from its tokens.
    Pausing,
    Restarting,
    Never,
}

#[derive(Clone, Debug)]
pub enum Event {
    Arrived(JobId, Ticket),
    /// The tenant has batch rows to fetch. After [`Action::Start`] one may arrive under this number,
    /// and starts at once, unless a live job has taken the slot meanwhile.
    RowWaits(JobId, TenantId),
    /// A peer has sent a job with this message. After [`Action::Accept`], it arrives like any other.
    Offered(JobId, Message),
    /// A spare-capacity call is about to reach its engine. Without this, it is taken to pause.
    Began(JobId, GivesWay),
    /// The job no longer wants a slot, or has given its slot back.
    Ended(JobId),
    /// A live job had a slot for this long, and sampled so many tokens, or else ran out of time.
    Measured {
        time: Duration,
        tokens: Option<u64>,
    },
    /// A call here has read or sampled so many more tokens.
    Spent(TenantId, u64),
    Policy(Policy),
    Received(Message),
    /// The server says that nobody listens at this peer's subject.
    Unreachable(PeerId),
    /// Whether an engine is in service. At first, one is.
    EngineHealth(bool),
    /// How many calls busier the engines are than this worker's own calls show.
    EnginePressure(usize),
    /// The engines have only so many marks left of a prompt that was started here.
    Evicted(PrefixHashes, usize),
    /// From now on, peers get no slot.
    Drain,
    Timeout,
}

#[derive(Clone, Debug)]
pub enum Action {
    /// The job has a slot, until [`Event::Ended`].
    Start(JobId),
    /// The call must give its slot back.
    Pause(JobId),
    Refuse(JobId, Refusal),
    /// The job that was offered is this worker's now.
    Accept(JobId),
    /// Send the job to the peer with this message, and keep it until `Moved`, `Stay` or `Refuse`.
    Move(JobId, PeerId, Message),
    /// The peer has the job.
    Moved(JobId),
    /// The peer does not have the job, which waits here again.
    Stay(JobId),
    Send(PeerId, Message),
    /// To all workers of the model.
    Broadcast(Message),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Refusal {
    QueueFull {
        retry_after: Duration,
    },
    /// Its tenant has used up its `tokens_per_minute`.
    OverQuota {
        retry_after: Duration,
    },
    /// It would not finish by its deadline.
    TooLate,
    /// No worker that could run it is known to have an engine.
    NoEngine,
    /// It was sent to a peer, which has not said whether it runs it.
    PeerSilent,
    /// An offered job is late or repeated. It is still its sender's, so its caller is told nothing.
    NotGranted,
}
