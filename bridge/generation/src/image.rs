use std::fmt;
use std::sync::Arc;

use base64::Engine as _;
use base64::engine::general_purpose::STANDARD;

/// A picture's file. The prompt has one placeholder for it, which the engine expands.
#[derive(Clone, PartialEq, Eq)]
pub struct Image {
    /// As its bytes show, whatever the caller has called it.
    pub media_type: &'static str,
    pub bytes: Arc<[u8]>,
    /// Tells it from other images, for affinity. No engine gets this as a cache key.
    pub hash: u64,
    /// Its placeholder's, in the prompt.
    pub position: usize,
}

impl Image {
    pub fn data_url(&self) -> String {
        let mut url = format!("data:{};base64,", self.media_type);
        STANDARD.encode_string(&self.bytes, &mut url);
        url
    }
}

impl fmt::Debug for Image {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "{} bytes of {}", self.bytes.len(), self.media_type)
    }
}
