//! Single scenes, with what must come of them.

use std::time::Duration;

use inferry_scheduler::{Class, GivesWay, Refusal};

use crate::ledger::{Outcome, Record};
use crate::scenario::{Fault, Job, LIVE, Scenario, ms};
use crate::world::{WARM_UP, World};

pub fn at(worker: usize, time: u64, length: u64) -> Job {
    Job { worker: Some(worker), ..Job::new(ms(time), ms(length)) }
}

pub fn run(scenario: Scenario) -> Vec<Record> {
    World::new(scenario).run().ledger.jobs
}

pub fn wait(record: &Record) -> Duration {
    record.start.unwrap().0 - record.arrived
}

#[test]
fn the_fleet_serves_continuations_then_priority_then_age_then_spare_work() {
    let classes = [
        Class { is_spare: true, is_fresh: false, priority: -9 },
        Class { priority: 1, ..LIVE },
        LIVE,
        LIVE,
        LIVE,
        Class { priority: -1, ..LIVE },
        Class { is_fresh: false, priority: 5, ..LIVE },
    ];
    // Only worker 0 ever has a slot, and the jobs wait at all three.
    let mut jobs = vec![at(0, 0, 2000), at(1, 0, 60_000), at(2, 0, 60_000)];
    let waiting = classes.into_iter().zip(1..);
    jobs.extend(waiting.map(|(class, nth)| Job { class, ..at(nth % 3, 100 * nth as u64, 500) }));
    let records = run(Scenario { jobs, ..Scenario::calm(3, 1) });
    let mut order = Vec::from_iter(0..7);
    order.sort_by_key(|nth| records[3 + nth].start);
    assert_eq!(order, [6, 5, 2, 3, 4, 1, 0]);
}

#[test]
fn jobs_fill_their_own_site_and_then_spill_over() {
    let jobs = Vec::from_iter((0..12).map(|nth| at(0, 50 * nth, 60_000)));
    let mut scenario = Scenario { jobs, ..Scenario::calm(6, 2) };
    for (machine, nth) in scenario.workers.iter_mut().zip(0..) {
        machine.site = nth % 2;
    }
    let records = run(scenario);
    let sites = Vec::from_iter(records.iter().map(|it| it.start.unwrap().1 % 2));
    assert_eq!(sites, [[0; 6], [1; 6]].concat());
    assert!(records.iter().all(|it| wait(it) < ms(200)));
}

#[test]
fn a_job_waits_for_a_late_peer_at_its_site_but_not_for_a_full_or_frozen_one() {
    for (is_full, pause, worker, most) in
        [(false, 150, 1, 170), (true, 0, 2, 40), (false, 5000, 2, 270)]
    {
        let mut jobs = vec![at(0, 520, 1000), at(0, 0, 9000)];
        jobs.extend(is_full.then(|| at(1, 510, 9000)));
        let faults = vec![(ms(519), 1, Fault::Paused(ms(pause)))];
        let mut scenario = Scenario { jobs, faults, ..Scenario::calm(3, 1) };
        scenario.workers[2].site = 1;
        let record = &run(scenario)[0];
        assert!(record.start.unwrap().1 == worker && wait(record) < ms(most), "{record:?}");
    }
}

#[test]
fn a_dead_workers_answers_get_the_next_slots_and_are_never_shed() {
    for max_queue in [2, 4096] {
        let jobs =
            Vec::from_iter((0..600).map(|nth| Job::new(ms(nth * 30), ms(2000 + nth % 7 * 100))));
        let faults = vec![(ms(6000), 0, Fault::Killed)];
        let records = run(Scenario { jobs, faults, max_queue, ..Scenario::calm(3, 2) });
        let continued = &records[600..];
        let last = continued.iter().map(|it| it.start.unwrap().0).max().unwrap();
        let known = continued[0].arrived + ms(5);
        let mut starts = records[..600].iter().filter_map(|it| it.start);
        assert!(continued.len() == 2 && !starts.any(|(time, _)| (known..last).contains(&time)));
    }
}

#[test]
fn a_full_queue_sheds_flex_jobs_then_the_newest_and_spreads_the_retries() {
    let classes =
        [Class { is_spare: true, ..LIVE }, LIVE, LIVE, LIVE, Class { is_fresh: false, ..LIVE }];
    let mut jobs = vec![at(0, 0, 5000)];
    jobs.extend(classes.into_iter().zip(1..).map(|(class, nth)| Job { class, ..at(0, nth, 10) }));
    let records = run(Scenario { jobs, max_queue: 2, ..Scenario::calm(1, 1) });
    let retries = records[1..].iter().map(|record| match record.outcome {
        Some(Outcome::Refused(Refusal::QueueFull { retry_after })) => Some(retry_after.as_millis()),
        _ => None,
    });
    assert_eq!(Vec::from_iter(retries), [Some(250), None, Some(748), Some(499), None]);
}

#[test]
fn a_continuation_that_no_healthy_worker_can_run_is_refused_in_time() {
    let mut scenario = Scenario::calm(2, 1);
    scenario.workers[1].fingerprint = 2;
    scenario.faults = vec![(ms(0), 0, Fault::EngineDown(ms(60_000)))];
    scenario.jobs =
        vec![at(1, 0, 5000), at(0, 10, 10), Job { fingerprint: Some(1), ..at(0, 10, 10) }];
    let world = World::new(scenario).run();
    let outcomes = world.ledger.jobs.iter().map(|record| record.outcome.unwrap());
    let expected = [Outcome::Answered, Outcome::Answered, Outcome::Refused(Refusal::NoEngine)];
    assert!(outcomes.eq(expected) && world.now < ms(7000));
}

#[test]
fn a_job_outlives_a_peer_that_fails_right_after_its_grant() {
    let silent = Outcome::Refused(Refusal::PeerSilent);
    let cases = [
        (Fault::Killed, false, Outcome::Answered),
        (Fault::Killed, true, silent),
        (Fault::PoweredOff, false, silent),
        (Fault::Paused(ms(1000)), false, Outcome::Answered),
        (Fault::Paused(ms(2300)), true, Outcome::Answered),
        (Fault::Paused(ms(8000)), false, silent),
        (Fault::CutOff(ms(1000)), false, Outcome::Answered),
    ];
    for (fault, streams, outcome) in cases {
        let jobs = vec![at(0, 0, 20_000), Job { streams, ..at(0, 10, 10) }];
        let mut world = World::new(Scenario { jobs, ..Scenario::calm(2, 1) });
        world.ambush = Some((1, fault));
        let world = world.run();
        let record = &world.ledger.jobs[1];
        assert!(world.ambush.is_none());
        assert_eq!(
            (record.outcome, record.start.is_some()),
            (Some(outcome), outcome != silent),
            "{fault:?}"
        );
    }
}

#[test]
fn under_tenfold_overload_most_slots_make_whole_answers() {
    for spread in [1, 250] {
        // Each caller sends its next job after five answers' time: 640 a second for 16 slots.
        let job = |nth: u64| Job {
            timeout: Some(ms(1250)),
            ..Job::new(ms(nth * 25 / 16), ms(250 - spread / 2 + nth * 7919 % spread))
        };
        let world =
            World::new(Scenario { jobs: (0..12_800).map(job).collect(), ..Scenario::calm(4, 4) })
                .run();
        let answered = world.ledger.count(|outcome| outcome == Outcome::Answered);
        let started = world.ledger.jobs.iter().filter(|record| record.start.is_some()).count();
        assert!(answered >= 20 * 64 && answered * 100 >= started * 97, "{answered} of {started}");
    }
}

#[test]
fn an_overloaded_worker_learns_that_its_answers_have_become_slower() {
    let job = |nth: u64| Job {
        timeout: Some(ms(2000)),
        ..Job::new(ms(nth * 10), ms(if nth < 1000 { 200 } else { 700 }))
    };
    let records = run(Scenario { jobs: (0..5000).map(job).collect(), ..Scenario::calm(1, 4) });
    let started = Vec::from_iter(records[3000..].iter().filter(|record| record.start.is_some()));
    assert!(started.len() > 100 && started.iter().all(|it| it.outcome == Some(Outcome::Answered)));
}

#[test]
fn a_short_limit_is_tried_on_an_idle_fleet_however_long_other_jobs_take() {
    let jobs = vec![at(0, 0, 30_000), Job { timeout: Some(ms(200)), ..at(0, 31_000, 100) }];
    assert_eq!(run(Scenario { jobs, ..Scenario::calm(1, 1) })[1].outcome, Some(Outcome::Answered));
}

#[test]
fn rows_give_way_at_once_here_or_at_a_peer_and_only_as_many_as_needed() {
    let mut scenario = Scenario::calm(4, 2);
    scenario.workers[0].batch_slots = 0;
    scenario.batches = vec![(6, Job::row(ms(6000)))];
    scenario.jobs = vec![at(0, 100, 9000), at(0, 100, 9000), at(0, 500, 100), at(1, 1000, 100)];
    let records = run(scenario);
    assert!(records[..4].iter().all(|record| wait(record) < ms(30)));
    assert_eq!(records[4..].iter().map(|row| row.pauses).sum::<usize>(), 2);
}

#[test]
fn a_free_slot_at_a_peer_spares_a_row() {
    let mut scenario = Scenario::calm(2, 1);
    scenario.workers[1].batch_slots = 0;
    scenario.batches = vec![(1, Job::row(ms(6000)))];
    scenario.jobs = vec![at(0, 500, 100)];
    let records = run(scenario);
    assert_eq!((records[0].start.unwrap().1, records[1].pauses), (1, 0));
}

#[test]
fn work_that_would_start_again_gives_way_last_and_twice_at_most() {
    let mut scenario = Scenario::calm(1, 2);
    scenario.workers[0].batch_slots = 1;
    scenario.batches = vec![(1, Job { gives_way: GivesWay::Restarting, ..Job::row(ms(6000)) })];
    scenario.jobs =
        vec![Job { class: Class { is_spare: true, ..LIVE }, ..at(0, 0, 6000) }, at(0, 500, 100)];
    scenario.jobs.extend([1000, 1000, 2000, 2000, 3000, 3000].map(|time| at(0, time, 100)));
    let records = run(scenario);
    assert_eq!([records[0].pauses, records[8].pauses], [4, 2]);
    assert!(records[7].start.unwrap().0 > WARM_UP + ms(3100));
}
