//! A job's wait for a slot, at this worker or at a peer.

use std::sync::Arc;

use inferry_scheduler::message::{Message, PeerId};
use inferry_schemas::JobError;

use super::Runner;
use crate::intake::Request;
use crate::placement::{Place, Verdict, handover};
use crate::reply::Watch;

#[derive(PartialEq, Eq)]
pub(crate) enum Turn {
    /// Its place is a slot now.
    Here,
    Moved,
    Cancelled,
}

impl Runner {
    /// Sets the job's time limits, and waits for its turn.
    pub async fn wait(
        &self,
        request: &Request,
        place: &mut Place,
        watch: &mut Watch,
    ) -> Result<Turn, JobError> {
        watch.reply().meter.note_parsed(&request.asked, &request.id, request.has_paid());
        watch.reply().presence.set_lease(request.lease);
        watch.set_timeout(request.timeout);
        loop {
            // It leaves the queue meanwhile, and comes back as old as it is.
            if watch.doubts_caller() {
                *place = self.placement.open();
                let bytes = request.message.as_ref().map_or(0, |it| it.payload.len());
                let _room = self.lanes.admit(&request.owner.tenant, bytes)?;
                if watch.confirm_caller().await?.is_none() {
                    return Ok(Turn::Cancelled);
                }
            }
            place.enter(request.ticket(watch.arrived()));
            loop {
                match watch.unless_cancelled(place.next()).await? {
                    None => return Ok(Turn::Cancelled),
                    Some(_) if watch.doubts_caller() => break,
                    Some(Verdict::Move(peer, offer)) => {
                        if self.hand_over(request, (peer, &offer), place, watch).await? {
                            return Ok(Turn::Moved);
                        }
                    }
                    Some(_) => return Ok(Turn::Here),
                }
            }
        }
    }

    /// Returns whether the peer has taken the job. If not, it is in the queue again.
    async fn hand_over(
        &self,
        request: &Request,
        (peer, offer): (PeerId, &Message),
        place: &mut Place,
        watch: &mut Watch,
    ) -> Result<bool, JobError> {
        let (bus, reply) = (&self.replies.bus, Arc::clone(watch.reply()));
        let subject = handover::new_subject(bus, peer);
        self.replies.forward(&reply, Some(subject.clone()));
        let sending = async {
            if let Some(message) = &request.message {
                let caller = reply.address().await;
                let job = (request.kind, &request.owner.tenant, message);
                handover::send(bus, &subject, offer, job, &caller).await;
            }
            place.next().await
        };
        let is_taken =
            watch.in_silence(sending).await.flatten().map(|it| matches!(it, Verdict::Moved));
        // After an error the peer may have the job, and must get the caller's cancel.
        if is_taken == Ok(false) {
            self.replies.forward(&reply, None);
        } else if reply.presence.is_cancelled() {
            // It may have got there before the job's last part.
            handover::cancel(bus, subject);
        }
        is_taken
    }
}
