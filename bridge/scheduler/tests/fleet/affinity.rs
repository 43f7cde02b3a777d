//! How often a prompt finds the worker that has it, and what that costs.

use crate::ledger::Outcome;
use crate::scenario::{Job, Scenario, ms};
use crate::traffic::{self, hits_and_balance};
use crate::world::World;

/// Eight workers with slots to spare, with too few, and with a batch that takes all the rest.
fn assert_hits(jobs: &[Job]) {
    let fleets = [("idle", 256, None, 0), ("full", 4, Some(64), 0), ("batch", 16, None, 1)];
    for (name, slots, callers, rows) in fleets {
        let mut scenario = Scenario { jobs: jobs.to_vec(), callers, ..Scenario::calm(8, slots) };
        scenario.batches = vec![(rows * 4 * jobs.len(), Job::row(ms(10_000)))];
        let world = World::new(scenario).run();
        let (hits, balance) = hits_and_balance(&world.ledger.jobs, 8);
        let messages = world.deliveries as f64 / jobs.len() as f64;
        println!(
            "{name}, {slots} slots: {hits:.3} of the hits, busiest {balance:.2}, {messages:.1} messages"
        );
        assert!(hits >= 0.95 && balance <= 1.2, "{name}");
    }
}

#[test]
fn conversations_that_start_alike_keep_their_workers() {
    for common in [0, 1, 8] {
        assert_hits(&traffic::conversations(2000, common, 2_000_000));
    }
}

#[test]
#[ignore = "needs a trace in Mooncake's format: SIM_TRACE=FILE"]
fn production_traffic_keeps_its_workers() {
    assert_hits(&traffic::read(&std::env::var("SIM_TRACE").expect("SIM_TRACE")));
}

#[test]
fn a_jobs_messages_do_not_grow_with_the_fleet() {
    // Each worker gets 20 jobs a second, for 8 slots or for 3.
    for slots in [8, 3] {
        let [small, medium, large] = [8, 40, 120].map(|workers| {
            let job = |number: u64| Job {
                blocks: vec![0, 1 + number % (workers * 20)],
                ..Job::new(ms(number * 50 / workers), ms(100 + number * 37 % 200))
            };
            let jobs = Vec::from_iter((0..workers * 300).map(job));
            let mut world =
                World::new(Scenario { jobs, ..Scenario::calm(workers as usize, slots) });
            // Each pair of workers meets once, with two messages.
            let meeting = 2 * (workers * workers) as usize;
            world = world.run();
            let answered = world.ledger.count(|outcome| outcome == Outcome::Answered);
            (world.deliveries - meeting) as f64 / answered as f64
        });
        println!("{slots} slots: {small:.1}, {medium:.1} and {large:.1} messages a job");
        assert!(large < medium * 1.2 && small.max(large) < 20.0);
    }
}
