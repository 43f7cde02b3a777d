use sha2::{Digest, Sha256};

const ALPHABET: &[u8] = b"0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz";

/// Names a job's tool calls, so that any worker gives the same call the same id.
pub(crate) struct CallIds {
    pub job_id: String,
    /// Nine letters and digits, which is all that Mistral's templates take back.
    pub short: bool,
}

/// Nine letters and digits that follow from `text`.
pub(crate) fn short_id(text: &str) -> String {
    CallIds { job_id: text.to_owned(), short: true }.of(0, 0)
}

impl CallIds {
    pub(super) fn of(&self, choice: u32, position: u32) -> String {
        let hash = Sha256::new()
            .chain_update(choice.to_le_bytes())
            .chain_update(position.to_le_bytes())
            .chain_update(&self.job_id)
            .finalize();
        let (prefix, length) = if self.short { ("", 9) } else { ("call_", 24) };
        let spell = |byte: &u8| char::from(ALPHABET[usize::from(*byte) % ALPHABET.len()]);
        prefix.chars().chain(hash.iter().take(length).map(spell)).collect()
    }
}
