//! TLS and mutual TLS.

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};

use crate::*;

/// Writes `AUTHORITY.pem`, and `NAME.pem` and `NAME.key` for 127.0.0.1 that it has signed.
pub fn issue(home: &Home, authority: &str, names: &[&str]) {
    let mut params = CertificateParams::default();
    params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    params.distinguished_name.push(DnType::CommonName, authority);
    let issuer = CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap();
    home.write(&format!("{authority}.pem"), &issuer.pem());
    for name in names {
        let (params, key) = (CertificateParams::new(["127.0.0.1".into()]), KeyPair::generate());
        let (params, key) = (params.unwrap(), key.unwrap());
        home.write(&format!("{name}.pem"), &params.signed_by(&key, &issuer).unwrap().pem());
        home.write(&format!("{name}.key"), &key.serialize_pem());
    }
}

/// Needs the files of `issue(home, "ca", &["server"])`.
pub fn tls_config(home: &Home, more: &str) -> String {
    let [cert, key, ca] =
        ["server.pem", "server.key", "ca.pem"].map(|name| home.folder.path().join(name));
    format!(
        "tls {{ cert_file: {cert:?}, key_file: {key:?}, ca_file: {ca:?}, timeout: 30, {more} }}"
    )
}

#[tokio::test]
async fn a_server_is_verified() {
    let home = Home::new();
    issue(&home, "ca", &["server"]);
    issue(&home, "other", &[]);
    let (server, plain) = (home.server(&tls_config(&home, "")).await, home.server("").await);
    let (url, port) = (server.url(), server.port());

    home.assert_serves(&format!("--nats tls://127.0.0.1:{port} --nats-ca ca.pem"), SECRET).await;
    for (flags, advice) in [
        (format!("--nats {url}"), "set --nats-ca"),
        (format!("--nats {url} --nats-ca other.pem"), "set --nats-ca"),
        (format!("--nats {url} --nats-ca ca.pem --nats-tls-first"), "leave out --nats-tls-first"),
        (format!("--nats {} --nats-ca ca.pem", plain.url()), "offers no TLS"),
        (format!("--nats tls://127.0.0.1:{}", plain.port()), "offers no TLS"),
    ] {
        home.assert_stops(&flags, advice).await;
    }
}

#[tokio::test]
async fn a_client_is_verified() {
    let home = Home::new();
    issue(&home, "ca", &["server", "ann"]);
    issue(&home, "other", &["bob"]);
    let server = home.server(&tls_config(&home, "verify: true")).await;
    let nats = format!("--nats {} --nats-ca ca.pem", server.url());

    let key = std::fs::read_to_string(home.folder.path().join("ann.key")).unwrap();
    let flags = format!("{nats} --nats-cert ann.pem --nats-key ann.key");
    home.assert_serves(&flags, key.lines().nth(1).unwrap()).await;
    for (flags, advice) in [
        ("", "a client certificate that it trusts"),
        ("--nats-cert bob.pem --nats-key bob.key", "a client certificate that it trusts"),
        ("--nats-cert ann.pem --nats-key bob.key", "that --nats-key is --nats-cert's"),
        ("--nats-cert ann.pem --nats-key ann.pem", "holds a PEM key"),
    ] {
        home.assert_stops(&format!("{nats} {flags}"), advice).await;
    }
}

#[tokio::test]
async fn the_handshake_comes_first_on_a_server_that_can() {
    let home = Home::new();
    issue(&home, "ca", &["server"]);
    let config = home.write("nats.conf", &tls_config(&home, "handshake_first: true"));
    match NatsServer::start(None, &["--config", &config]).await {
        Ok(server) => {
            let nats = format!("--nats {} --nats-ca ca.pem", server.url());
            home.assert_serves(&format!("{nats} --nats-tls-first"), SECRET).await;
            home.worker(&nats).logged("needs --nats-tls-first").await;
        }
        // It came with nats-server 2.10.4.
        Err(error) => assert!(error.to_string().contains("unknown field"), "{error}"),
    }
}
