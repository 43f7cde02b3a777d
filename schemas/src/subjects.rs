use std::fmt::Write as _;
use std::str::FromStr;

use crate::{JobKind, Tenant, TokenizerQuery};

/// The names of a fleet's subjects. Those for callers lie under `<prefix>.v1`.
/// The default prefix is `llm`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Subjects {
    prefix: String,
}

/// A prefix that NATS would refuse or misread.
#[derive(Debug, thiserror::Error)]
#[error("{0:?} is no subject prefix: use letters, digits, `-` and `_`, in words joined by dots")]
pub struct InvalidPrefix(String);

impl Default for Subjects {
    fn default() -> Self {
        Self { prefix: "llm".to_owned() }
    }
}

impl FromStr for Subjects {
    type Err = InvalidPrefix;

    fn from_str(prefix: &str) -> Result<Self, InvalidPrefix> {
        let is_word_byte = |byte: u8| byte.is_ascii_alphanumeric() || b"-_".contains(&byte);
        if prefix.split('.').all(|word| !word.is_empty() && word.bytes().all(is_word_byte)) {
            Ok(Self { prefix: prefix.to_owned() })
        } else {
            Err(InvalidPrefix(prefix.to_owned()))
        }
    }
}

impl Subjects {
    /// The header that holds the secret of a worker's [own subject](Self::direct).
    pub const DIRECT_HEADER: &str = "Inferry-Direct";

    /// The prefix, without `.v1`.
    pub fn prefix(&self) -> &str {
        &self.prefix
    }

    /// Where jobs of this kind for this model go.
    pub fn job(&self, kind: JobKind, model: &str) -> String {
        format!("{}.v1.{}.{}", self.prefix, kind.as_str(), escape(model))
    }

    /// Where such jobs reach one worker, and not any of the queue group. It names its `secret` in the
    /// header [`Self::DIRECT_HEADER`] of each `start` frame, so only a caller that may send it jobs
    /// anyway knows it. No name is escaped to `%%`.
    pub fn direct(&self, kind: JobKind, model: &str, secret: &str) -> String {
        format!("{}.%%{}", self.job(kind, model), escape(secret))
    }

    /// Where operators ask every worker for `jobs`, a `cancel` or a `drain`. It lies outside
    /// `<prefix>.v1`, so that callers can be kept away.
    pub fn operator(&self, verb: &str) -> String {
        format!("{}.ops.v1.{verb}", self.prefix)
    }

    /// Where this model's tokenizer is asked.
    pub fn tokenizer(&self, query: TokenizerQuery, model: &str) -> String {
        format!("{}.v1.{}.{}", self.prefix, query.as_str(), escape(model))
    }

    /// Where one running job's control messages go.
    pub fn control(&self, worker: &str, secret: &str) -> String {
        format!("{}.v1.control.{worker}.{secret}", self.prefix)
    }

    /// Where the later parts of one large job go.
    pub fn upload(&self, worker: &str, secret: &str) -> String {
        format!("{}.v1.upload.{worker}.{secret}", self.prefix)
    }

    /// Where workers talk among themselves, about a model or to a worker. It lies outside
    /// `<prefix>.v1`, so that callers can be kept away.
    pub fn peer(&self, topic: &str, name: &str) -> String {
        format!("{}.peer.v1.{topic}.{}", self.prefix, escape(name))
    }

    /// Where every worker says which model it serves.
    pub fn models(&self) -> String {
        format!("{}.v1.models", self.prefix)
    }

    /// Where workers publish what a tenant has used of a model. The tenant is one token. It lies
    /// outside `<prefix>.v1`, so that callers can neither read nor forge it.
    pub fn usage(&self, tenant: &Tenant, model: &str) -> String {
        let tenant = escape(tenant.as_str()).replace('.', "%2E");
        format!("{}.usage.v1.{tenant}.{}", self.prefix, escape(model))
    }

    /// Where a batch's rows for this model are stored. It lies outside `<prefix>.v1`.
    pub fn batch_row(&self, batch: &str, model: &str) -> String {
        format!("{}.batch.v1.{batch}.row.{}", self.prefix, escape(model))
    }
}

fn escape(model: &str) -> String {
    let mut escaped = String::with_capacity(model.len());
    for (at, byte) in model.bytes().enumerate() {
        let is_plain = match byte {
            b'.' => at != 0 && at + 1 != model.len() && !escaped.ends_with('.'),
            b'*' | b'>' | b'%' => false,
            _ => byte.is_ascii_graphic(),
        };
        if is_plain {
            escaped.push(char::from(byte));
        } else {
            let _ = write!(escaped, "%{byte:02X}");
        }
    }
    escaped
}
