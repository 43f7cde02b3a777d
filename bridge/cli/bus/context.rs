//! Reads the contexts that `nats context add` saves.

use std::path::PathBuf;

use anyhow::{Context as _, anyhow, bail, ensure};
use inferry_store::ApiPrefix;
use serde_json::{Map, Value};

use super::access::Access;

/// Leaving any of these out would connect as someone else, or by another way.
const UNSUPPORTED: [&str; 5] =
    ["nsc", "socks_proxy", "user_jwt", "user_seed", "windows_cert_store"];
/// The nats CLI would run a program for these, or decode them.
const UNSUPPORTED_SCHEMES: [&str; 3] = ["nsc://", "op://", "data:"];

#[derive(Default)]
pub struct Context {
    pub url: Option<String>,
    pub access: Access,
    pub jetstream: Option<ApiPrefix>,
}

/// The name of the context that the nats CLI would use.
pub fn selected() -> Option<String> {
    let saved = || std::fs::read_to_string(folder()?.join("context.txt")).ok();
    let name = variable("NATS_CONTEXT").or_else(saved)?.trim().to_owned();
    (!name.is_empty()).then_some(name)
}

impl Context {
    pub fn load(name: &str) -> anyhow::Result<Self> {
        let path = if name.contains('/') || name.ends_with(".json") {
            PathBuf::from(name)
        } else {
            let folder = folder().context("set HOME or XDG_CONFIG_HOME to use a NATS context")?;
            folder.join("context").join(format!("{name}.json"))
        };
        let text = std::fs::read_to_string(&path).with_context(|| {
            format!(
                "set --nats, or --nats-context to one of `nats context ls`: can't read {path:?}"
            )
        })?;
        Self::parse(&text).with_context(|| format!("can't use the NATS context {path:?}"))
    }

    fn parse(text: &str) -> anyhow::Result<Self> {
        // The parser's own message may quote a secret.
        let fields: Map<String, Value> = serde_json::from_str(text)
            .map_err(|error| anyhow!("mend its JSON at line {}", error.line()))?;
        let plain = |name: &str| match fields.get(name) {
            None | Some(Value::Null) => Ok(None),
            Some(Value::String(value)) => Ok(Some(value.clone()).filter(|value| !value.is_empty())),
            Some(_) => Err(anyhow!("its `{name}` must be a string")),
        };
        for name in UNSUPPORTED {
            ensure!(plain(name)?.is_none(), "its `{name}` is not supported, so set --nats");
        }
        let local = |name| match plain(name)? {
            Some(value) if UNSUPPORTED_SCHEMES.iter().any(|scheme| value.starts_with(scheme)) => {
                bail!("its `{name}` must not be an nsc://, op:// or data: reference")
            }
            value => Ok(value),
        };
        let path = |name| anyhow::Ok(local(name)?.as_deref().map(expand));
        let secret = |name| {
            let value = local(name)?.map(resolve).transpose();
            value.with_context(|| format!("its `{name}` refers to something that is missing"))
        };
        let access = Access {
            creds: path("creds")?,
            nkey: path("nkey")?,
            user: plain("user")?,
            password: secret("password")?,
            token: secret("token")?,
            ca: path("ca")?,
            cert: path("cert")?,
            key: path("key")?,
            tls_first: fields.get("tls_first") == Some(&Value::Bool(true)),
            inbox_prefix: plain("inbox_prefix")?,
        };
        let domain = plain("jetstream_domain")?.map(|domain| ApiPrefix::of_domain(&domain));
        let jetstream = plain("jetstream_api_prefix")?.map(|prefix| prefix.parse()).or(domain);
        let jetstream =
            jetstream.transpose().map_err(|problem| anyhow!("for JetStream, {problem}"))?;
        Ok(Self { url: plain("url")?, access, jetstream })
    }
}

/// The same on every system, macOS too.
fn folder() -> Option<PathBuf> {
    let home = || Some(std::env::home_dir()?.join(".config"));
    Some(variable("XDG_CONFIG_HOME").map(PathBuf::from).or_else(home)?.join("nats"))
}

fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

fn resolve(secret: String) -> anyhow::Result<String> {
    match secret.split_once("://") {
        Some(("env", name)) => variable(name).context("set the variable"),
        Some(("file", _)) => Ok(std::fs::read_to_string(expand(&secret))?.trim_end().to_owned()),
        _ => Ok(secret),
    }
}

/// Fills in `~`, `$NAME` and `${NAME}`.
fn expand(path: &str) -> PathBuf {
    let mut pieces = path.strip_prefix("file://").unwrap_or(path).split('$');
    let mut expanded = pieces.next().unwrap_or_default().to_owned();
    for piece in pieces {
        let end = piece.find(|c: char| !c.is_ascii_alphanumeric() && c != '_');
        let braced = piece.strip_prefix('{').and_then(|piece| piece.split_once('}'));
        let (name, rest) = braced.unwrap_or(piece.split_at(end.unwrap_or(piece.len())));
        let value = if name.is_empty() { Some("$".to_owned()) } else { variable(name) };
        expanded.extend([value.as_deref().unwrap_or_default(), rest]);
    }
    match (expanded.strip_prefix("~/"), std::env::home_dir()) {
        (Some(rest), Some(home)) => home.join(rest),
        _ => expanded.into(),
    }
}
