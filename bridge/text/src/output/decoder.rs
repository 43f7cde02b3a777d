/// Tokens' bytes to valid UTF-8, as early as possible.
pub(super) struct Decoder {
    /// The start of a character whose other bytes are still to come.
    unfinished: Vec<u8>,
    drop_leading_space: bool,
}

impl Decoder {
    pub fn new(drop_leading_space: bool) -> Self {
        Self { unfinished: Vec::new(), drop_leading_space }
    }

    pub fn push(&mut self, mut bytes: &[u8], text: &mut String) {
        if bytes.is_empty() {
            return;
        }
        if std::mem::take(&mut self.drop_leading_space) {
            bytes = bytes.strip_prefix(b" ").unwrap_or(bytes);
        }
        if self.unfinished.is_empty()
            && let Ok(whole) = str::from_utf8(bytes)
        {
            return text.push_str(whole);
        }
        self.unfinished.extend_from_slice(bytes);

        let mut kept = 0;
        let mut chunks = self.unfinished.utf8_chunks().peekable();
        while let Some(chunk) = chunks.next() {
            text.push_str(chunk.valid());
            match str::from_utf8(chunk.invalid()) {
                Ok(_) => {}
                Err(cut) if cut.error_len().is_none() && chunks.peek().is_none() => {
                    kept = chunk.invalid().len();
                }
                Err(_) => text.push(char::REPLACEMENT_CHARACTER),
            }
        }
        self.unfinished.drain(..self.unfinished.len() - kept);
    }

    pub fn finish(&mut self, text: &mut String) {
        if !std::mem::take(&mut self.unfinished).is_empty() {
            text.push(char::REPLACEMENT_CHARACTER);
        }
    }
}
