//! The other workers of the model, and which workers are a prompt's homes.
//!
//! Each says hello when it starts and then now and again, and a stranger's hello is answered. One
//! that has left is found out when it is next asked for an offer.

use std::collections::HashMap;
use std::time::Duration;

use async_nats::Message;
use inferry_engine::affinity::hash;
use tokio::time::{Instant, sleep};

use crate::{Shared, lock, peers};

const HOMES_PER_ANCHOR: usize = 2;
const MAX_PEERS: usize = 4096;
const MIN_HELLO_PAUSE: Duration = Duration::from_secs(5);
/// So that a worker hears about four a second, however large the fleet is.
const HELLO_PAUSE_PER_PEER: Duration = Duration::from_millis(250);
const MISSED_HELLOS: u32 = 4;
/// A peer that is paused or far away is left alone for this long, and twice as long each time.
const FIRST_REST: Duration = Duration::from_millis(250);
/// That of a peer that has been late three times in a row.
const FORGIVEN_REST: Duration = Duration::from_secs(2);
const LONGEST_REST: Duration = Duration::from_secs(32);

#[derive(Default)]
pub(super) struct Roster(HashMap<String, Peer>);

struct Peer {
    hash: u64,
    heard: Instant,
    rests_until: Instant,
    next_rest: Duration,
}

impl Roster {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// By rendezvous hashing, so a worker that joins or leaves changes only its share of homes.
    pub fn homes(&self, own_id: &str, anchors: [u64; 2]) -> Vec<String> {
        let now = Instant::now();
        let awake = self.0.iter().filter(|(_, peer)| peer.rests_until <= now);
        let mut workers = Vec::from_iter(awake.map(|(id, peer)| (id.as_str(), peer.hash)));
        workers.push((own_id, hash(&[own_id.as_bytes()])));
        let mut homes = Vec::new();
        for anchor in anchors {
            workers.sort_unstable_by_key(|&(_, hash)| mix(hash ^ anchor));
            let first = workers.drain(..HOMES_PER_ANCHOR.min(workers.len()));
            homes.extend(first.map(|(id, _)| id.to_owned()));
        }
        homes
    }

    pub fn remove(&mut self, id: &str) {
        self.0.remove(id);
    }

    pub fn note_answer(&mut self, id: &str) {
        if let Some(peer) = self.0.get_mut(id) {
            (peer.heard, peer.next_rest) = (Instant::now(), FIRST_REST);
        }
    }

    /// One that is late now and then has only been busy, and its caches are still worth having.
    pub fn note_late_answer(&mut self, id: &str) {
        if let Some(peer) = self.0.get_mut(id).filter(|peer| peer.next_rest <= FORGIVEN_REST) {
            peer.rests_until = Instant::now();
        }
    }

    pub fn note_silence(&mut self, id: &str) {
        let now = Instant::now();
        if let Some(peer) = self.0.get_mut(id).filter(|peer| peer.rests_until <= now) {
            peer.rests_until = now + peer.next_rest;
            peer.next_rest = LONGEST_REST.min(peer.next_rest * 2);
        }
    }

    /// Whether it was a stranger.
    fn note_hello(&mut self, id: &str) -> bool {
        let (now, has_room) = (Instant::now(), self.0.len() < MAX_PEERS);
        if let Some(peer) = self.0.get_mut(id) {
            peer.heard = now;
            return false;
        }
        let hash = hash(&[id.as_bytes()]);
        let peer = Peer { hash, heard: now, rests_until: now, next_rest: FIRST_REST };
        has_room && self.0.insert(id.to_owned(), peer).is_none()
    }

    /// Forgets those that have said nothing for long, and tells when the next hello is due.
    fn expire(&mut self) -> Duration {
        let pause = MIN_HELLO_PAUSE.max(HELLO_PAUSE_PER_PEER * self.0.len() as u32);
        self.0.retain(|_, peer| peer.heard.elapsed() < pause * MISSED_HELLOS);
        pause
    }
}

/// MurmurHash3's last step: each bit of the input reaches all of the output.
fn mix(value: u64) -> u64 {
    let round = |value: u64, factor| (value ^ value >> 33).wrapping_mul(factor);
    round([0xff51_afd7_ed55_8ccd, 0xc4ce_b9fe_1a85_ec53].into_iter().fold(value, round), 1)
}

/// Never ends.
pub(crate) async fn announce(shared: &Shared) {
    while !shared.config.affinity_wait.is_zero() {
        peers::say(shared, &shared.affinity.hello, Some("hello"), shared.id.clone().into());
        let pause = lock(&shared.affinity.roster).expire();
        sleep(pause).await;
    }
    std::future::pending().await
}

pub(super) fn on_hello(shared: &Shared, message: &Message) {
    let is_peer = |id: &&str| id.len() == shared.id.len() && *id != shared.id;
    if let Some(id) = str::from_utf8(&message.payload).ok().filter(is_peer)
        && !shared.config.affinity_wait.is_zero()
        && lock(&shared.affinity.roster).note_hello(id)
    {
        tracing::debug!(peer = id, "met a worker");
        if let Some(stranger) = shared.peers.sender(message) {
            peers::say(shared, &stranger, None, shared.id.clone().into());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn homes(workers: usize, asker: usize, prompt: u64) -> Vec<String> {
        let mut roster = Roster::default();
        for peer in (0..workers).filter(|peer| *peer != asker) {
            roster.note_hello(&peer.to_string());
        }
        roster.homes(&asker.to_string(), [prompt, !prompt])
    }

    #[test]
    fn a_late_peer_is_forgiven_until_it_is_always_late() {
        let mut roster = Roster::default();
        roster.note_hello("far");
        let counts = [(); 4].map(|()| {
            roster.note_silence("far");
            roster.note_late_answer("far");
            roster.homes("near", [0; 2]).len()
        });
        assert_eq!(counts, [2, 2, 2, 1]);
    }

    #[test]
    fn all_agree_on_homes_and_a_newcomer_takes_only_its_share() {
        let mut changed = 0;
        for prompt in 0..500 {
            let (before, after) = (homes(19, 0, prompt), homes(20, 7, prompt));
            let is_newcomers = after.iter().any(|id| id == "19");
            assert!(after == before || is_newcomers);
            assert!(after.iter().filter(|id| before.contains(id)).count() >= 3);
            changed += usize::from(is_newcomers);
        }
        // It is one of four homes among twenty workers.
        assert!((70..130).contains(&changed), "{changed}");
    }
}
