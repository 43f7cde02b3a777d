//! New credentials and certificates with no restart, HTTPS, and WebSocket.

use inferry_testkit::{signal, spare_port};
use nkeys::KeyPair;

use crate::tls::{issue, tls_config};
use crate::*;

/// A gateway that serves HTTPS with `gateway.pem`, and its address.
async fn gateway(home: &Home, flags: &str) -> (Process, String) {
    let own = "--listen 127.0.0.1:0 --tls-cert gateway.pem --tls-key gateway.key";
    let mut gateway = home.run(&format!("gateway {own} {flags}"));
    let address = gateway.logged_after("listening at ").await;
    gateway.logged("ready").await;
    (gateway, address)
}

/// Trusts only this authority.
async fn complete(
    home: &Home,
    address: &str,
    authority: &str,
    tokens: usize,
) -> reqwest::Result<reqwest::Response> {
    let pem = std::fs::read(home.folder.path().join(format!("{authority}.pem"))).unwrap();
    let client = reqwest::Client::builder()
        .no_proxy()
        .tls_certs_only([reqwest::Certificate::from_pem(&pem)?]);
    let body = format!(
        r#"{{"model":"story","prompt":"Hi","max_tokens":{tokens},"ignore_eos":true,"stream":true}}"#
    );
    client.build()?.post(format!("{address}/v1/completions")).body(body).send().await
}

#[tokio::test]
async fn keys_and_certificates_change_under_a_stream_and_bad_ones_are_left_out() {
    let home = Home { engine: PacedEngine::start(Duration::from_millis(20)), ..Home::new() };
    issue(&home, "ca", &["server", "client", "gateway", "renewed"]);
    issue(&home, "other", &["stranger", "second"]);
    let [old, new] = [(); 2].map(|()| KeyPair::new_user());
    let config = |users: &[&KeyPair]| {
        let users = Vec::from_iter(users.iter().map(|it| format!("{{nkey: {}}}", it.public_key())));
        format!(
            "{}\nauthorization {{ users: [{}] }}",
            tls_config(&home, "verify: true"),
            users.join(",")
        )
    };
    let copy = |from: &str, to: &str| {
        for ending in ["pem", "key"] {
            let path = |name| home.folder.path().join(format!("{name}.{ending}"));
            std::fs::copy(path(from), path(to)).unwrap();
        }
    };
    let path = home.write("nats.conf", &config(&[&old, &new]));
    let server = NatsServer::start(Some(spare_port()), &["--config", &path]).await.unwrap();
    home.write("user.nk", &old.seed().unwrap());
    let flags = format!(
        "--nats {} --nats-nkey user.nk --nats-ca ca.pem --nats-cert client.pem --nats-key client.key",
        server.url()
    );
    let worker = home.worker(&flags);
    home.ask(&format!("{flags} --max-tokens 1")).await;
    let (gateway, address) = gateway(&home, &flags).await;
    let mut processes = [worker, gateway];
    let stream = tokio::spawn(complete(&home, &address, "ca", 600).await.unwrap().text());
    let mut reload = async |expected: &str, times| {
        for process in &mut processes {
            process.signal("HUP");
            process.logged_times(expected, times).await;
        }
    };

    home.write("gateway.key", "cut off");
    home.write("user.nk", &KeyPair::new_user().seed().unwrap());
    reload("kept the old NATS", 1).await;
    assert_eq!(complete(&home, &address, "ca", 1).await.unwrap().status(), 200);

    home.write("user.nk", &new.seed().unwrap());
    copy("renewed", "client");
    copy("second", "gateway");
    reload("reloaded the NATS", 1).await;
    home.write("nats.conf", &config(&[&new]));
    signal(server.process_id().unwrap(), "HUP");
    let events = stream.await.unwrap().unwrap();
    assert!(events.ends_with("[DONE]\n\n") && !events.contains("continuations"), "{events}");
    assert!(complete(&home, &address, "ca", 1).await.is_err());

    // The next connection must still have the certificate that worked.
    copy("stranger", "client");
    reload("kept the old NATS", 2).await;
    let _server = inferry_testkit::restart(server, &["--config", &path]).await;
    let served =
        async { while complete(&home, &address, "other", 1).await.unwrap().status() != 200 {} };
    inferry_testkit::in_time("an answer", served).await;
    assert!(processes[1].stderr().contains("kept the old certificate"));
}

#[tokio::test]
async fn a_websocket_carries_jobs_with_and_without_tls() {
    let home = Home::new();
    issue(&home, "ca", &["server"]);
    for (scheme, security, flags) in
        [("ws", "no_tls: true".to_owned(), ""), ("wss", tls_config(&home, ""), "--nats-ca ca.pem")]
    {
        let port = spare_port();
        let config = format!(
            "websocket {{ listen: 127.0.0.1:{port}, {security} }}\nauthorization {{ token: s3cret }}"
        );
        let _server = home.server(&config).await;
        home.assert_serves(&format!("--nats {scheme}://s3cret@127.0.0.1:{port} {flags}"), SECRET)
            .await;
    }
}
