//! The peer protocol. `docs/placement.md` shows how these messages follow each other.

use std::fmt;
use std::time::{Duration, Instant};

use inferry_affinity::PrefixHashes;
use serde::{Deserialize, Serialize};

use crate::queue::Rank;
use crate::{Class, Flow, JobId, TenantId};

/// Workers ignore the messages of any other version. A new field needs none.
pub const VERSION: u32 = 1;
/// The hashes of the longest prompt take a tenth of this.
const MAX_BYTES: usize = 64 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct PeerId(pub u64);

/// Each worker numbers its grants upward.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct GrantId(pub u64);

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Message {
    pub version: u32,
    pub from: PeerId,
    /// Grows with each message of its sender, so that an old status never replaces a newer one.
    pub seq: u64,
    pub status: Status,
    /// The flows that wait or run at the sender. Left out of most messages if they are many.
    pub flows: Option<Vec<FlowStatus>>,
    pub body: Body,
}

/// How the sender stands. Every message has it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Status {
    pub state: State,
    pub fingerprint: u64,
    /// A hash of its site's name.
    #[serde(default)]
    pub site: u64,
    /// Whether it takes part in affinity among workers.
    pub affinity: bool,
    pub slots: u32,
    /// The live calls that it runs, and the jobs that wait there.
    pub load: u32,
    /// Slots that nobody has.
    pub free: u32,
    /// Those, and the slots that spare-capacity work would give up.
    pub room: u32,
    /// The length of its longest recent call.
    pub longest_call_ms: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct FlowStatus {
    pub flow: Flow,
    /// The slots that it has.
    pub calls: u32,
    /// The jobs that the sender would hand to a worker of its own fingerprint, and to any other.
    pub waiting: Option<Waiting>,
    pub waiting_unpinned: Option<Waiting>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum State {
    Serving,
    NoEngine,
    Draining,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Waiting {
    pub count: u32,
    pub first: Standing,
}

/// A job's place in the order of service. It has an age and no time, since clocks differ.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Standing {
    pub class: Class,
    pub age_ms: i32,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Body {
    /// Nothing but the status and the flows. If they have waiting jobs, it asks for slots.
    Status,

    /// Who has this prompt cached? Answered by `Holders`.
    Lookup {
        job: JobId,
        prefix: PrefixHashes,
    },
    Holders {
        job: JobId,
        holders: Vec<Holder>,
    },
    /// The sender has started a job with this prompt.
    Holds {
        prefix: PrefixHashes,
    },
    /// The sender's engines no longer have these parts of a prompt.
    Dropped {
        marks: Vec<u64>,
    },
    /// Asks the receiver to take one job. Answered by `Grant` or `Busy`.
    Claim(Claim),
    Busy {
        job: JobId,
    },

    /// Asks for the `job` that was claimed for, or else for the flow's first, if it comes before
    /// the `bar`. Answered by `Job` or `Decline`.
    Grant {
        grant: GrantId,
        flow: Flow,
        job: Option<JobId>,
        bar: Option<Standing>,
    },
    Decline {
        grant: GrantId,
    },
    /// Goes with a job of this many bytes. Answered by `Taken`, if the grant still holds.
    Job {
        grant: GrantId,
        job: JobId,
        age_ms: u32,
        bytes: u32,
    },
    Taken {
        grant: GrantId,
        job: JobId,
    },
    /// Did you get the job? Answered by `Taken`, or by `Returned`, which ends the grant.
    Recall {
        grant: GrantId,
        job: JobId,
    },
    Returned {
        grant: GrantId,
        job: JobId,
    },

    /// To the home of a tenant with a `max_concurrency`. Answered by `Permit`, once or more.
    Report(Report),
    /// The receiver may have so many permits in all, if that `report` is still its latest.
    Permit {
        tenant: TenantId,
        report: u64,
        upto: u32,
    },
    /// What tenants with a `tokens_per_minute` have spent at the sender since it last told.
    Spent {
        tokens: Vec<(TenantId, u64)>,
    },
    /// To a new peer: in how many milliseconds how many of a tenant's tokens come back.
    Window {
        tenant: TenantId,
        steps: Vec<(u32, u64)>,
        debt: u64,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Report {
    pub tenant: TenantId,
    /// Grows with each report of its sender.
    pub number: u64,
    pub limit: u32,
    /// The permits that the sender's jobs have, and how many of those jobs would give way.
    pub held: u32,
    pub spare: u32,
    /// The live jobs that wait for one, and the others.
    pub wanted: [u32; 2],
    pub first: Option<Standing>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Holder {
    pub peer: PeerId,
    /// The prompt's bytes that it likely has cached.
    pub worth: u32,
    /// Many prompts share that much.
    pub is_shared: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Claim {
    pub job: JobId,
    pub flow: Flow,
    /// The receiver is busy if its load is above this.
    pub max_load: u32,
    /// The receiver has the job's prefix cached, and most others don't.
    pub has_prefix: bool,
    /// The job would rather wait there than at the sender.
    pub may_wait: bool,
}

impl Message {
    pub fn encode(&self) -> String {
        serde_json::to_string(self).unwrap_or_default()
    }

    /// When the job that goes with this message reached its first worker.
    pub fn job_arrived(&self, now: Instant) -> Instant {
        let Body::Job { age_ms, .. } = self.body else { return now };
        now.checked_sub(Duration::from_millis(age_ms.into())).unwrap_or(now)
    }

    /// `None` if the bytes are no message of this version.
    pub fn decode(bytes: &[u8]) -> Option<Self> {
        let message: Self =
            (bytes.len() <= MAX_BYTES).then(|| serde_json::from_slice(bytes).ok())??;
        (message.version == VERSION).then_some(message)
    }
}

impl Standing {
    pub(crate) fn of(Rank { class, since }: Rank, now: Instant) -> Self {
        // A head start makes a job younger than new.
        let millis = |time: Duration| i32::try_from(time.as_millis()).unwrap_or(i32::MAX);
        Self { class, age_ms: millis(now - since) - millis(since - now) }
    }

    /// For a standing that was heard of at `then`.
    pub(crate) fn rank(self, then: Instant) -> Rank {
        let age = Duration::from_millis(self.age_ms.unsigned_abs().into());
        let since = if self.age_ms < 0 { then.checked_add(age) } else { then.checked_sub(age) };
        Rank { class: self.class, since: since.unwrap_or(then) }
    }
}

/// As in subjects.
impl fmt::Display for PeerId {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "{:016x}", self.0)
    }
}

impl PeerId {
    /// Reads the first 16 hex digits of a subject's token, or of a worker's id.
    pub fn parse(text: &str) -> Option<Self> {
        u64::from_str_radix(text.get(..16)?, 16).ok().map(Self)
    }
}

/// A count, as a message has it.
pub(crate) fn small(count: impl TryInto<u32>) -> u32 {
    count.try_into().unwrap_or(u32::MAX)
}
