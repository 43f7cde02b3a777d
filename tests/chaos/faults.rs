//! What goes wrong, and when. Servers, workers, engines and the network each have one fault at a
//! time, independently of the others.

use std::collections::BTreeMap;
use std::time::Duration;

use futures_util::future::join_all;
use inferry_testkit::signal;
use rand::rngs::StdRng;
use rand::seq::{IndexedRandom, SliceRandom};
use rand::{RngExt, SeedableRng};
use tokio::time::{Instant, sleep};

use crate::Run;
use crate::fleet::{Fleet, Node};
use crate::link::Cable;

#[derive(Clone, Copy, Debug)]
enum Fault {
    Killed,
    Paused,
    Drained,
    AllKilled,
}

/// Returns how often each fault happened, once all are over.
pub async fn inflict(fleet: &mut Fleet, run: &Run) -> BTreeMap<String, usize> {
    use Fault::*;
    let (mut seeds, began) = (StdRng::seed_from_u64(run.seed), Instant::now());
    let mut lane = || Lane { random: StdRng::from_rng(&mut seeds), run, began, log: Vec::new() };
    let for_servers: &[_] =
        if run.is_long { &[Killed, Paused, AllKilled] } else { &[Killed, Paused] };
    let logs = tokio::join!(
        lane().processes("server", &mut fleet.servers, for_servers),
        lane().processes("worker", &mut fleet.workers, &[Killed, Paused, Drained]),
        lane().processes("engine", &mut fleet.engines, &[Killed, Paused]),
        lane().network(if run.is_long { &fleet.cables } else { &[] }),
    );
    let mut counts = BTreeMap::new();
    for fault in <[_; 4]>::from(logs).concat() {
        *counts.entry(fault).or_default() += 1;
    }
    counts
}

struct Lane<'a> {
    random: StdRng,
    run: &'a Run,
    began: Instant,
    log: Vec<String>,
}

impl Lane<'_> {
    async fn processes(
        mut self,
        name: &str,
        nodes: &mut [impl Node],
        faults: &[Fault],
    ) -> Vec<String> {
        let mut deck = Vec::new();
        while let Some(fault) = self.draw(&mut deck, faults).await {
            let one = self.random.random_range(0..nodes.len());
            let (signal_name, victims) = match fault {
                Fault::Killed if self.run.is_gentle => ("TERM", &mut nodes[one..=one]),
                Fault::Killed => ("KILL", &mut nodes[one..=one]),
                Fault::Paused => ("STOP", &mut nodes[one..=one]),
                Fault::Drained => ("TERM", &mut nodes[one..=one]),
                Fault::AllKilled => ("KILL", &mut nodes[..]),
            };
            victims.iter().for_each(|node| signal(node.process_id(), signal_name));
            self.endure(format!("{name} {fault:?}"), one, matches!(fault, Fault::Paused)).await;
            match fault {
                Fault::Paused => signal(victims[0].process_id(), "CONT"),
                _ => drop(join_all(victims.iter_mut().map(Node::restart)).await),
            }
        }
        self.log
    }

    async fn network(mut self, cables: &[(&'static str, Cable)]) -> Vec<String> {
        let (mut kinds, mut deck) =
            (Vec::from_iter(cables.iter().map(|cable| cable.0)), Vec::new());
        kinds.sort();
        kinds.dedup();
        while let Some(kind) = self.draw(&mut deck, &kinds).await {
            let of_kind = Vec::from_iter((0..cables.len()).filter(|&at| cables[at].0 == kind));
            let one = *of_kind.choose(&mut self.random).unwrap();
            cables[one].1.set_cut(true);
            self.endure(format!("cut {kind}"), one, true).await;
            cables[one].1.set_cut(false);
        }
        self.log
    }

    /// The next fault, after a rest. Each kind comes once before any comes again or the run ends.
    async fn draw<T: Copy>(&mut self, deck: &mut Vec<T>, kinds: &[T]) -> Option<T> {
        if self.log.len() >= kinds.len() && self.began.elapsed() >= self.run.faults_for {
            return None;
        }
        if deck.is_empty() {
            deck.extend(kinds);
            deck.shuffle(&mut self.random);
        }
        sleep(self.run.rest.mul_f64(self.random.random_range(0.5..1.5))).await;
        deck.pop()
    }

    /// A silent fault lasts long enough to be taken for a death, at least in some cases.
    async fn endure(&mut self, fault: String, victim: usize, is_silent: bool) {
        let longest = if self.run.is_long { 12.0 } else { 6.0 };
        let seconds = self.random.random_range(if is_silent { 2.0..longest } else { 0.1..2.0 });
        let at = self.began.elapsed().as_secs_f64();
        println!("{at:5.1} s: {fault} (number {victim}) for {seconds:.1} s");
        self.log.push(fault);
        sleep(Duration::from_secs_f64(seconds)).await;
    }
}
