//! A job's body, written once, with the few fields that differ for each attempt.

use bytes::Bytes;
use inferry_schemas::timing::LEASE;
use inferry_schemas::{ErrorKind, Job, JobError};
use serde_json::{Map, Value};

use crate::Error;

const PER_ATTEMPT: [&str; 6] =
    ["stream", "job_id", "fingerprint", "resume", "timeout_ms", "lease_ms"];
/// What a lease of the client's own choosing may grow to.
const MAX_LEASE_MS: i64 = 4 * LEASE.as_millis() as i64;

pub(crate) struct Body {
    /// A JSON object of all other fields.
    fixed: Vec<u8>,
    /// Only the fields in `PER_ATTEMPT` are set.
    pub attempt: Box<Job>,
    /// Whether a worker may go on from the tokens of another.
    pub can_continue: bool,
    has_own_lease: bool,
}

impl Body {
    pub fn new(job: &Job) -> Result<Self, Error> {
        let Value::Object(mut fields) = serde_json::to_value(job).map_err(Error::protocol)? else {
            return Err(Error::protocol("a job is no JSON object"));
        };
        // JSON has no NaN. It is written as null, which a worker would read as unset.
        if let Some((name, _)) =
            fields.iter().find(|(name, value)| value.is_null() && !job.other.contains_key(*name))
        {
            let error =
                JobError::new(ErrorKind::InvalidJob, format!("{name}: must be a finite number"));
            return Err(error.with_param(name).into());
        }
        let own: Map<_, _> =
            PER_ATTEMPT.iter().filter_map(|name| fields.shift_remove_entry(*name)).collect();
        let mut attempt = Job::from_json(Value::Object(own).to_string().as_bytes())?;
        attempt.stream = Some(true);
        let has_own_lease = attempt.lease_ms.is_some();
        attempt.lease_ms.get_or_insert(LEASE.as_millis() as i64);

        let fixed = serde_json::to_vec(&fields).map_err(Error::protocol)?;
        if fixed.len() > Job::MAX_BYTES {
            return Err(Error::TooLarge { size: fixed.len(), limit: Job::MAX_BYTES });
        }
        Ok(Self {
            fixed,
            attempt: Box::new(attempt),
            can_continue: !is_constrained(&fields),
            has_own_lease,
        })
    }

    /// A lease that lapsed while its caller lived was too short for that caller's share of the CPU.
    pub fn lengthen_lease(&mut self) {
        if !self.has_own_lease {
            self.attempt.lease_ms = self.attempt.lease_ms.map(|ms| MAX_LEASE_MS.min(2 * ms));
        }
    }

    pub fn to_bytes(&self) -> Result<Bytes, Error> {
        let mut body = serde_json::to_vec(&self.attempt).map_err(Error::protocol)?;
        if self.fixed != b"{}" {
            body.pop();
            body.reserve_exact(self.fixed.len());
            body.push(b',');
            body.extend(&self.fixed[1..]);
        }
        Ok(body.into())
    }
}

/// The plain cases. A worker has the last word, by refusing `resume`.
fn is_constrained(fields: &Map<String, Value>) -> bool {
    fields.iter().any(|(name, value)| match name.as_str() {
        "json_schema" | "regex" | "ebnf" => true,
        "structured_outputs" => value.as_object().is_some_and(|kinds| !kinds.is_empty()),
        "response_format" => value["type"] != "text",
        "tool_choice" => value == "required" || value["type"] == "function",
        _ => false,
    })
}
