use super::MAX_PADDING_BYTES;

pub(super) enum Match {
    No,
    /// The text ends before it tells.
    Maybe,
    /// The marker takes this many bytes.
    Yes(usize),
}

/// Text that means something to the scanner: one marker, or up to three that count only together.
/// Whitespace between its words is optional.
#[derive(Clone, Copy)]
pub(super) struct Marker(pub [&'static str; 3]);

impl Marker {
    pub fn first_byte(self) -> Option<u8> {
        self.words().next()?.bytes().next()
    }

    pub fn contains(self, piece: &[u8]) -> bool {
        str::from_utf8(piece).is_ok_and(|piece| self.0.iter().any(|part| part.contains(piece)))
    }

    pub fn at_start_of(self, text: &str) -> Match {
        let mut rest = text;
        for (at, word) in self.words().enumerate() {
            if at > 0 {
                let padding =
                    rest.bytes().take(MAX_PADDING_BYTES).take_while(u8::is_ascii_whitespace);
                rest = &rest[padding.count()..];
            }
            match rest.strip_prefix(word) {
                Some(after) => rest = after,
                None if word.starts_with(rest) => return Match::Maybe,
                None => return Match::No,
            }
        }
        Match::Yes(text.len() - rest.len())
    }

    fn words(self) -> impl Iterator<Item = &'static str> {
        self.0.into_iter().flat_map(str::split_ascii_whitespace)
    }
}
