//! Tells that a long text can't fit, without tokenizing all of it.

use super::Tokenizer;

/// Few texts that fit have more bytes than this for each token of room, so few are read twice.
const USUAL_BYTES_PER_TOKEN: usize = 8;
const SLICE_BYTES: usize = 64 << 10;
/// More than a cut adds, by going through a word or an added token.
const TOKENS_PER_CUT: usize = 32;

impl Tokenizer {
    /// Whether the start of `text` alone has more than `most` tokens. If not, what is unread is no
    /// longer than a text that fits, and only [`Self::encode`] can tell.
    ///
    /// It counts in slices, which suits any tokenizer, and a text that is one endless word.
    pub fn is_far_over(&self, mut text: &str, most: usize) -> bool {
        let mut count = 0;
        while count <= most && text.len() > SLICE_BYTES.max(most * USUAL_BYTES_PER_TOKEN) {
            let (slice, rest) = text.split_at(text.floor_char_boundary(SLICE_BYTES));
            count += self.encode(slice).map_or(0, |ids| ids.len().saturating_sub(TOKENS_PER_CUT));
            text = rest;
        }
        count > most
    }
}
