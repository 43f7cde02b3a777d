//! Sites that are full, frozen, far away, or behind a narrow link.

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::tcp::{OwnedReadHalf, OwnedWriteHalf};
use tokio::net::{TcpListener, TcpStream};
use tokio::time::{Instant, sleep, sleep_until};

use crate::*;

const FROZEN_FOR: Duration = Duration::from_secs(30);
/// The server's own default, under which it takes minutes to drop a frozen site.
const SLOW_PINGS: &str = "ping_interval: \"2m\"";

/// Freezes a site once streams run there, and keeps the load on meanwhile.
async fn outlives_freeze(
    gateway: &Gateway,
    (server, worker, engine): (&Server, &Process, &PacedEngine),
) {
    let load = Load::start(gateway, MODEL, 8, 50);
    load.more(16).await;
    engine.until(|calls| calls.open > 0).await;
    server.signal("STOP");
    worker.signal("STOP");
    sleep(FROZEN_FOR / 2).await;
    load.more(16).await;
    sleep(FROZEN_FOR / 2).await;
    server.signal("CONT");
    worker.signal("CONT");
    load.more(16).await;
    assert!(load.finish().await.iter().any(|answer| answer["continuations"] == 1));
}

#[tokio::test]
async fn a_frozen_leaf_fails_no_job_at_the_hub() {
    let (hub, port) = hub(SLOW_PINGS).await;
    let (near, far) = (leaf("near", port, SLOW_PINGS).await, leaf("far", port, SLOW_PINGS).await);
    let engines = [(); 2].map(|()| PacedEngine::start(Duration::from_millis(10)));
    let mut workers =
        [worker(&near.bus, &engines[0], "").await, worker(&far.bus, &engines[1], "").await];
    for worker in &mut workers {
        hub.bus.reach(worker).await;
    }
    outlives_freeze(&Gateway::start(&hub.bus, "").await, (&far, &workers[1], &engines[1])).await;
}

#[tokio::test]
async fn a_frozen_region_fails_no_job_in_the_other() {
    let ports = [spare_port(), spare_port()];
    let region = async |name: &str, own: u16, other: &str, port: u16| {
        let regions = format!("REGIONS: [{{name: {other}, url: \"nats://127.0.0.1:{port}\"}}]");
        let variables = format!("NAME: {name}\nGATEWAY_LISTEN: \"127.0.0.1:{own}\"\n{regions}");
        Server::start("supercluster", &variables, SLOW_PINGS).await
    };
    let (eu, us) = (
        region("eu", ports[0], "us", ports[1]).await,
        region("us", ports[1], "eu", ports[0]).await,
    );
    let engines = [(); 2].map(|()| PacedEngine::start(Duration::from_millis(10)));
    let _near = worker(&eu.bus, &engines[0], "--max-concurrency 4").await;
    let mut far = worker(&us.bus, &engines[1], "").await;
    eu.bus.reach(&mut far).await;
    let status = inferry(&eu.bus, "status").await.1;
    assert!(status.contains(" eu ") && status.contains(" us "), "{status}");
    outlives_freeze(&Gateway::start(&eu.bus, "").await, (&us, &far, &engines[1])).await;
}

#[tokio::test]
async fn a_job_stays_at_its_site_while_that_has_room_even_for_a_cached_prefix() {
    let (hub, port) = hub("").await;
    let (home, away) = (leaf("home", port, "").await, leaf("away", port, "").await);
    let engines = [(); 3].map(|()| PacedEngine::start(Duration::from_millis(20)));
    let mut workers = Vec::new();
    for (site, engine) in [&home, &home, &away].into_iter().zip(&engines) {
        workers.push(worker(&site.bus, engine, "--max-concurrency 2 --log inferry=debug").await);
    }
    for worker in &mut workers {
        hub.bus.reach(worker).await;
        worker.logged_times("met a worker", 2).await;
    }
    let job = json!({"prompt": "A long start. ".repeat(200), "max_tokens": 1});
    away.bus.request("llm.v1.completion.story", &job).await;
    for _ in 0..10 {
        assert_eq!(home.bus.request("llm.v1.completion.story", &job).await["type"], "result");
    }
    assert_eq!(engines[2].calls().opened, 1);

    let open = || engines.each_ref().map(|engine| engine.calls().open);
    let endless =
        json!({"prompt": "Hi", "max_tokens": 9999, "ignore_eos": true, "stream": true}).to_string();
    let mut streams = Vec::new();
    for count in 1..=6 {
        let mut stream = home.bus.send("llm.v1.completion.story", endless.clone()).await;
        while stream.frame().await["type"] != "delta" {}
        streams.push(stream);
        assert_eq!(open()[2], count.max(4) - 4, "{:?}", open());
    }
}

/// Returns a port that leads to `port`, 300 ms away in each direction.
async fn far_link(port: u16) -> u16 {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let own = listener.local_addr().unwrap().port();
    let carry = async |mut from: OwnedReadHalf, mut to: OwnedWriteHalf| {
        let (sender, mut pieces) = tokio::sync::mpsc::unbounded_channel::<(Instant, Vec<u8>)>();
        tokio::spawn(async move {
            while let Some((due, piece)) = pieces.recv().await {
                sleep_until(due).await;
                let _ = to.write_all(&piece).await;
            }
        });
        let mut buffer = vec![0; 1 << 16];
        while let Ok(count @ 1..) = from.read(&mut buffer).await {
            let _ = sender
                .send((Instant::now() + Duration::from_millis(300), buffer[..count].to_vec()));
        }
    };
    tokio::spawn(async move {
        while let Ok((near, _)) = listener.accept().await {
            let far = TcpStream::connect(("127.0.0.1", port)).await.unwrap();
            let ((near_in, near_out), (far_in, far_out)) = (near.into_split(), far.into_split());
            tokio::spawn(carry(near_in, far_out));
            tokio::spawn(carry(far_in, near_out));
        }
    });
    own
}

#[tokio::test]
async fn a_distant_site_is_listed_and_takes_what_spills_over() {
    let (hub, port) = hub("").await;
    let far = leaf("far", far_link(port).await, "").await;
    let engines = [(); 2].map(|()| PacedEngine::start(Duration::from_millis(20)));
    let _near = worker(&hub.bus, &engines[0], "--max-concurrency 1").await;
    let mut distant = worker(&far.bus, &engines[1], "--alias distant").await;
    hub.bus.reach(&mut distant).await;
    let gateway = Gateway::start(&hub.bus, "").await;
    until_listed(&gateway, json!(["distant", MODEL])).await;
    in_time("both in status", async {
        while !inferry(&hub.bus, "status").await.1.contains(" far ") {}
    })
    .await;

    let load = Load::start(&gateway, MODEL, 6, 50);
    engines[1].until(|calls| calls.opened >= 5).await;
    load.finish().await;
}

#[tokio::test]
async fn a_link_with_a_smaller_max_payload_is_not_cut() {
    let (hub, port) = hub("").await;
    let (wide, engine) =
        (leaf("wide", port, "max_payload: 8MB").await, PacedEngine::start(Duration::ZERO));
    let mut central = worker(&hub.bus, &engine, "").await;
    wide.bus.reach(&mut central).await;
    let long =
        json!({"model": MODEL, "prompt": "Hi", "max_tokens": 1, "user": "x".repeat(3 << 20)});
    assert_eq!(
        Gateway::start(&wide.bus, "").await.send("/v1/completions", Some(long)).await.0,
        200
    );

    let mut remote = worker(&wide.bus, &engine, "--model remote").await;
    let mut careful =
        worker(&wide.bus, &engine, "--model careful --nats-max-payload 1048576").await;
    hub.bus.reach(&mut remote).await;
    hub.bus.reach(&mut careful).await;
    let text = json!({"model": "remote", "prompt": "ab".repeat(300_000)});
    assert_eq!(
        Gateway::start(&hub.bus, "").await.send("/tokenize", Some(text)).await.1["count"],
        600_000
    );
    let wordy = json!({"prompt": "Hi", "max_tokens": 20_000, "ignore_eos": true, "logprobs": 1});
    assert_eq!(hub.bus.request("llm.v1.completion.careful", &wordy).await["kind"], "too_large");
}
