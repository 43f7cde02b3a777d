/// The bytes that some strings start with, modulo 128. Most text has none, and skips the search.
#[derive(Clone, Copy, Default)]
pub(crate) struct FirstBytes(u128);

impl FirstBytes {
    pub fn with(self, byte: u8) -> Self {
        Self(self.0 | 1 << (byte % 128))
    }

    pub fn may_hold(self, byte: u8) -> bool {
        self.0 & 1 << (byte % 128) != 0
    }
}
