//! A job's way to the worker whose engines have its prefix cached.
//!
//! The prompt's start names a few workers as its homes, alike for every worker that gets such a job.
//! That one asks them what they hold and how busy they are, has the best reserve a slot, and moves
//! the job there. If anything fails, the job takes its turn as if there were no affinity.

mod offers;
mod roster;
mod trail;

use std::collections::HashMap;
use std::sync::Mutex;

use async_nats::{Message, Subject};
use futures_util::future::join_all;
use inferry_engine::affinity::{Offer, Prefix, Seen, choose};
use inferry_schemas::{JobError, Subjects};
use inferry_text::Model;
use tokio::sync::oneshot;

use crate::job::Arrival;
use crate::queue::Turn;
use crate::reply::Reply;
use crate::{Shared, lock, moving};
use offers::Question;
use roster::Roster;
pub(crate) use roster::announce;
use trail::Trail;

/// Other jobs may have taken an offer since. It is given up for the next best if that many have.
const STALE_OFFER_CALLS: usize = 2;
const MAX_CLAIMS: usize = 4;

pub(crate) struct Affinity {
    /// Where workers announce themselves. Only those of one fingerprint share a cache's worth.
    pub hello: Subject,
    /// Where this worker is asked for offers.
    pub questions: Subject,
    roster: Mutex<Roster>,
    seen: Mutex<Seen>,
    /// This worker's open questions, by the last token of their reply subjects.
    asked: Mutex<HashMap<String, oneshot::Sender<Message>>>,
}

impl Affinity {
    pub fn new(subjects: &Subjects, model: &Model, worker: &str) -> Self {
        Self {
            hello: subjects.peer(&format!("hello.{}", model.fingerprint()), model.name()).into(),
            questions: subjects.peer("ask", worker).into(),
            roster: Mutex::default(),
            seen: Mutex::default(),
            asked: Mutex::default(),
        }
    }
}

/// Takes the message if it is about affinity.
pub(crate) fn receive(shared: &Shared, message: Message) -> Option<Message> {
    match message.subject.strip_prefix(&shared.peers.inbox) {
        Some("hello") => roster::on_hello(shared, &message),
        Some(topic) if topic.starts_with("offer.") => offers::on_answer(shared, message),
        None if message.subject == shared.affinity.hello => roster::on_hello(shared, &message),
        None if message.subject == shared.affinity.questions => {
            offers::on_question(shared, &message)
        }
        _ => return Some(message),
    }
    None
}

/// `None` if the job has no better place than any other.
pub(crate) async fn place(
    shared: &Shared,
    job: &Arrival,
    reply: &Reply,
) -> Result<Option<Turn>, JobError> {
    let body = job.message.payload.clone();
    if lock(&shared.affinity.roster).is_empty() || !Trail::may_be_in(&body) {
        return Ok(None);
    }
    let lane = shared.admission.lane(body.len()).await?;
    let Some(trail) = lane.read(body, |body| Ok(Trail::of(body))).await? else { return Ok(None) };
    drop(lane);

    let homes = lock(&shared.affinity.roster).homes(&shared.id, trail.anchors);
    let turn = match claim_best(shared, homes, &trail.prefix).await {
        Some(Turn::Moved(slot)) => {
            let sent = moving::send(shared, &slot, job, reply.address().await).await;
            sent.ok().map(|()| Turn::Moved(slot))
        }
        turn => turn,
    };
    Ok(turn.or_else(|| offers::claim_here(shared, &trail.prefix).map(Turn::Here)))
}

/// Gets a slot at the best of the homes, or here if they are all much busier.
async fn claim_best(shared: &Shared, mut workers: Vec<String>, prefix: &Prefix) -> Option<Turn> {
    let is_home = workers.contains(&shared.id);
    workers.extend((!is_home).then(|| shared.id.clone()));
    let ask = async |worker: &String, claim_up_to| {
        let question = Question::new(shared, prefix, claim_up_to);
        let (mut offer, turn) = offers::ask(shared, worker, &question).await?;
        // Away from its homes, a conversation's next turn would not find this one.
        if *worker == shared.id && !is_home {
            offer.load += 2 + offer.load / 4;
        }
        Some((offer, turn))
    };
    let answers = join_all(workers.iter().map(|worker| ask(worker, None))).await;
    let (mut workers, mut offers): (Vec<_>, Vec<Offer>) = workers
        .iter()
        .zip(answers)
        .filter_map(|(worker, answer)| Some((worker, answer?.0)))
        .unzip();

    for claims_left in (0..MAX_CLAIMS).rev() {
        let at = choose(&offers)?;
        let (worker, best) = (workers.remove(at), offers.remove(at));
        let limit = match offers.iter().min_by_key(|offer| offer.load) {
            Some(&idlest) if claims_left > 0 => best.bearable_load(idlest).max(best.load),
            _ => usize::MAX,
        };
        match ask(worker, Some(limit.saturating_add(STALE_OFFER_CALLS))).await {
            Some((_, Some(turn))) => return Some(turn),
            Some((offer, None)) => {
                workers.push(worker);
                offers.push(offer);
            }
            None => {}
        }
    }
    None
}
