//! What an operator may ask of the workers: their jobs, a cancel, a drain.

use std::sync::Arc;

use async_nats::Message;
use serde::{Deserialize, Serialize};
use tokio_util::sync::CancellationToken;

use crate::intake::is_from_other_account;
use crate::job::Runner;
use crate::reply::{Caller, max_part_bytes};

/// As much of a worker's id as `inferry status` shows.
pub const SHORT_ID_CHARS: usize = 8;
/// More than one job's JSON takes, whatever its id and its tenant.
const JOB_BYTES: usize = 4096;

/// A job that runs or waits. It has none of the job's text, and no control subject.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct OpenJob {
    pub id: String,
    pub tenant: String,
    pub model: String,
    pub worker: String,
    /// `waiting` or `running`.
    pub state: String,
    pub age_ms: u64,
    pub prompt_tokens: u64,
    pub completion_tokens: u64,
}

/// One message of a worker's answer.
#[derive(Serialize, Deserialize)]
pub struct OperatorReply {
    pub worker: String,
    /// Those that it has, or that it has cancelled.
    pub jobs: Vec<OpenJob>,
}

pub(crate) struct Operator {
    pub runner: Arc<Runner>,
    pub drain_asked: CancellationToken,
}

impl Operator {
    pub fn obey(&self, request: &Message) {
        let (replies, name) = (&self.runner.replies, String::from_utf8_lossy(&request.payload));
        // However wide an export is, another account is no operator.
        let asker = Caller::of(request, &replies.bus).filter(|_| !is_from_other_account(request));
        let (Some(asker), worker) = (asker, replies.bus.worker.clone()) else { return };
        let open = || replies.all().into_iter().filter_map(|it| Some((it.meter.describe()?, it)));
        let jobs: Vec<_> = match request.subject.rsplit('.').next() {
            Some("jobs") => open().map(|(job, _)| job).collect(),
            Some("cancel") => (open().filter(|(job, _)| job.id == name))
                .map(|(job, reply)| {
                    tracing::info!(id = job.id, "an operator has cancelled a job");
                    reply.presence.cancel();
                    job
                })
                .collect(),
            Some("drain") if name.len() >= SHORT_ID_CHARS && worker.starts_with(&*name) => {
                tracing::info!("an operator has asked for a drain");
                self.drain_asked.cancel();
                Vec::new()
            }
            _ => return,
        };
        replies.bus.in_background(async move {
            let pages = jobs.chunks((max_part_bytes(asker.nats()) / JOB_BYTES).max(1));
            for jobs in pages.chain(jobs.is_empty().then_some(&[][..])) {
                let page = OperatorReply { worker: worker.clone(), jobs: jobs.to_vec() };
                asker.publish(&serde_json::to_vec(&page).unwrap_or_default(), None).await?;
            }
            Ok(())
        });
    }
}
