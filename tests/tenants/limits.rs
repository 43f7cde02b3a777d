//! What a policy forbids, and how it is changed.

use crate::*;

fn most_at_once(served: &[Served], tenant: &str) -> usize {
    let own = || served.iter().filter(|call| call.prompt == tenant);
    let during = |at: Instant| own().filter(|call| (call.began..call.ended).contains(&at)).count();
    own().map(|call| during(call.began)).max().unwrap()
}

#[tokio::test]
async fn max_concurrency_holds_over_the_fleet_for_jobs_choices_and_rows() {
    let fleet = Fleet::start("[tenants.capped]\nmax_concurrency = 3", 3, 4).await;
    fleet.write("in.jsonl", &rows("capped", 0..500));
    fleet.output("batch submit in.jsonl --tenant capped").await;
    let load = future::join3(
        fleet.flood("capped", 1, json!({})),
        fleet.flood("capped", 1, json!({"n": 5})),
        fleet.flood("free", 8, json!({})),
    );
    let served = fleet.serve(800, load).await;
    let most = most_at_once(&served, "capped");
    assert!((3..=4).contains(&most), "{most}");
    assert!(most_at_once(&served, "free") > 4);
}

#[tokio::test]
async fn a_limit_outlives_each_worker_that_may_count_for_it() {
    let mut fleet = Fleet::start("[tenants.capped]\nmax_concurrency = 3", 3, 4).await;
    while let Some(mut worker) = fleet.workers.pop().filter(|_| !fleet.workers.is_empty()) {
        worker.signal("KILL");
        worker.exit().await;
        let served = fleet.serve(60, fleet.flood("capped", 20, json!({}))).await;
        assert_eq!(most_at_once(&served, "capped"), 3);
        // What the flood left behind.
        let _last = fleet.send("capped", json!({"prompt": "last", "priority": 9})).await;
        while fleet.answer_next().await != "last" {}
    }
}

#[tokio::test]
async fn a_tenant_that_has_spent_its_tokens_is_refused_by_every_worker_even_a_new_one() {
    let mut fleet = Fleet::start("[tenants.default]\ntokens_per_minute = 1000", 2, 4).await;
    let mut spender = fleet.send("a", json!({"prompt": "x".repeat(600), "max_tokens": 999})).await;
    let call = fleet.engine.next_call().await;
    call.answer(&[97; 500], "stop");
    assert_eq!(spender.frame().await["usage"]["completion_tokens"], 500);

    fleet.add_worker(4).await;
    for mut old in Vec::from_iter(fleet.workers.drain(..2)) {
        for fields in [json!({}), json!({"resume": [{"index": 0, "token_ids": [97]}]})] {
            let error = fleet.send("a", fields).await.frame().await;
            assert_eq!((&error["code"], &error["kind"]), (&json!(429), &json!("quota_exceeded")));
            assert!((1..=60_000).contains(&error["retry_after_ms"].as_u64().unwrap()), "{error}");
        }
        old.signal("TERM");
        old.exit().await;
    }
    assert_eq!(fleet.send("a", json!({})).await.frame().await["kind"], "quota_exceeded");
    let _other = fleet.send("b", json!({})).await;
    assert_eq!(fleet.answer_next().await, "b");
}

#[tokio::test]
async fn a_row_that_has_begun_runs_all_its_choices_and_the_next_waits_for_tokens() {
    let fleet = Fleet::start("[tenants.a]\ntokens_per_minute = 2", 1, 1).await;
    fleet.write("in.jsonl", &rows("row", 0..2).replace(r#""prompt""#, r#""n":3,"prompt""#));
    let id = fleet.output("batch submit in.jsonl --tenant a").await;
    for _ in 0..3 {
        assert_eq!(fleet.answer_next().await, "row");
    }
    let line = format!("batch status {} --json", id.trim());
    let stored = async { while !fleet.output(&line).await.contains(r#""succeeded":1"#) {} };
    in_time("the row's result", stored).await;
    assert!(fleet.engine.is_idle().await);
}

#[tokio::test]
async fn a_model_that_a_tenant_may_not_use_is_refused_and_not_listed() {
    let [(barred, barred_table), (allowed, allowed_table)] = [key("no").await, key("yes").await];
    let policy = format!(
        "[tenants.default]\nmodels = []\n{barred_table}models = ['acme/big*']\n{allowed_table}models = ['acme/*']"
    );
    let fleet = Fleet::start(&policy, 1, 1).await;
    let error = fleet.send("no", json!({})).await.frame().await;
    assert_eq!((&error["code"], &error["kind"]), (&json!(403), &json!("model_not_allowed")));
    let client = inferry_client::Client::new(fleet.bus.nats.clone());
    let listed = async |tenant: &str| {
        client.clone().with_tenant(tenant.parse().unwrap()).models().await.unwrap().len()
    };
    assert_eq!([listed("no").await, listed("default").await, listed("yes").await], [0, 0, 1]);

    let gateway = fleet.gateway().await;
    assert_eq!(gateway.call(gateway.completion("x"), &barred).await.0, 403);
    for (key, count) in [(allowed, 1), (barred, 0)] {
        let request = gateway.http.get(format!("http://{}/v1/models", gateway.address));
        assert_eq!(gateway.call(request, &key).await.1["data"].as_array().unwrap().len(), count);
    }
    assert!(fleet.engine.is_idle().await);
}

#[tokio::test]
async fn sighup_reads_the_policy_again_and_a_bad_one_changes_nothing() {
    let [(old, old_table), (new, new_table)] = [key("a").await, key("a").await];
    let mut fleet = Fleet::start(&format!("{old_table}max_concurrency = 1"), 2, 2).await;
    let mut gateway = fleet.gateway().await;
    let _first = (fleet.send("a", json!({})).await, fleet.engine.next_call().await);
    let _second = fleet.queue("a", 1).await;

    fleet.write("policy.toml", &format!("{new_table}weight = 0"));
    for process in fleet.workers.iter_mut().chain([&mut gateway.process]) {
        process.signal("HUP");
        process.logged("line 3: a weight").await;
    }
    assert!(fleet.engine.is_idle().await);
    assert_eq!(gateway.call(gateway.completion("a"), &new).await.0, 401);
    let mut refused = fleet.run("worker --engine http://127.0.0.1:1");
    assert!(!refused.exit().await.success() && refused.stderr().contains("line 3"));

    fleet.write("policy.toml", &new_table);
    let engine = fleet.engine.url();
    for number in 0..2 {
        fleet.workers[number].signal("HUP");
        fleet.workers[number].logged("reloaded the policy").await;
        let differs = fleet.output("status").await.contains("different policies");
        assert_eq!(differs, number == 0);
    }
    assert_eq!(fleet.answer_next().await, "a");
    gateway.process.signal("HUP");
    gateway.process.logged("reloaded the policy").await;
    assert_eq!(gateway.call(gateway.completion("a"), &old).await.0, 401);
    let (response, _) =
        tokio::join!(gateway.call(gateway.completion("a"), &new), fleet.answer_next());
    assert_eq!(response.0, 200);

    fleet.write("policy.toml", "[tenants.b]\nweight = 2");
    let line = format!("doctor --engine {engine}");
    assert!(
        tokio::join!(fleet.output(&line), fleet.answer_next()).0.contains("different policies")
    );
}
