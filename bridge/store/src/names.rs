//! Every subject, stream and consumer name of the format.

use std::str::FromStr;
use std::sync::Arc;

use sha2::{Digest, Sha256};

use crate::{Batch, Row, Store, hex};

const MAX_ID_BYTES: usize = 64;

/// A batch's name, which is one token of its subjects.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct BatchId(String);

impl FromStr for BatchId {
    type Err = String;

    fn from_str(id: &str) -> Result<Self, String> {
        let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"-_".contains(&byte);
        if (1..=MAX_ID_BYTES).contains(&id.len()) && id.bytes().all(is_allowed) {
            Ok(Self(id.to_owned()))
        } else {
            Err(format!("a batch's id has 1 to {MAX_ID_BYTES} letters, digits, `-` and `_`"))
        }
    }
}

impl BatchId {
    /// The same input under the same `name` is the same batch, from any machine.
    pub fn of(input_digest: &str, name: &[u8]) -> Self {
        Self(format!("{input_digest:.12}-{:.8}", hex(&Sha256::digest(name))))
    }

    /// The stream of uploaded files is kept as a batch is, under a name that no batch can have.
    pub(crate) fn of_files() -> Self {
        Self("~files".to_owned())
    }

    pub fn is_of(&self, input_digest: &str) -> bool {
        self.0.starts_with(&format!("{input_digest:.12}-"))
    }
}

impl std::fmt::Display for BatchId {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        formatter.pad(&self.0)
    }
}

/// Where JetStream's API is: its own, a domain's, or one that is imported from another account.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ApiPrefix(Arc<str>);

impl ApiPrefix {
    pub fn of_domain(domain: &str) -> Result<Self, &'static str> {
        let prefix = format!("$JS.{domain}.API").parse().ok().filter(|_| !domain.contains('.'));
        prefix.ok_or("a domain is one word, with no dot, wildcard or space")
    }
}

impl Default for ApiPrefix {
    fn default() -> Self {
        Self("$JS.API".into())
    }
}

impl FromStr for ApiPrefix {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let prefix = text.strip_suffix(".>").or(text.strip_suffix('.')).unwrap_or(text);
        let is_allowed = |c: char| !c.is_whitespace() && !c.is_control() && !"*>".contains(c);
        match prefix.split('.').all(|word| !word.is_empty() && word.chars().all(is_allowed)) {
            true => Ok(Self(prefix.into())),
            false => Err("a prefix is a subject with no wildcard, such as JS.fleet.API"),
        }
    }
}

impl std::fmt::Display for ApiPrefix {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        formatter.pad(&self.0)
    }
}

impl Store {
    /// Outside `<prefix>.v1.>`, which other accounts may reach. Both formats lie here, so that a
    /// server's permissions cover both.
    pub(crate) fn subject(&self, rest: impl std::fmt::Display) -> String {
        format!("{}.batch.v1.{rest}", self.subjects.prefix())
    }

    /// `~` is in no prefix and no id, so two fleets never share a name.
    pub(crate) fn stream_name(&self, id: &BatchId) -> String {
        format!("inferry~{}~{id}", self.subjects.prefix().replace('.', "~"))
    }

    /// The batch whose stream has this subject.
    pub(crate) fn id_in(&self, stream_subject: &str) -> Option<BatchId> {
        stream_subject.strip_prefix(&self.subject(""))?.strip_suffix(".>")?.parse().ok()
    }
}

impl Batch {
    pub(crate) fn subject(&self, kind: &str, rest: impl std::fmt::Display) -> String {
        self.store.subject(format_args!("{}.{kind}.{rest}", self.id))
    }

    pub(crate) fn row_subject(&self, model: &str) -> String {
        self.store.subjects.batch_row(&self.id.0, model)
    }

    /// A later round may begin while the rest of a block is still in the last, so blocks keep them apart.
    pub(crate) fn result_subject(&self, Row { number, round, .. }: Row) -> String {
        match (self.version, round) {
            (1, _) | (_, 0) => self.subject("result", number),
            _ => self.subject("result", format_args!("{number}.{round}")),
        }
    }

    pub(crate) fn part_subject(&self, hash: &str, index: usize) -> String {
        self.subject("part", format_args!("{hash}.{index}"))
    }

    pub(crate) fn tries_subject(&self, row: u64, round: u32) -> String {
        self.subject("tries", format_args!("{row}.{round}"))
    }

    pub(crate) fn snapshot_subject(&self) -> String {
        self.subject("note", "ledger")
    }

    /// What follows the batch's id in `subject`: the message's kind, and the rest.
    pub(crate) fn kind_of<'a>(&self, subject: &'a str) -> Option<(&'a str, &'a str)> {
        let tokens_before = self.store.subjects.prefix().split('.').count() + 3;
        subject.splitn(tokens_before + 1, '.').nth(tokens_before)?.split_once('.')
    }
}

/// A consumer's name can't hold a model's dots and slashes.
pub(crate) fn consumer_name(model: &str) -> String {
    format!("model-{:.16}", hex(&Sha256::digest(model)))
}
