//! Why no worker is taking a batch's rows.

use std::time::Duration;

use inferry_schemas::ServedModel;
use inferry_store::{Backlog, Info};

use crate::Error;
use crate::submit::nobody_serves;

/// Workers that can take rows have found a batch by then.
pub(crate) const STALL: Duration = Duration::from_secs(10);

/// The likely cause, for the first model whose rows wait in vain. One that would pass in a moment is
/// given only if the batch `has_stalled`, or nothing has been written to it for a while.
pub async fn why_idle(
    info: &Info,
    served: &[ServedModel],
    has_stalled: bool,
) -> Result<Option<String>, Error> {
    let has_stalled = has_stalled || info.idle_seconds() >= STALL.as_secs();
    for model in info.batch.models().await? {
        let backlog = info.queue(&model).backlog().await?;
        if backlog.is_none_or(|backlog| backlog.messages() > 0)
            && let Some(cause) = cause(&model, served, info.manifest.version, backlog, has_stalled)
        {
            return Ok(Some(format!("no worker is taking rows: {cause}")));
        }
    }
    Ok(None)
}

fn cause(
    model: &str,
    served: &[ServedModel],
    version: u32,
    backlog: Option<Backlog>,
    has_stalled: bool,
) -> Option<String> {
    let obstacle = |worker: &ServedModel| match worker.batch_format.unwrap_or(1) < version {
        true => Some("it is too old for this batch's format: upgrade it".to_owned()),
        false => worker.batch_obstacle.clone(),
    };
    let workers = served.iter().filter(|worker| worker.model == model);
    let obstacles = workers.map(obstacle).collect::<Option<Vec<_>>>();
    match (obstacles.as_deref(), backlog) {
        (Some([]), _) => Some(nobody_serves(&format!("{model:?}"), served)),
        (Some([first, ..]), _) => Some(format!("a worker of {model:?} can't, since {first}")),
        _ if !has_stalled => None,
        (_, None) => Some(format!(
            "the workers of {model:?} have not joined this batch. They may use another JetStream: give \
             them the same --js-domain or --js-api-prefix. Or the account may have no more consumers, \
             which their log would say"
        )),
        (_, Some(Backlog { taken: 0, .. })) => Some(format!(
            "the workers of {model:?} have no slot to spare. Live jobs may fill them, the tenant may be \
             at its limit, or their engines may be down"
        )),
        _ => None,
    }
}

/// Whether the workers take every row for done. After a power cut the server may have kept a row's
/// acknowledgement, and lost its result.
pub(crate) async fn is_drained(info: &Info) -> Result<bool, Error> {
    for model in info.batch.models().await? {
        if info.queue(&model).backlog().await?.is_none_or(|backlog| backlog.messages() > 0) {
            return Ok(false);
        }
    }
    Ok(true)
}
