//! Policy files as people write them, and what a process shares among tenants.

#![cfg(test)]

use std::sync::Arc;

use inferry_schemas::Tenant;
use inferry_tenants::{Budget, KeyHash, Policy, Threads};

fn tenant(name: &str) -> Tenant {
    name.parse().unwrap()
}

fn example() -> String {
    let (one, two) = (KeyHash::of("one"), KeyHash::of("two").to_string().to_uppercase());
    format!(
        r#"[tenants.search]
weight = 4 # of the slots
max_concurrency = 64
tokens_per_minute = 2_000_000
models = ["acme/*", "tiny"]
key_sha256 = ["{one}"]

[tenants."équipe 2"]
weight = 0.5
key_sha256 = ["{two}"]

[tenants.default]
max_concurrency = 2
"#
    )
}

#[test]
fn a_tenant_has_its_own_rules_or_else_those_of_default() {
    let policy: Policy = example().parse().unwrap();
    let rules = ["search", "équipe 2", "default", "stranger"].map(|name| {
        let rules = policy.rules(&tenant(name));
        (rules.weight, rules.max_concurrency.map(u32::from))
    });
    assert_eq!(rules, [(4.0, Some(64)), (0.5, None), (1.0, Some(2)), (1.0, Some(2))]);
    let allowed = ["acme/big", "acme/a/b", "tiny", "tiny2", "Acme/big", "acme"]
        .map(|model| policy.check_model(&tenant("search"), model).is_ok());
    assert_eq!(allowed, [true, true, true, false, false, false]);
    let owners =
        ["one", "two", "three"].map(|key| policy.keys.tenant_of(KeyHash::of(key)).cloned());
    assert_eq!(owners, [Some(tenant("search")), Some(tenant("équipe 2")), None]);
}

#[test]
fn a_bad_policy_is_refused_with_its_line_and_without_its_secrets() {
    let key = KeyHash::of("one");
    let shared =
        format!("[tenants.b]\nkey_sha256 = ['{key}']\n[tenants.a]\nkey_sha256 = [\n'{key}']");
    let empty = format!("[tenants.a]\nkey_sha256 = ['{}']", KeyHash::of(""));
    let cases = [
        ("[tenants.a]\n\nwieght = 2", "line 3: unknown key `wieght`"),
        ("\n[tenant.a]", "line 2: unknown key `tenant`"),
        ("[tenants.a]\nweight = 0", "line 2: a weight is from 0.001"),
        ("[tenants.a]\nweight = nan", "line 2: a weight is from 0.001"),
        ("[tenants.a]\nweight = '4'", "expected a number"),
        (
            "[tenants.a]\nmax_concurrency = 0",
            "line 2: invalid value: integer `0`, expected a whole",
        ),
        ("[tenants.a]\ntokens_per_minute = -1", "line 2: invalid value"),
        ("[tenants.a]\ntokens_per_minute = 2,000", "line 2: "),
        ("[tenants.a]\nmodels = ['[']", "line 2: a model's pattern"),
        ("[tenants.a]\nkey_sha256 = ['sk-secret']", "line 2: key_sha256 holds hashes"),
        ("[tenants.a]\nkey_sha256 = 'sk-secret'", "expected a list in [brackets]"),
        ("[tenants.a]\n[tenants.a]", "line 2: duplicate key"),
        ("[tenants]\nweight = 1", "line 2: invalid type: integer `1`, expected a table"),
        ("\n[tenants.\"a\\nb\"]", "line 2: a tenant's name has"),
        (&shared, "line 5: this key of \"a\" is also a key of \"b\""),
        (&empty, "line 2: this is the hash of an empty key"),
    ];
    for (text, expected) in cases {
        let message = text.parse::<Policy>().unwrap_err().to_string();
        assert!(message.contains(expected) && !message.contains("secret"), "{text}: {message}");
    }
}

#[test]
fn the_digest_names_the_rules_however_the_file_was_saved() {
    let (text, file) = (example(), tempfile::NamedTempFile::new().unwrap());
    let digest = |bytes: &[u8]| {
        std::fs::write(&file, bytes).unwrap();
        Policy::read(file.path()).map(|policy| policy.digest()).map_err(|it| it.to_string())
    };
    let marked = format!("\u{feff}{}", text.replace('\n', "\r\n"));
    let utf16 = Vec::from_iter(marked.encode_utf16().flat_map(u16::to_le_bytes));
    let clean = digest(text.as_bytes()).unwrap();
    for same in [marked.as_bytes(), &utf16, text.replace("= 4 #", "= 4.0 ##").as_bytes()] {
        assert_eq!(digest(same).unwrap(), clean);
    }
    assert_ne!(digest(text.replace("= 64", "= 65").as_bytes()).unwrap(), clean);
    assert_eq!(digest(b"").unwrap(), Policy::default().digest());
    assert_eq!(digest(b"\n# caf\xe9").unwrap_err(), "line 2: save the file as UTF-8");
}

#[test]
fn tenants_that_take_all_the_memory_they_can_leave_some_for_the_next() {
    let budget = Budget::new(1000);
    let fill = |name| Vec::from_iter(std::iter::from_fn(|| budget.take(&tenant(name), 10)));
    let shares = ["a", "b", "c"].map(fill);
    assert_eq!(shares.each_ref().map(Vec::len), [100, 50, 25]);
    drop(shares);
    assert_eq!((budget.used(), fill("c").len()), (0, 100));
    assert!(budget.take(&tenant("a"), usize::MAX).is_none());
}

#[tokio::test]
async fn a_tenant_gets_a_thread_while_another_holds_all_that_it_may() {
    let (threads, gate) = (Arc::new(Threads::new(2)), Arc::new(tokio::sync::RwLock::new(true)));
    let (closed, mut flood) = (gate.write().await, tokio::task::JoinSet::new());
    for _ in 0..20 {
        let (threads, gate) = (Arc::clone(&threads), Arc::clone(&gate));
        let work = move || Ok(*gate.blocking_read());
        flood.spawn(async move { threads.run(&tenant("flood"), work).await });
    }
    tokio::task::yield_now().await;
    assert_eq!(threads.run(&tenant("light"), || Ok(7)).await, Ok(7));
    drop(closed);
    assert_eq!(flood.join_all().await, vec![Ok(true); 20]);
}
