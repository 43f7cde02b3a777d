//! Questions to the model's tokenizer. They take no slot, and need no engine.

use std::sync::Arc;

use async_nats::{HeaderMap, Message};
use bytes::Bytes;
use inferry_schemas::{Detokenize, ErrorKind, Job, JobError, Part, Tokenize, TokenizerQuery};
use inferry_text::Model;

use crate::Shared;
use crate::caller::Caller;
use crate::reply::max_frame_bytes;

/// Its parts are sent without a pause, and a server drops a reader that is 64 MiB behind.
const MAX_REPLY_BYTES: usize = Job::MAX_BYTES;

pub(crate) fn subjects(shared: &Shared) -> [(TokenizerQuery, String); 3] {
    [TokenizerQuery::Tokenize, TokenizerQuery::Detokenize, TokenizerQuery::Info]
        .map(|query| (query, shared.config.subjects.tokenizer(query, shared.model.name())))
}

/// Starts the task that answers, if the message is such a question.
pub(crate) fn accept(shared: &Arc<Shared>, message: Message) {
    let asked = subjects(shared).into_iter().find(|(_, subject)| *subject == *message.subject);
    let Some((query, _)) = asked else { return };
    let Some(caller) = Caller::of(&message, &shared.nats, &shared.config.subjects) else { return };
    let task = |shared: Arc<Shared>| async move {
        if let Err(error) = answer(&shared, query, message.payload, &caller).await {
            let _ = caller.publish_error(0, &error).await;
        }
    };
    shared.jobs.spawn(task(Arc::clone(shared)));
}

async fn answer(
    shared: &Shared,
    query: TokenizerQuery,
    body: Bytes,
    caller: &Caller,
) -> Result<(), JobError> {
    let full = || JobError::new(ErrorKind::Overloaded, "the worker's queue is full: retry");
    let _ticket = shared.admission.enter(body.len()).ok_or_else(full)?;
    let (lane, model) = (shared.admission.lane(body.len()).await?, Arc::clone(&shared.model));
    let reply = lane.run(move || reply(&model, query, &body)).await?;
    drop(lane);

    let (total, size) = (reply.len(), max_frame_bytes(&shared.nats).max(1));
    if total <= size {
        return caller.publish(reply, None).await;
    }
    for offset in (0..total).step_by(size) {
        let mut headers = HeaderMap::new();
        headers.insert(Part::HEADER, Part::new(offset, total).to_string());
        caller.publish_with(headers, reply.slice(offset..total.min(offset + size))).await?;
    }
    Ok(())
}

fn reply(model: &Model, query: TokenizerQuery, body: &[u8]) -> Result<Bytes, JobError> {
    let json = match query {
        TokenizerQuery::Tokenize => {
            serde_json::to_vec(&model.tokenize(Tokenize::from_json(body)?)?)
        }
        TokenizerQuery::Detokenize => {
            serde_json::to_vec(&model.detokenize(&Detokenize::from_json(body)?)?)
        }
        _ => serde_json::to_vec(model.tokenizer_info()),
    }
    .map_err(|error| JobError::new(ErrorKind::Internal, error.to_string()))?;
    if json.len() > MAX_REPLY_BYTES {
        let message = format!("the reply would be over {MAX_REPLY_BYTES} bytes: send less at once");
        return Err(JobError::new(ErrorKind::TooLarge, message));
    }
    Ok(json.into())
}
