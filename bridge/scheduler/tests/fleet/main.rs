//! The real scheduler, as a fleet in virtual time. `ledger.rs` has what is checked at every step.
//!
//! A failure names its seed, and `SIM_SEED=N` runs that one alone. `SIM_SEEDS=N` runs more.

#![cfg(test)]

mod affinity;
mod cases;
mod ledger;
mod messages;
mod scenario;
mod tenants;
mod traffic;
mod world;

use scenario::Scenario;
use world::World;

fn setting(variable: &str) -> Option<u64> {
    std::env::var(variable).ok().map(|value| value.parse().expect("a whole number"))
}

fn run_seeds(count: u64, sites: u64, workers: impl Fn(u64) -> usize) {
    let seeds =
        setting("SIM_SEED").map_or(0..setting("SIM_SEEDS").unwrap_or(count), |it| it..it + 1);
    for seed in seeds {
        let mut scenario = Scenario::random(seed, workers(seed)).with_random_tenants();
        for (machine, nth) in scenario.workers.iter_mut().zip(0..) {
            machine.site = nth % sites;
        }
        let Scenario { network, max_queue, ref faults, .. } = scenario;
        let outline =
            format!("{} workers, queues of {max_queue}, {network:?}, {faults:?}", workers(seed));
        let outcome = std::panic::catch_unwind(|| drop(World::new(scenario).run()));
        assert!(outcome.is_ok(), "SIM_SEED={seed}: {outline}");
    }
}

#[test]
fn small_fleets_keep_every_promise() {
    run_seeds(3000, 1, |seed| 2 + seed as usize % 7);
}

#[test]
fn fleets_on_two_sites_keep_every_promise() {
    run_seeds(500, 2, |seed| 2 + seed as usize % 7);
}

#[test]
fn large_fleets_keep_every_promise() {
    run_seeds(30, 1, |seed| [12, 20, 30, 12, 20, 50, 12, 20, 30, 200][seed as usize % 10]);
}

#[test]
fn a_grant_that_comes_again_after_its_sender_was_forgotten_loses_no_job() {
    World::new(Scenario::random(8830, 5)).run();
}

#[test]
fn a_seed_replays_exactly() {
    let history = || {
        format!("{:?}", World::new(Scenario::random(7, 6).with_random_tenants()).run().ledger.jobs)
    };
    assert_eq!(history(), history());
}
