//! Who gets the next slot: the first job in this worker's queue, or a better one at a peer.

use std::time::Duration;

use crate::gossip::FAN_OUT;
use crate::message::{PeerId, Standing};
use crate::queue::Rank;
use crate::{Action, JobId, Refusal, Scheduler, Timer};

/// A peer's job must be this much older to go first, since ages are not exact and a move has a cost.
const AGE_MARGIN: Duration = Duration::from_millis(25);
/// In a large fleet, after so many declined grants a peer's job no longer goes before this worker's
/// own for its age. Once they have taken this long, it does not for its class either.
const MAX_DECLINES: usize = 2;
const MAX_DECLINE_TIME: Duration = Duration::from_millis(200);
/// How long a live job tries for a peer's free slot before it has a call here give way.
const PAUSE_AFTER: Duration = Duration::from_millis(20);

impl Scheduler {
    pub(crate) fn dispatch(&mut self) {
        loop {
            self.keep_promises();
            if self.engine_lost_at.is_some() || self.slots.room(false) == 0 || !self.give_slot() {
                break;
            }
        }
        self.declines.take_if(|_| self.slots.reserved == 0);
    }

    pub(crate) fn note_decline(&mut self) {
        self.declines.get_or_insert((0, self.now)).0 += 1;
    }

    /// Returns whether there may be more to give.
    fn give_slot(&mut self) -> bool {
        let own = self.queue.first(self.slots.room_for_rows() > 0);
        let [best, second] = self.best_wants();
        // In a large fleet most ages are out of date, and to try them all would cost too much.
        let is_small = self.peers.len() <= FAN_OUT;
        let declines = self.declines.filter(|_| !is_small);
        let ignores_age = declines.is_some_and(|(count, _)| count >= MAX_DECLINES);
        let ignores_class = declines.is_some_and(|(_, first)| self.now - first >= MAX_DECLINE_TIME);
        let ageless = |rank: Rank| Rank { since: rank.since.max(self.now), ..rank };
        let goes_first = |&(theirs, _): &(Rank, PeerId)| {
            let theirs = if ignores_age { ageless(theirs) } else { theirs };
            let theirs = Rank { since: theirs.since + AGE_MARGIN, ..theirs };
            own.is_none_or(|(own, _)| !ignores_class && theirs < own)
        };
        match (best.filter(goes_first), own) {
            (Some((rank, peer)), _) if self.slots.room(rank.class.is_spare) > 0 => {
                let second = second.map(|(rank, _)| if is_small { rank } else { ageless(rank) });
                let bar = own.map(|(rank, _)| rank).into_iter().chain(second).min();
                self.grant_to_first(peer, bar.map(|bar| Standing::of(bar, self.now)));
                true
            }
            (None, Some((rank, job))) if self.slots.room(rank.class.is_spare) > 0 => {
                self.promise(job)
            }
            _ => false,
        }
    }

    /// The two peers whose waiting jobs come first.
    fn best_wants(&self) -> [Option<(Rank, PeerId)>; 2] {
        let mut best = [None; 2];
        for (id, peer) in self.peers.iter().filter(|_| !self.is_draining) {
            let want = peer.want(self.config.fingerprint, self.now).map(|rank| (rank, id));
            let beats = |other: Option<_>| want.is_some() && (other.is_none() || want < other);
            if beats(best[0]) {
                best = [want, best[0]];
            } else if beats(best[1]) {
                best[1] = want;
            }
        }
        best
    }

    /// Returns whether the job has left the queue.
    fn promise(&mut self, job: JobId) -> bool {
        if self.is_too_late(job) {
            self.refuse(job, Refusal::TooLate);
        } else if let Some(wait) = self.wait_for_free_slot(job) {
            self.set_timer(wait, Timer::Dispatch);
            return false;
        } else if let Some(entry) = self.queue.remove(job) {
            self.slots.promised.push_back((job, entry));
        }
        true
    }

    /// Spare-capacity work gives way only to a job that would otherwise wait, or lose its prefix.
    fn wait_for_free_slot(&self, job: JobId) -> Option<Duration> {
        let entry = self.queue.get(job).filter(|_| self.slots.room(true) == 0)?;
        let left = (entry.entered + PAUSE_AFTER) - self.now;
        let could_go = entry.ticket.movable.is_some() && entry.head_start.is_zero();
        let has_hope = || {
            self.peers
                .iter()
                .any(|(_, peer)| peer.status.free > 0 || peer.asked >= Some(entry.entered))
        };
        (could_go && !entry.has_moved && !left.is_zero() && has_hope()).then_some(left)
    }

    /// Starts the jobs whose turn has come, and has calls give way to those that find no free slot.
    fn keep_promises(&mut self) {
        while self.slots.has_free()
            && self.engine_lost_at.is_none()
            && let Some((job, entry)) = self.slots.promised.pop_front()
        {
            self.declines = None;
            self.slots.take(job, &entry.ticket);
            self.actions.push_back(Action::Start(job));
            if let Some(prefix) = entry.ticket.prefix {
                self.announce(prefix);
            }
        }
        while self.slots.needs_pause()
            && self.engine_lost_at.is_none()
            && let Some(call) = self.slots.pause()
        {
            self.actions.push_back(Action::Pause(call));
        }
        // The engine has gone, or a call that was counted on has turned out not to give way.
        while (self.slots.needs_pause() || self.engine_lost_at.is_some())
            && let Some((job, entry)) = self.slots.promised.pop_back()
        {
            self.enqueue(job, entry, false);
        }
    }
}
