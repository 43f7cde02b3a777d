//! A job's wait for a slot, at this worker or at a peer, whichever has one first.

use std::time::Duration;

use async_nats::Subject;
use inferry_schemas::{ErrorKind, JobError};
use tokio::time::{Instant, sleep, timeout};

use crate::admission::Slot;
use crate::job::Arrival;
use crate::reply::Reply;
use crate::{Shared, moving};

/// How long a job waits while no worker is known to have a healthy engine.
const NO_ENGINE_PATIENCE: Duration = Duration::from_millis(700);
const CHECK_ENGINE_EVERY: Duration = Duration::from_millis(50);
/// How long a job that finds the queue full may look for a peer.
const OVERFLOW_PATIENCE: Duration = Duration::from_millis(150);

pub(crate) enum Turn {
    Here(Slot),
    /// The job has been sent to this slot.
    Moved(Subject),
}

pub(crate) async fn turn(
    shared: &Shared,
    job: &Arrival,
    reply: &Reply,
    is_pinned: bool,
) -> Result<Turn, JobError> {
    loop {
        let lent = tokio::select! {
            biased;
            slot = own_slot(shared) => return slot.map(Turn::Here),
            lent = shared.peers.line.wait(is_pinned) => lent,
        };
        if moving::send(shared, &lent, job, reply.address().await).await.is_ok() {
            return Ok(Turn::Moved(lent));
        }
        sleep(CHECK_ENGINE_EVERY).await;
    }
}

/// Moves a job that has no place here, or refuses it.
pub(crate) async fn overflow(
    shared: &Shared,
    job: &Arrival,
    reply: &Reply,
) -> Result<Subject, JobError> {
    let full = || JobError::new(ErrorKind::Overloaded, "the worker's queue is full: retry");
    let _held = shared.admission.hold_overflow(job.message.length).ok_or_else(full)?;
    let lent =
        timeout(OVERFLOW_PATIENCE, shared.peers.line.wait(false)).await.map_err(|_| full())?;
    moving::send(shared, &lent, job, reply.address().await).await.map_err(|_| full())?;
    Ok(lent)
}

async fn own_slot(shared: &Shared) -> Result<Slot, JobError> {
    loop {
        let lost = Instant::now();
        while !shared.engine.is_available() {
            let last_hope = shared.peers.heard_healthy().map_or(lost, |heard| heard.max(lost));
            if last_hope.elapsed() >= NO_ENGINE_PATIENCE {
                let message = "the worker has no healthy engine, and knows of no worker that has";
                return Err(JobError::new(ErrorKind::EngineLost, message));
            }
            sleep(CHECK_ENGINE_EVERY).await;
        }
        let slot = shared.admission.slot().await?;
        if shared.engine.is_available() {
            return Ok(slot);
        }
    }
}
