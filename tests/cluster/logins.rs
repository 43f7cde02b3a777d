//! Each way to log in, and what a wrong one is told.

use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use inferry_testkit::in_time;
use nkeys::KeyPair;
use serde_json::{Value, json};

use crate::*;

const REFUSED: &str = "set credentials that it knows";

#[tokio::test]
async fn a_password_or_a_token_comes_from_a_flag_a_variable_or_the_url() {
    let home = Home::new();
    let server = home.server(r#"authorization { user: ann, password: "-s3cret" }"#).await;
    let nats = format!("--nats {}", server.url());
    for login in [
        format!("{nats} --nats-user ann --nats-password -s3cret"),
        format!("{nats} INFERRY_NATS_USER=ann INFERRY_NATS_PASSWORD=-s3cret"),
    ] {
        home.assert_serves(&login, SECRET).await;
    }
    home.assert_stops(&nats, REFUSED).await;
    home.assert_stops(&format!("{nats} --nats-user ann --nats-password s3cret"), REFUSED).await;

    let server = home.server("authorization { token: s3cret }").await;
    let port = server.port();
    home.assert_serves(&format!("--nats 127.0.0.1:{port} --nats-token s3cret"), SECRET).await;
    home.assert_serves(&format!("--nats s3cret@127.0.0.1:{port}"), SECRET).await;
    home.assert_stops(&format!("--nats 127.0.0.1:{port} --nats-token s3cret2"), REFUSED).await;
}

#[tokio::test]
async fn an_nkey_signs_in() {
    let (home, user) = (Home::new(), KeyPair::new_user());
    let config = format!("authorization {{ users: [{{nkey: {}}}] }}", user.public_key());
    let (server, seed) = (home.server(&config).await, user.seed().unwrap());
    let flags = format!("--nats {} --nats-nkey user.nk", server.url());

    home.write("user.nk", &format!("{seed}\r\n"));
    home.assert_serves(&flags, &seed).await;
    home.write("user.nk", &KeyPair::new_user().seed().unwrap());
    home.assert_stops(&flags, REFUSED).await;
    home.write("user.nk", "SUs3cret");
    home.assert_stops(&flags, "a user's seed").await;
}

fn jwt(issuer: &KeyPair, subject: &KeyPair, mut nats: Value) -> String {
    nats["version"] = 2.into();
    let claims = json!({"iss": issuer.public_key(), "sub": subject.public_key(), "nats": nats});
    let parts = [json!({"typ": "JWT", "alg": "ed25519-nkey"}), claims];
    let signed = parts.map(|part| BASE64_URL_SAFE_NO_PAD.encode(part.to_string())).join(".");
    format!("{signed}.{}", BASE64_URL_SAFE_NO_PAD.encode(issuer.sign(signed.as_bytes()).unwrap()))
}

#[tokio::test]
async fn a_creds_file_signs_in_to_an_operators_server() {
    let (home, operator) = (Home::new(), KeyPair::new_operator());
    let (account, user) = (KeyPair::new_account(), KeyPair::new_user());
    let limits = json!({"conn": -1, "subs": -1, "data": -1, "payload": -1});
    let config = format!(
        "operator: {:?}, resolver: MEMORY, resolver_preload: {{ {}: {:?} }}",
        jwt(&operator, &operator, json!({"type": "operator"})),
        account.public_key(),
        jwt(&operator, &account, json!({"type": "account", "limits": limits})),
    );
    let (server, seed) = (home.server(&config).await, user.seed().unwrap());
    let creds = |issuer| {
        let jwt =
            jwt(issuer, &user, json!({"type": "user", "subs": -1, "data": -1, "payload": -1}));
        // With no final newline, as a secret store may leave it.
        format!(
            "-----BEGIN NATS USER JWT-----\n{jwt}\n------END NATS USER JWT------\n\n\
             -----BEGIN USER NKEY SEED-----\n{seed}\n------END USER NKEY SEED------"
        )
    };
    let flags = format!("--nats {} --nats-creds user.creds", server.url());

    home.write("user.creds", &creds(&account));
    home.assert_serves(&flags, &seed).await;
    home.write("user.creds", &creds(&KeyPair::new_account()));
    home.assert_stops(&flags, REFUSED).await;
}

#[tokio::test]
async fn a_slip_stops_a_worker_before_it_waits_for_a_server() {
    let home = Home::new();
    let silent = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let address = silent.local_addr().unwrap();
    home.write("junk", SECRET);
    for (flags, advice) in [
        ("--nats-creds s3cret", "--nats-creds must name a readable text file"),
        ("--nats-creds junk", "must name a .creds file"),
        ("--nats-nkey junk", "a user's seed"),
        ("--nats-nkey junk --nats-user ann", "only one of"),
        ("--nats-password s3cret", "needs --nats-user"),
        ("--nats-ca junk", "--nats-ca must name a file that holds a PEM certificate"),
        ("--nats-cert junk", "both --nats-cert and --nats-key"),
        ("--nats-inbox-prefix a.*", "no wildcard"),
        ("--nats-inbox-prefix llm.mine", "workers send no reply"),
        ("--nats-inbox-prefix $mine", "workers send no reply"),
        (&format!("--nats http://s3cret@{address}"), "must look like nats://HOST:PORT"),
        (&format!("--nats s3cret@{address} --nats-user ann"), "keep one of them"),
        (&format!("--nats s3cret@{address},other@{address}"), "different credentials"),
    ] {
        home.assert_stops(&format!("--nats {address} {flags}"), advice).await;
    }
}

#[tokio::test]
async fn help_shows_no_secret() {
    let names = ["", "_CREDS", "_NKEY", "_USER", "_PASSWORD", "_TOKEN", "_KEY"];
    let variables = names.map(|name| format!("INFERRY_NATS{name}={SECRET}")).join(" ");
    let home = Home::new();
    let mut help = home.run(&format!("{variables} worker --help"));
    assert!(help.exit().await.success());
    assert!(help.stdout().contains("INFERRY_NATS_TOKEN") && !help.stdout().contains(SECRET));
}

#[tokio::test]
async fn a_worker_moves_to_the_next_server_when_its_own_falls_silent() {
    let home = Home::new();
    let (first, port) = (home.server("").await, inferry_testkit::spare_port());
    let (first_url, second_url) = (first.url(), format!("nats://127.0.0.1:{port}"));
    let mut worker = home.worker(&format!("--nats {second_url},{second_url} --nats {first_url}"));
    worker.logged("worker=").await;

    let _second = NatsServer::start(Some(port), &[]).await.unwrap();
    inferry_testkit::signal(first.process_id().unwrap(), "STOP");
    worker.logged_times("NATS: connected", 2).await;
    in_time("an answer", home.ask(&format!("--nats {second_url}"))).await;
}

#[tokio::test]
async fn a_worker_outlasts_a_server_that_has_forgotten_it_for_a_while() {
    let home = Home::new();
    let port = inferry_testkit::spare_port();
    let server = NatsServer::start(Some(port), &["--auth", SECRET]).await.unwrap();
    let flags = format!("--nats {} --nats-token {SECRET}", server.url());
    let mut worker = home.worker(&flags);
    worker.logged("worker=").await;

    let server = inferry_testkit::restart(server, &["--auth", "another"]).await;
    worker.logged_times("authorization violation", 5).await;
    let _server = inferry_testkit::restart(server, &["--auth", SECRET]).await;
    worker.logged_times("NATS: connected", 2).await;
    in_time("an answer", home.ask(&flags)).await;
}
