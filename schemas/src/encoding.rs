use crate::{Frame, binary};

pub(crate) type Cause = Box<dyn std::error::Error + Send + Sync>;

/// How a reply's frames are written. A job's `Accept` header chooses.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Encoding {
    /// Compact JSON.
    #[default]
    Json,
    /// bincode 2, in its standard configuration.
    Bincode,
}

/// Bytes that are no frame.
#[derive(Debug, thiserror::Error)]
#[error("not a frame: {0}")]
pub struct DecodeError(Cause);

/// A frame that could not be written.
#[derive(Debug, thiserror::Error)]
#[error("can't encode a frame: {0}")]
pub struct EncodeError(Cause);

impl Encoding {
    /// The value of the `Accept` header that asks for this encoding.
    pub fn media_type(self) -> &'static str {
        match self {
            Self::Json => "application/json",
            Self::Bincode => "application/x-bincode",
        }
    }

    /// The first encoding that an `Accept` header lists, else JSON.
    pub fn from_accept(accept: &str) -> Self {
        let named = |entry: &str| {
            let media_type = entry.split(';').next()?.trim();
            [Self::Json, Self::Bincode]
                .into_iter()
                .find(|encoding| media_type.eq_ignore_ascii_case(encoding.media_type()))
        };
        accept.split(',').find_map(named).unwrap_or_default()
    }

    /// Writes one frame.
    ///
    /// # Errors
    /// If the serializer fails, which no frame of this version makes it do.
    pub fn encode(self, frame: &Frame) -> Result<Vec<u8>, EncodeError> {
        let mut bytes = Vec::new();
        self.encode_into(frame, &mut bytes).map(|()| bytes)
    }

    /// [`Self::encode`], to the end of a buffer.
    ///
    /// # Errors
    /// The same.
    pub fn encode_into(self, frame: &Frame, buffer: &mut Vec<u8>) -> Result<(), EncodeError> {
        match self {
            Self::Json => serde_json::to_writer(buffer, frame).map_err(Cause::from),
            Self::Bincode => binary::encode(frame, buffer),
        }
        .map_err(EncodeError)
    }

    /// Reads one frame.
    ///
    /// # Errors
    /// If `bytes` are not one whole frame in this encoding.
    pub fn decode(self, bytes: &[u8]) -> Result<Frame, DecodeError> {
        match self {
            Self::Json => serde_json::from_slice(bytes).map_err(Cause::from),
            Self::Bincode => binary::decode(bytes),
        }
        .map_err(DecodeError)
    }
}
