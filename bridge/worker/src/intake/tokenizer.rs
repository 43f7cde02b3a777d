//! Questions to the model's tokenizer. They take no slot, and need no engine.

use std::sync::Arc;

use async_nats::{HeaderMap, Message};
use bytes::Bytes;
use inferry_schemas::{
    Detokenize, ErrorKind, Job, JobError, Part, Tenant, Tokenize, TokenizerQuery,
};
use inferry_text::Model;

use super::Owner;
use crate::job::Runner;
use crate::reply::{Caller, internal, max_part_bytes};

/// Its parts are sent without a pause, and a server drops a reader that is 64 MiB behind.
const MAX_REPLY_BYTES: usize = Job::MAX_BYTES;

pub(super) async fn serve(
    runner: Arc<Runner>,
    query: TokenizerQuery,
    message: Message,
    tenant: Result<Tenant, JobError>,
) {
    let Some(caller) = Caller::of(&message, &runner.replies.bus) else { return };
    if let Err(error) = answer(&runner, query, message.payload, tenant, &caller).await {
        let _ = caller.publish_error(0, &error).await;
    }
}

async fn answer(
    runner: &Runner,
    query: TokenizerQuery,
    body: Bytes,
    tenant: Result<Tenant, JobError>,
    caller: &Caller,
) -> Result<(), JobError> {
    let Owner { tenant, .. } = Owner::admit(runner, tenant?)?;
    let (_room, model) = (runner.lanes.admit(&tenant, body.len())?, Arc::clone(&runner.model));
    let reply =
        runner.lanes.for_body(body.len()).run(&tenant, move || reply(&model, query, &body)).await?;

    let (total, size) = (reply.len(), max_part_bytes(caller.nats()));
    if total <= size {
        return caller.publish(&reply, None).await;
    }
    for offset in (0..total).step_by(size) {
        let mut headers = HeaderMap::new();
        headers.insert(Part::HEADER, Part::new(offset, total).to_string());
        caller.publish(&reply[offset..total.min(offset + size)], Some(headers)).await?;
    }
    Ok(())
}

fn reply(model: &Model, query: TokenizerQuery, body: &[u8]) -> Result<Vec<u8>, JobError> {
    let json = match query {
        TokenizerQuery::Tokenize => {
            serde_json::to_vec(&model.tokenize(Tokenize::from_json(body)?)?)
        }
        TokenizerQuery::Detokenize => {
            serde_json::to_vec(&model.detokenize(&Detokenize::from_json(body)?)?)
        }
        _ => serde_json::to_vec(model.tokenizer_info()),
    }
    .map_err(internal)?;
    if json.len() > MAX_REPLY_BYTES {
        let message = format!("the reply would be over {MAX_REPLY_BYTES} bytes: send less at once");
        return Err(JobError::new(ErrorKind::TooLarge, message));
    }
    Ok(json)
}
