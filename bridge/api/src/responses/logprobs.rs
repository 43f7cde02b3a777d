//! Frames have a logprob for every token, and a response only for those of its text.

use inferry_schemas::Logprob;

/// The tokens whose text has not come yet, or never will.
#[derive(Default)]
pub(super) struct Unclaimed(Vec<Logprob>);

impl Unclaimed {
    pub fn extend(&mut self, entries: &[Logprob]) {
        self.0.extend_from_slice(entries);
    }

    pub fn clear(&mut self) {
        self.0.clear();
    }

    /// Takes the tokens that spell `text`, and drops the markers before them. If none spell it, as
    /// when a special token is hidden in its midst, it takes them all.
    pub fn claim(&mut self, text: &str) -> Vec<Logprob> {
        if self.0.is_empty() || text.is_empty() {
            return Vec::new();
        }
        let spelt = Vec::from_iter(self.0.iter().flat_map(|entry| &entry.bytes).copied());
        let start = match spelt.strip_suffix(text.as_bytes()) {
            Some(before) => Some(before.len()),
            None => memchr::memmem::find(&spelt, text.as_bytes()),
        };
        let Some(start) = start else { return std::mem::take(&mut self.0) };
        let (first, last) = (self.holder_of(start), self.holder_of(start + text.len() - 1));
        self.0.drain(..=last).skip(first).collect()
    }

    /// The position of the token that has this byte.
    fn holder_of(&self, byte: usize) -> usize {
        let mut end = 0;
        let holds = |entry: &Logprob| {
            end += entry.bytes.len();
            end > byte
        };
        self.0.iter().position(holds).unwrap_or_default()
    }
}

/// About how much memory they take.
pub(super) fn bytes(entries: &[Logprob]) -> usize {
    let of_entry = |entry: &Logprob| {
        let tops = entry.top_logprobs.iter().map(|top| size_of_val(top) + 2 * top.bytes.len());
        size_of_val(entry) + 2 * entry.bytes.len() + tops.sum::<usize>()
    };
    entries.iter().map(of_entry).sum()
}
