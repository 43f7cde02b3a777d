//! Shares and limits, over the whole fleet.

use std::num::{NonZeroU32, NonZeroU64};
use std::ops::Range;

use inferry_scheduler::{Class, Policy, Refusal, Rules, TenantId};

use crate::cases::{at, run, wait};
use crate::ledger::{Outcome, Record};
use crate::scenario::{Fault, Job, LIVE, Scenario, ms};
use crate::world::TOKENS;

fn of(tenant: u64, job: Job) -> Job {
    Job { tenant: TenantId(tenant), ..job }
}

/// Callers that each send one job after another, of about this length.
fn callers(tenant: u64, count: u64, length: u64, until: u64) -> impl Iterator<Item = Job> {
    (0..count).map(move |nth| {
        let job = Job::new(ms(nth % 100), ms(length / 2 + (nth + tenant) * 7919 % length));
        Job { again_until: ms(until), ..of(tenant, job) }
    })
}

fn policy(rules: impl IntoIterator<Item = Rules>) -> Policy {
    Policy { listed: (0..).map(TenantId).zip(rules).collect(), ..Policy::default() }
}

fn weight(weight: f64) -> Rules {
    Rules { weight, ..Rules::default() }
}

fn limit(calls: u32) -> Rules {
    Rules { max_concurrency: NonZeroU32::new(calls), ..Rules::default() }
}

/// The slots that a tenant had during these milliseconds, on average.
fn slots(records: &[Record], tenant: u64, during: Range<u64>) -> f64 {
    let (from, to) = (ms(during.start), ms(during.end));
    let time = records.iter().filter(|it| it.job.tenant == TenantId(tenant)).filter_map(|it| {
        let (start, _) = it.start?;
        (start + it.job.length).min(to).checked_sub(start.max(from))
    });
    time.sum::<std::time::Duration>().div_duration_f64(to - from)
}

#[track_caller]
fn assert_near(got: f64, wanted: f64, what: &str) {
    assert!((got / wanted - 1.0).abs() <= 0.1, "{what}: {got:.2}, not {wanted:.2}");
}

#[test]
fn weights_share_the_slots_however_long_the_jobs_and_many_the_callers() {
    for (workers, each) in [(1, 1), (3, 1), (3, 2), (3, 16), (8, 1), (8, 3), (20, 4)] {
        for (lengths, counts) in
            [([200, 200], [3, 3]), ([100, 1000], [2, 10]), ([1000, 50], [10, 2])]
        {
            let total = (workers * each) as u64;
            let until = 20_000 + 200_000 / total;
            let jobs = [0, 1]
                .into_iter()
                .flat_map(|it| callers(it as u64, counts[it] * total + 2, lengths[it], until));
            let policy = policy([4.0, 1.0].map(weight));
            let records =
                run(Scenario { jobs: jobs.collect(), policy, ..Scenario::calm(workers, each) });
            let [heavy, light] = [0, 1].map(|tenant| slots(&records, tenant, 2000..until));
            let what = format!("{workers} workers of {each}, {lengths:?}");
            assert_near(heavy / light, 4.0, &what);
            assert_near(heavy + light, total as f64, &what);
        }
    }
}

#[test]
fn weights_hold_and_slots_stay_busy_when_a_move_takes_as_long_as_a_job() {
    for (workers, each) in [(2, 2), (3, 4), (5, 16), (8, 4)] {
        for (delay, counts) in [(30, [3, 7]), (60, [3, 7]), (60, [10, 2])] {
            let total = (workers * each) as u64;
            let jobs = (0..2).flat_map(|it| callers(it, counts[it as usize] * total, 100, 30_000));
            let policy = policy([4.0, 1.0].map(weight));
            let scenario =
                Scenario { jobs: jobs.collect(), policy, ..Scenario::calm(workers, each) };
            let records = run(scenario.with_slow_moves(ms(delay)));
            let [heavy, light] = [0, 1].map(|tenant| slots(&records, tenant, 2000..30_000));
            let what = format!("{workers} workers of {each}, {delay} ms");
            assert_near(heavy / light, 4.0, &what);
            assert!(heavy + light > 0.85 * total as f64, "{what}: {heavy:.1} and {light:.1} slots");
        }
    }
}

#[test]
fn slow_moves_of_tiny_jobs_starve_neither_their_tenant_nor_another() {
    for (workers, each) in [(3, 4), (5, 16), (8, 4)] {
        for (delay, least) in [(5, 0.4), (30, 0.4), (60, 0.3)] {
            let total = (workers * each) as u64;
            let jobs = callers(0, 3 * total, 5, 10_000).chain(callers(1, 3 * total, 1000, 10_000));
            let scenario = Scenario { jobs: jobs.collect(), ..Scenario::calm(workers, each) };
            let records = run(scenario.with_slow_moves(ms(delay)));
            let [tiny, long] = [0, 1].map(|it| slots(&records, it, 3000..10_000) / total as f64);
            let what = format!("{workers} workers of {each}, {delay} ms");
            assert!(tiny.min(long) > least, "{what}: {tiny:.2} and {long:.2} of the slots");
        }
    }
}

#[test]
fn of_two_tenants_that_have_had_nothing_the_heavier_goes_first_unless_it_is_much_newer() {
    for (comes, is_first) in [(500, true), (900, false)] {
        let jobs = vec![of(0, at(0, comes, 10)), of(1, at(0, 100, 10)), of(2, at(0, 0, 1000))];
        let records = run(Scenario { jobs, policy: policy([weight(4.0)]), ..Scenario::calm(1, 1) });
        assert_eq!(records[0].start < records[1].start, is_first, "at {comes} ms");
    }
}

#[test]
fn fifty_tenants_get_their_shares_of_a_hundred_workers() {
    let weights = Vec::from_iter((0..50).map(|tenant| [4.0, 1.0][tenant % 2]));
    let jobs =
        (0..50).flat_map(|it| callers(it, [30, 40, 90][it as usize % 3], 500 + it * 30, 150_000));
    let policy = policy(weights.iter().copied().map(weight));
    let records = run(Scenario { jobs: jobs.collect(), policy, ..Scenario::calm(100, 4) });
    let share =
        |(tenant, weight)| slots(&records, tenant, 10_000..150_000) / (400.0 * weight / 125.0);
    let shares = Vec::from_iter((0..).zip(weights).map(share));
    println!("of their shares: {shares:.2?}");
    shares.into_iter().for_each(|share| assert_near(share, 1.0, "of a share"));
}

#[test]
fn beside_a_flood_a_light_tenant_waits_for_about_one_slot() {
    for (workers, each) in [(1, 1), (3, 2), (30, 2)] {
        let greedy = Class { is_fresh: false, priority: i64::MIN, ..LIVE };
        let flood = callers(0, 20 * (workers * each) as u64, 1000, 60_000);
        let light = (1..10).map(|nth| of(1, Job::new(ms(nth * 5300), ms(500))));
        let jobs = light.chain(flood.map(|job| Job { class: greedy, ..job })).collect();
        let records = run(Scenario { jobs, ..Scenario::calm(workers, each) });
        let longest = records[..9].iter().map(wait).max().unwrap();
        assert!(longest < ms(1500 / workers.min(2) as u64), "{workers} workers: {longest:?}");
    }
}

#[test]
fn a_tenant_saves_up_nothing_while_it_is_away() {
    let late = callers(1, 40, 200, 70_000).map(|job| Job { at: ms(60_000), ..job });
    let jobs = callers(0, 40, 200, 70_000).chain(late).collect();
    let records = run(Scenario { jobs, ..Scenario::calm(3, 4) });
    assert_near(slots(&records, 0, 1000..60_000), 12.0, "alone");
    assert_near(slots(&records, 0, 60_400..62_000), 6.0, "just after the other came");
}

#[test]
fn a_small_fleet_counts_the_calls_that_a_tenant_has_elsewhere() {
    let jobs = vec![
        of(0, at(0, 0, 9000)),
        of(2, at(1, 0, 1000)),
        of(0, at(1, 100, 10)),
        of(1, at(1, 995, 10)),
    ];
    let records = run(Scenario { jobs, ..Scenario::calm(2, 1) });
    assert!(records[3].start < records[2].start);
}

#[test]
fn spare_capacity_goes_by_tenant_not_by_batch_or_kind() {
    let flex = callers(2, 50, 300, 30_000)
        .map(|job| Job { class: Class { is_spare: true, ..LIVE }, ..job });
    let mut batches = vec![(100, of(0, Job::row(ms(310)))); 5];
    batches.push((2000, of(1, Job::row(ms(170)))));
    let policy = policy([1.0, 2.0, 1.0].map(weight));
    let records = run(Scenario { jobs: flex.collect(), batches, policy, ..Scenario::calm(3, 4) });
    for (tenant, share) in [(0, 3.0), (1, 6.0), (2, 3.0)] {
        assert_near(slots(&records, tenant, 1000..30_000), share, &format!("tenant {tenant}"));
    }
}

#[test]
fn the_rows_of_the_tenant_with_most_give_way() {
    let batches = vec![(3, of(0, Job::row(ms(5000))))];
    let flex = of(1, Job { class: Class { is_spare: true, ..LIVE }, ..at(0, 100, 5000) });
    let jobs = vec![flex, of(2, at(0, 500, 100))];
    let records = run(Scenario { jobs, batches, ..Scenario::calm(1, 4) });
    assert_eq!((records[0].pauses, records.iter().map(|it| it.pauses).sum()), (0, 1));
}

#[test]
fn a_full_queue_sheds_from_the_tenant_that_has_most_waiting() {
    let mut jobs = Vec::from_iter((0..5).map(|nth| of(0, at(0, nth, 1000))));
    jobs.extend([of(1, at(0, 10, 10)), of(2, at(0, 11, 10))]);
    let records = run(Scenario { jobs, max_queue: 4, ..Scenario::calm(1, 1) });
    let is_shed = records.iter().map(|it| it.outcome != Some(Outcome::Answered));
    assert!(is_shed.eq([false, false, false, true, true, false, false]));
}

#[test]
fn invented_names_take_a_bounded_part_of_a_long_queue() {
    let jobs = (0..5000).rev().map(|nth| of(nth, at(0, 0, 1))).collect();
    let policy = policy([weight(1.0)]);
    let records = run(Scenario { jobs, policy, max_queue: 1 << 20, ..Scenario::calm(1, 1) });
    let answered = records.iter().filter(|it| it.outcome == Some(Outcome::Answered));
    assert_eq!(answered.count(), 1 + 4096 + 1);
    assert_eq!(records[4999].outcome, Some(Outcome::Answered));
}

/// The ledger checks at each start that the limit holds.
#[test]
fn a_limit_is_used_in_full_even_after_its_home_has_died() {
    for victim in 0..3 {
        let jobs = callers(0, 40, 300, 30_000).chain(callers(1, 40, 300, 30_000)).collect();
        let faults = vec![(ms(10_000), victim, Fault::Killed)];
        let policy = policy([limit(3)]);
        let mut scenario = Scenario { jobs, policy, faults, ..Scenario::calm(3, 8) };
        scenario.jobs.iter_mut().zip(0..).for_each(|(job, nth)| job.worker = Some(nth % 3));
        let records = run(scenario);
        assert_near(slots(&records, 0, 1000..10_000), 3.0, "before");
        assert_near(slots(&records, 0, 12_000..13_000), 3.0, "soon after");
        assert_near(slots(&records, 0, 14_500..30_000), 3.0, "after");
        assert_near(slots(&records, 1, 1000..10_000), 21.0, "the other tenant");
    }
}

#[test]
fn each_side_of_a_partition_gets_the_limit_until_they_meet_again() {
    let jobs = callers(0, 40, 300, 40_000).zip(0..);
    let jobs = jobs.map(|(job, nth)| Job { worker: Some(nth % 3), ..job }).collect();
    let faults = vec![(ms(5000), 0, Fault::CutOff(ms(15_000)))];
    let records =
        run(Scenario { jobs, policy: policy([limit(3)]), faults, ..Scenario::calm(3, 8) });
    assert_near(slots(&records, 0, 10_000..20_000), 6.0, "apart");
    assert_near(slots(&records, 0, 23_000..40_000), 3.0, "together");
}

#[test]
fn a_limited_tenants_rows_give_way_to_its_own_live_jobs() {
    let batches = vec![(4, Job::row(ms(20_000)))];
    let jobs = Vec::from_iter((0..3).map(|nth| at(nth, 3000 + 1000 * nth as u64, 100)));
    let records =
        run(Scenario { jobs, batches, policy: policy([limit(2)]), ..Scenario::calm(3, 8) });
    assert!(records[..3].iter().all(|record| wait(record) < ms(20)), "{:?}", &records[..3]);
    assert_eq!(records.iter().map(|it| it.pauses).sum::<usize>(), 3);
}

#[test]
fn tokens_per_minute_hold_over_the_fleet_and_refuse_nobody_else() {
    for (workers, jobs_a_minute) in [(1, 7), (3, 300), (30, 3000)] {
        let tokens_per_minute = NonZeroU64::new(jobs_a_minute * TOKENS);
        let policy = policy([Rules { tokens_per_minute, ..Rules::default() }]);
        let jobs = callers(0, 4 * workers, 1000, 300_000).chain(callers(1, 1, 1000, 300_000));
        let scenario = Scenario::calm(workers as usize, 4);
        let records = run(Scenario { jobs: jobs.collect(), policy, ..scenario });
        let (own, others): (Vec<_>, Vec<_>) =
            records.iter().partition(|it| it.job.tenant == TenantId(0));
        let ran = own.iter().filter(|it| it.start.is_some()).count();
        assert_near(ran as f64, 5.0 * jobs_a_minute as f64, &format!("{workers} workers"));
        let is_quota =
            |it: &&Record| matches!(it.outcome, Some(Outcome::Refused(Refusal::OverQuota { .. })));
        assert!(own.iter().any(is_quota) && !others.iter().any(is_quota));
    }
}
