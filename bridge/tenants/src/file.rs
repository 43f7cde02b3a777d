//! Reads a policy file.

use std::collections::{BTreeMap, HashMap};
use std::io::Read;
use std::num::{NonZeroU32, NonZeroU64};
use std::ops::{Range, RangeInclusive};
use std::path::Path;
use std::str::FromStr;

use encoding_rs_io::DecodeReaderBytesBuilder;
use globset::Glob;
use inferry_schemas::Tenant;
use serde::Deserialize;
use toml::Spanned;

use crate::{KeyHash, Policy, Rules};

/// About 20,000 tenants with a key each.
const MAX_BYTES: usize = 4 << 20;
const WEIGHTS: RangeInclusive<f64> = 0.001..=1_000_000.0;
/// serde's words for what it wanted, and an operator's.
const PLAIN_WORDS: [(&str, &str); 6] = [
    ("unknown field", "unknown key"),
    ("a nonzero u32", "a whole number above 0"),
    ("a nonzero u64", "a whole number above 0"),
    ("f64", "a number"),
    ("a sequence", "a list in [brackets]"),
    ("a map", "tables such as [tenants.NAME]"),
];

#[derive(Debug, thiserror::Error)]
pub enum PolicyError {
    #[error(transparent)]
    Read(#[from] std::io::Error),
    #[error("a policy may have {} MiB at most", MAX_BYTES >> 20)]
    TooLarge,
    #[error("line {line}: {problem}")]
    Invalid { line: usize, problem: String },
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct File {
    #[serde(default)]
    tenants: BTreeMap<Tenant, Table>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "a table such as [tenants.NAME]")]
struct Table {
    weight: Option<Spanned<f64>>,
    max_concurrency: Option<NonZeroU32>,
    tokens_per_minute: Option<NonZeroU64>,
    models: Option<Vec<Spanned<String>>>,
    #[serde(default)]
    cache_salt: bool,
    #[serde(default)]
    key_sha256: Vec<Spanned<String>>,
}

/// Where in the text, and what is wrong there.
type Fault = (Range<usize>, String);

impl Policy {
    pub fn read(path: &Path) -> Result<Self, PolicyError> {
        let decoder =
            DecodeReaderBytesBuilder::new().strip_bom(true).build(std::fs::File::open(path)?);
        let mut bytes = Vec::new();
        if decoder.take(MAX_BYTES as u64 + 1).read_to_end(&mut bytes)? > MAX_BYTES {
            return Err(PolicyError::TooLarge);
        }
        let bad = |error: std::str::Utf8Error| {
            invalid(&bytes, error.valid_up_to(), "save the file as UTF-8".into())
        };
        str::from_utf8(&bytes).map_err(bad)?.parse()
    }
}

impl FromStr for Policy {
    type Err = PolicyError;

    fn from_str(text: &str) -> Result<Self, PolicyError> {
        parse(text).map_err(|(span, problem)| invalid(text.as_bytes(), span.start, problem))
    }
}

fn invalid(text: &[u8], at: usize, problem: String) -> PolicyError {
    let line = 1 + text.iter().take(at).filter(|&&byte| byte == b'\n').count();
    PolicyError::Invalid { line, problem }
}

fn parse(text: &str) -> Result<Policy, Fault> {
    let file: File = toml::from_str(text).map_err(|error| {
        // A string in the wrong place may be a key, and this goes to a log.
        let unquoted = Vec::from_iter(error.message().split('"').step_by(2)).join("\"…\"");
        let plain = PLAIN_WORDS.iter().fold(unquoted, |text, (from, to)| text.replace(from, to));
        (error.span().unwrap_or_default(), plain)
    })?;
    let (mut policy, mut keys) = (Policy::default(), Vec::new());
    for (tenant, table) in file.tenants {
        let rules = rules(&table)?;
        keys.extend(table.key_sha256.into_iter().map(|key| (key, tenant.clone())));
        match tenant.is_default() {
            true => policy.unlisted = rules,
            false => drop(policy.listed.insert(tenant, rules)),
        }
    }
    // In the file's order, so that the later of two lines is at fault.
    keys.sort_by_key(|(key, _)| key.span().start);
    let mut owners = HashMap::new();
    for (key, tenant) in keys {
        let advice =
            "key_sha256 holds hashes of 64 hex digits, and not keys: `inferry key` makes both";
        let hash = KeyHash::from_hex(key.get_ref().trim()).ok_or((key.span(), advice.into()))?;
        if hash == KeyHash::of("") {
            return Err((key.span(), "this is the hash of an empty key".into()));
        } else if let Some(other) = owners.insert(hash, tenant.clone()).filter(|it| *it != tenant) {
            let (tenant, other) = (tenant.as_str(), other.as_str());
            return Err((key.span(), format!("this key of {tenant:?} is also a key of {other:?}")));
        }
    }
    Ok(Policy { keys: owners.into_iter().collect(), ..policy })
}

fn rules(table: &Table) -> Result<Rules, Fault> {
    let &Table { ref weight, max_concurrency, tokens_per_minute, ref models, cache_salt, .. } =
        table;
    if let Some(weight) = weight.as_ref().filter(|it| !WEIGHTS.contains(it.get_ref())) {
        let problem = format!("a weight is from {} to {}", WEIGHTS.start(), WEIGHTS.end());
        return Err((weight.span(), problem));
    }
    let compile = |pattern: &Spanned<String>| match Glob::new(pattern.get_ref()) {
        Ok(glob) => Ok(glob.compile_matcher()),
        Err(error) => Err((pattern.span(), format!("a model's pattern: {}", error.kind()))),
    };
    Ok(Rules {
        weight: weight.as_ref().map_or(1.0, |weight| *weight.get_ref()),
        models: models.as_ref().map(|it| it.iter().map(compile).collect()).transpose()?,
        max_concurrency,
        tokens_per_minute,
        cache_salt,
    })
}
