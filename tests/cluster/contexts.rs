//! Contexts of the nats CLI.

use serde_json::{Value, json};

use crate::tls::{issue, tls_config};
use crate::*;

const LOGIN: &str = "authorization { user: ann, password: s3cret }";

/// As `nats context add` saves it, with every field present.
fn save(home: &Home, name: &str, fields: Value) {
    let mut context = json!({"description": "", "url": "", "socks_proxy": "", "token": "",
        "user": "", "password": "", "creds": "", "nkey": "", "cert": "", "key": "", "ca": "",
        "nsc": "", "jetstream_domain": "", "inbox_prefix": "", "user_jwt": "", "tls_first": false,
        "windows_cert_store": "", "windows_ca_certs_match": null});
    context.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
    home.write(&format!(".config/nats/context/{name}.json"), &context.to_string());
}

#[tokio::test]
async fn a_context_is_selected_or_named_and_its_paths_are_expanded() {
    let home = Home::new();
    issue(&home, "ca", &["server", "ann"]);
    let only_own_inbox = r#"authorization { users: [{user: ann, password: s3cret,
        permissions: {subscribe: {deny: "_INBOX.>"}}}] }"#;
    let config = format!("{only_own_inbox}\n{}", tls_config(&home, "verify: true"));
    let server = home.server(&config).await;
    let fields = json!({"url": format!("{0},{0}", server.url()), "user": "ann",
        "password": "file://~/password", "inbox_prefix": "_ANN",
        "ca": "~/ca.pem", "cert": "$HOME/ann.pem", "key": "${HOME}/ann.key"});
    save(&home, "prod", fields);
    home.write("password", "s3cret\n");

    home.write(".config/nats/context.txt", "prod\n");
    home.assert_serves("", SECRET).await;
    home.write(".config/nats/context.txt", "gone");
    home.assert_stops("", "gone.json").await;
    for flags in [
        "--nats-context prod",
        "NATS_CONTEXT=prod",
        "NATS_CONTEXT=gone --nats-context .config/nats/context/prod.json",
    ] {
        home.assert_serves(flags, SECRET).await;
    }
    home.assert_stops("XDG_CONFIG_HOME=xdg --nats-context prod", "xdg/nats/context/prod").await;
}

#[tokio::test]
async fn flags_beat_a_context_and_a_named_server_gets_nothing_of_the_selected_one() {
    let home = Home::new();
    let (server, other) = (home.server(LOGIN).await, home.server(LOGIN).await);
    let (url, port) = (server.url(), server.port());
    save(&home, "right", json!({"url": other.url(), "user": "ann", "password": "env://WORD"}));
    save(&home, "stale", json!({"url": url, "user": "ann", "password": "s3cret2"}));
    save(&home, "keyed", json!({"url": url, "creds": "gone.creds"}));
    for flags in [
        "--nats-context stale --nats-password s3cret",
        "--nats-context keyed --nats-user ann --nats-password s3cret",
        &format!("--nats-context keyed --nats ann:s3cret@127.0.0.1:{port}"),
    ] {
        home.assert_serves(flags, SECRET).await;
    }

    let mut worker = home.worker(&format!("WORD=s3cret --nats-context right --nats {url}"));
    worker.logged("worker=").await;
    let login = format!("--nats {url} --nats-user ann --nats-password s3cret");
    inferry_testkit::in_time("an answer", home.ask(&login)).await;

    home.write(".config/nats/context.txt", "right");
    home.assert_stops(&format!("WORD=s3cret --nats {url}"), "set credentials").await;
}

#[tokio::test]
async fn a_context_that_cannot_be_honoured_is_refused() {
    let home = Home::new();
    let server = home.server("").await;
    for (mut fields, advice) in [
        (json!({"nsc": "nsc://a/b/c"}), "`nsc` is not supported"),
        (json!({"user_jwt": SECRET}), "`user_jwt` is not supported"),
        (json!({"creds": "op://s3cret"}), "`creds` must not be"),
        (json!({"token": [SECRET]}), "`token` must be a string"),
        (json!({"token": "env://UNSET"}), "`token` refers to something that is missing"),
    ] {
        fields["url"] = server.url().into();
        save(&home, "odd", fields);
        home.assert_stops("--nats-context odd", advice).await;
    }
    home.write("broken.json", "\n\"s3cret\"");
    home.assert_stops("--nats-context broken.json", "mend its JSON at line 2").await;
}
