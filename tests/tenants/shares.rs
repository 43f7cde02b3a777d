//! Who gets the slots, when several tenants want them.

use crate::*;

/// How many times as much of the slots `one` had as `other`, once both were at work.
fn ratio(served: &[Served], one: &str, other: &str) -> f64 {
    let first = |tenant| served.iter().position(|call| call.prompt == tenant).unwrap();
    let time = |tenant| {
        let calls = served[first(one).max(first(other)) + 30..].iter();
        let own = calls.filter(|call| call.prompt == tenant);
        own.map(|call| (call.ended - call.began).as_secs_f64()).sum::<f64>()
    };
    time(one) / time(other)
}

#[track_caller]
fn assert_near(ratio: f64, expected: f64) {
    println!("{ratio:.3} for {expected}");
    assert!((0.9..1.1).contains(&(ratio / expected)), "{ratio} is not {expected}");
}

#[tokio::test]
async fn weights_hold_over_three_workers_and_two_gateways() {
    let [(heavy, heavy_table), (light, light_table)] = [key("heavy").await, key("light").await];
    let fleet = Fleet::start(&format!("{light_table}{heavy_table}weight = 4"), 3, 4).await;
    let gateways = [fleet.gateway().await, fleet.gateway().await];
    let caller = async |number: usize| {
        // The light tenant has twice as many callers, and they buy it nothing.
        let (name, key) =
            if number.is_multiple_of(3) { ("heavy", &heavy) } else { ("light", &light) };
        let gateway = &gateways[number % 2];
        loop {
            assert_eq!(gateway.call(gateway.completion(name), key).await.0, 200);
        }
    };
    let served = fleet.serve(1000, future::join_all((0..120).map(caller))).await;
    assert_near(ratio(&served, "heavy", "light"), 4.0);
}

#[tokio::test]
async fn neither_choices_nor_priority_nor_resume_buy_a_larger_share() {
    let fleet = Fleet::start("", 3, 4).await;
    let resume = json!([{"index": 0, "token_ids": []}]);
    let greedy = future::join(
        fleet.flood("greedy", 20, json!({"n": 8, "priority": -100})),
        fleet.flood("greedy", 20, json!({"resume": resume})),
    );
    let served = fleet.serve(800, future::join(greedy, fleet.flood("plain", 30, json!({})))).await;
    assert_near(ratio(&served, "greedy", "plain"), 1.0);
}

#[tokio::test]
async fn beside_a_flood_a_light_tenant_gets_the_next_slot() {
    let fleet = Fleet::start("", 3, 2).await;
    let (mut inboxes, mut calls) = (Vec::new(), Vec::new());
    for _ in 0..6 {
        inboxes.push(fleet.send("flood", json!({})).await);
        calls.push(fleet.engine.next_call().await);
    }
    let _flood = fleet.queue("flood", 120).await;
    for _ in 0..6 {
        let mut light = fleet.queue("light", 1).await;
        calls.remove(0).answer(&[97], "stop");
        assert_eq!(fleet.answer_next().await, "light");
        light[0].rest().await;
        calls.push(fleet.engine.next_call().await);
    }
}

#[tokio::test]
async fn a_full_queue_refuses_the_tenant_that_has_most_in_it() {
    let mut fleet = Fleet::start("", 0, 0).await;
    let flags = format!("worker --engine {} --max-concurrency 1 --max-queue 4", fleet.engine.url());
    fleet.workers.push(fleet.run(&flags));
    fleet.bus.reach(&mut fleet.workers[0]).await;
    let _running = (fleet.send("flood", json!({})).await, fleet.engine.next_call().await);
    let (_older, mut newest) = (fleet.queue("flood", 3).await, fleet.queue("flood", 1).await);
    let _light = fleet.queue("light", 1).await;
    assert_eq!(newest[0].frame().await["code"], 429);
}

#[tokio::test]
async fn many_small_batches_get_no_more_than_one_large_one() {
    let mut fleet = Fleet::start("", 1, 3).await;
    fleet.add_worker(3).await;
    let mut batches = vec![("large", 0..800)];
    batches.extend((0..5).map(|number| ("small", number * 150..(number + 1) * 150)));
    let load = async {
        for (tenant, ids) in batches {
            fleet.write("in.jsonl", &rows(tenant, ids));
            fleet.output(&format!("batch submit in.jsonl --tenant {tenant}")).await;
        }
        future::pending::<()>().await;
    };
    assert_near(ratio(&fleet.serve(700, load).await, "small", "large"), 1.0);
}
