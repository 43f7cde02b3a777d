//! A job's body, written once, with the few fields that differ for each attempt.

use bytes::{Buf, Bytes};
use inferry_schemas::timing::LEASE;
use inferry_schemas::{ErrorKind, Job, JobError, JobKind, Start};
use serde::de::value::{self, MapDeserializer};
use serde::{Deserialize, Serialize};

use crate::Error;
use crate::seen::Seen;

/// What a lease of the client's own choosing may grow to.
const MAX_LEASE_MS: i64 = 4 * LEASE.as_millis() as i64;

/// A job as JSON, for [`Client::stream_prepared`](crate::Client::stream_prepared). To make one is
/// all the work that grows with a job's size, so a server can do that on another thread.
pub struct PreparedJob {
    pub(crate) kind: JobKind,
    pub(crate) body: Body,
    pub(crate) seen: Seen,
}

pub(crate) struct Body {
    /// Only the fields that differ for each attempt are set.
    pub attempt: Box<Job>,
    /// The caller's own `job_id`, `fingerprint` and `resume`, which count until a worker starts.
    /// Like `fixed`, it is JSON members, each after a comma.
    given: Bytes,
    /// All other fields, and the closing brace.
    fixed: Bytes,
    /// Until a worker says that it can't go on from the tokens of another.
    pub can_continue: bool,
    has_own_lease: bool,
}

impl PreparedJob {
    /// Writes a job.
    ///
    /// # Errors
    /// If it is over 32 MiB, or has a number that JSON can't hold.
    pub fn new(job: Job) -> Result<Self, Error> {
        check_finite(&job)?;
        let mut job = with_fields_in_place(job)?;
        let (mut attempt, mut given) = (Box::<Job>::default(), Job::default());
        (attempt.stream, job.stream) = (Some(true), None);
        // The subject names it, and a server may map that to another model's.
        job.model = None;
        let has_own_lease = job.lease_ms.is_some();
        attempt.lease_ms = job.lease_ms.take().or(Some(LEASE.as_millis() as i64));
        attempt.timeout_ms = job.timeout_ms.take();
        (given.job_id, given.fingerprint) = (job.job_id.take(), job.fingerprint.take());
        given.resume = job.resume.take();

        let fixed = members(&job)?;
        if fixed.len() > Job::MAX_BYTES {
            return Err(Error::TooLarge { size: fixed.len(), limit: Job::MAX_BYTES });
        }
        let own = members(&given)?;
        let body = Body {
            attempt,
            given: own.slice(..own.len() - "}".len()),
            fixed,
            can_continue: true,
            has_own_lease,
        };
        Ok(Self { kind: job.kind(), body, seen: Seen::new(given.resume.unwrap_or_default()) })
    }

    /// About how much memory it holds until its job ends.
    pub fn bytes(&self) -> usize {
        // The ids in `resume` are held as numbers too.
        self.body.fixed.len() + 3 * self.body.given.len()
    }
}

impl std::fmt::Debug for PreparedJob {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        formatter.debug_struct("PreparedJob").field("kind", &self.kind).finish_non_exhaustive()
    }
}

impl Body {
    /// A lease that lapsed while its caller lived was too short for that caller's share of the CPU.
    pub fn lengthen_lease(&mut self) {
        if !self.has_own_lease {
            self.attempt.lease_ms = self.attempt.lease_ms.map(|ms| MAX_LEASE_MS.min(2 * ms));
        }
    }

    /// Later attempts go on with this answer.
    pub fn note_start(&mut self, start: &Start) {
        self.given = Bytes::new();
        self.attempt.job_id = Some(start.id.clone());
        self.attempt.fingerprint = Some(start.fingerprint.clone());
    }

    /// Copies nothing that the caller gave.
    pub fn to_json(&self) -> Result<impl Buf + Send + use<>, Error> {
        let mut head = serde_json::to_vec(&self.attempt).map_err(Error::protocol)?;
        head.pop();
        Ok(Bytes::from(head).chain(self.given.clone()).chain(self.fixed.clone()))
    }
}

/// An object's members, each after a comma, and its closing brace.
fn members(object: &impl Serialize) -> Result<Bytes, Error> {
    let mut json = serde_json::to_vec(object).map_err(Error::protocol)?;
    match json.as_mut_slice() {
        [_, _] => return Ok(Bytes::from_static(b"}")),
        [brace, ..] => *brace = b',',
        [] => {}
    }
    json.shrink_to_fit();
    Ok(json.into())
}

/// JSON has no NaN. It is written as null, which a worker would read as unset.
fn check_finite(job: &Job) -> Result<(), JobError> {
    let numbers = [
        ("temperature", job.temperature),
        ("top_p", job.top_p),
        ("min_p", job.min_p),
        ("frequency_penalty", job.frequency_penalty),
        ("presence_penalty", job.presence_penalty),
        ("repetition_penalty", job.repetition_penalty),
    ];
    let Some((name, _)) = numbers.iter().find(|(_, it)| it.is_some_and(|it| !it.is_finite()))
    else {
        return Ok(());
    };
    let error = JobError::new(ErrorKind::InvalidJob, format!("{name}: must be a finite number"));
    Err(error.with_param(name))
}

/// A caller may put one of a job's own fields in `other`, where it counts in place of that field.
fn with_fields_in_place(job: Job) -> Result<Job, Error> {
    // A name is one of the job's own if reading it leaves nothing in `other`.
    let is_own = |name: &String| {
        let alone = MapDeserializer::<_, value::Error>::new(std::iter::once((name.as_str(), ())));
        Job::deserialize(alone).is_ok_and(|job| job.other.is_empty())
    };
    if !job.other.keys().any(is_own) {
        return Ok(job);
    }
    let fields = serde_json::to_value(job).map_err(Error::protocol)?;
    Ok(Job::from_json(fields.to_string().as_bytes())?)
}
