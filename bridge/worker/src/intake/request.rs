//! A job that is parsed and checked, and not yet tokenized: all that it takes to place it.

use std::sync::Arc;
use std::time::Duration;

use async_nats::Message;
use inferry_affinity::PrefixHashes;
use inferry_scheduler::{Class, Movable, Ticket};
use inferry_schemas::{Job, JobError, JobKind, PromptItem};
use inferry_text::{Checked, Model, Plan, invalid, whole_in};
use tokio::time::Instant;

use super::{Owner, prefix};
use crate::lanes::MEDIUM_JOB_BYTES;
use crate::observe::Asked;
use crate::placement::tenant_id;

const MAX_JOB_ID_BYTES: usize = 256;
const QUICKLY_PLANNED_BYTES: usize = 1024;
/// How often a row that can't go on from its tokens starts again, to give way.
const MAX_RESTARTS: u8 = 2;
/// A parsed JSON value takes over 100 bytes. A body with more values than this, and one for each
/// `BYTES_PER_VALUE`, waits unparsed, so that a queue holds at most about ten times its bodies.
/// So does a large one, whose tree would hold up the streams when it is dropped.
const FREE_VALUES: usize = 256;
const BYTES_PER_VALUE: usize = 16;

pub(crate) struct Request {
    pub kind: JobKind,
    pub owner: Owner,
    pub id: String,
    pub timeout: Option<Duration>,
    pub lease: Option<Duration>,
    pub class: Class,
    pub asked: Asked,
    /// What it came in, in case it has to move. A batch row has none.
    pub message: Option<Message>,
    /// For a batch row: it may start again, to give its slot to a live job.
    pub may_restart: bool,
    has_tokens: bool,
    job: Option<Job>,
    checked: Checked,
    movable: Option<Movable>,
    pub prefix: Option<PrefixHashes>,
}

impl Request {
    pub fn of_message(
        model: &Model,
        (kind, owner): (JobKind, Owner),
        message: Message,
        streams: bool,
        has_peers: bool,
    ) -> Result<Box<Self>, JobError> {
        let job = Job::from_json(&message.payload)?;
        let (bytes, is_pinned) = (message.payload.len(), job.fingerprint.is_some());
        let (waits_unparsed, prefix) = (
            bytes > MEDIUM_JOB_BYTES || is_dense(&message.payload, &job),
            has_peers.then(|| prefix::of(&job, owner.cache_salt(&job).as_deref())),
        );
        let mut request = Self::new(model, kind, owner, job)?;
        (request.message, request.prefix) = (Some(message), prefix.flatten());
        request.movable = Some(Movable { bytes, is_pinned, streams });
        request.job.take_if(|_| waits_unparsed);
        Ok(request)
    }

    pub fn of_row(
        model: &Model,
        (kind, owner): (JobKind, Owner),
        job: Job,
        restarts: u8,
    ) -> Result<Box<Self>, JobError> {
        let mut request = Self::new(model, kind, owner, job)?;
        (request.class.is_spare, request.class.is_fresh) = (true, restarts == 0);
        request.may_restart = restarts < MAX_RESTARTS;
        Ok(request)
    }

    fn new(model: &Model, kind: JobKind, owner: Owner, job: Job) -> Result<Box<Self>, JobError> {
        let asked = Asked::of(&job);
        // An answer that had started has both of these, even if it has no token yet.
        let is_continuation = asked.resumes || (job.job_id.is_some() && job.fingerprint.is_some());
        let priority = job.priority.unwrap_or(0);
        Ok(Box::new(Self {
            kind,
            owner,
            id: id(&job, kind)?,
            lease: duration("lease_ms", job.lease_ms)?,
            timeout: duration("timeout_ms", job.timeout_ms)?,
            class: Class { is_spare: job.is_flex(), is_fresh: !is_continuation, priority },
            asked,
            checked: model.check(kind, &job)?,
            has_tokens: job.resume.iter().flatten().any(|it| !it.token_ids.is_empty()),
            job: Some(job),
            message: None,
            may_restart: false,
            movable: None,
            prefix: None,
        }))
    }

    /// Whether an earlier attempt has paid for its prompt.
    pub fn has_paid(&self) -> bool {
        self.has_tokens || (self.message.is_none() && !self.class.is_fresh)
    }

    pub fn ticket(&self, arrived: Instant) -> Ticket {
        Ticket {
            deadline: self.movable.and(self.timeout).map(|timeout| (arrived + timeout).into_std()),
            movable: self.movable,
            prefix: self.prefix.clone(),
            ..self.bound_ticket(arrived)
        }
    }

    /// For a further slot at this worker.
    pub fn bound_ticket(&self, arrived: Instant) -> Ticket {
        Ticket {
            tenant: tenant_id(self.owner.tenant.as_str()),
            class: self.class,
            arrived: arrived.into_std(),
            deadline: None,
            max_tokens: self.checked.max_tokens,
            is_row: self.message.is_none(),
            movable: None,
            prefix: None,
        }
    }

    /// Whether it costs less to plan than to wake another thread for that.
    pub fn is_quickly_planned(&self) -> bool {
        // These can make much work of few bytes. A `resume` can't, since it lists each token.
        let is_plain = |job: &Job| job.tools.is_none() && job.chat_template_kwargs.is_none();
        self.movable.is_some_and(|it| it.bytes <= QUICKLY_PLANNED_BYTES)
            && self.job.as_ref().is_some_and(is_plain)
            && !self.checked.is_constrained()
    }

    /// Renders and tokenizes. A long prompt makes this slow.
    pub fn plan(self, model: &Arc<Model>) -> Result<Plan, JobError> {
        let body = self.message.as_ref().map_or(&[][..], |message| &message.payload);
        let mut job = self.job.map_or_else(|| Job::from_json(body), Ok)?;
        job.job_id = Some(self.id);
        Ok(self.checked.plan(model, &job)?.with_cache_salt(self.owner.cache_salt(&job)))
    }
}

fn is_dense(body: &[u8], job: &Job) -> bool {
    let prompts = job.prompt.iter().chain(&job.input).flat_map(|prompt| prompt.as_slice());
    let given = prompts.map(|it| if let PromptItem::TokenIds(ids) = it { ids.len() } else { 0 });
    let resumed = job.resume.iter().flatten().map(|choice| choice.token_ids.len());
    // Token ids are held as they are.
    let most = FREE_VALUES + body.len() / BYTES_PER_VALUE + given.chain(resumed).sum::<usize>();
    // A sum of bytes is what the compiler makes quick.
    let count = |chunk: &[u8]| {
        chunk
            .iter()
            .map(|it| u8::from(*it == b',') + 4 * u8::from(matches!(it, b'{' | b'[')))
            .sum::<u8>()
    };
    body.chunks(32).map(|chunk| usize::from(count(chunk))).sum::<usize>() > most
}

fn id(job: &Job, kind: JobKind) -> Result<String, JobError> {
    match &job.job_id {
        Some(id) if (1..=MAX_JOB_ID_BYTES).contains(&id.len()) => Ok(id.clone()),
        Some(id) => Err(invalid(
            "job_id",
            format!("must have 1 to {MAX_JOB_ID_BYTES} bytes, not {}", id.len()),
        )),
        None => {
            let start = match kind {
                JobKind::Chat => "chatcmpl",
                JobKind::Completion => "cmpl",
                JobKind::Embedding => "embd",
            };
            Ok(format!("{start}-{}", uuid::Uuid::now_v7()))
        }
    }
}

fn duration(field: &str, ms: Option<i64>) -> Result<Option<Duration>, JobError> {
    Ok(whole_in(field, ms, 1..=u32::MAX)?.map(|ms| Duration::from_millis(ms.into())))
}
