use base64::Engine as _;
use base64::engine::general_purpose::STANDARD;
use serde::{Deserialize, Serialize};

/// The `embedding` frame: one input's vector.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, schemars::JsonSchema)]
#[non_exhaustive]
pub struct Embedding {
    /// The input's position in the job.
    pub index: u32,
    /// In the job's `encoding_format`.
    pub embedding: Vector,
}

impl Embedding {
    /// The vector of the input at `index`.
    pub fn new(index: u32, embedding: Vector) -> Self {
        Self { index, embedding }
    }
}

/// How a job's vectors are written.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, schemars::JsonSchema,
)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum EncodingFormat {
    /// A list of numbers.
    #[default]
    Float,
    /// Little-endian 32-bit floats, in base64. It takes less than half the room.
    Base64,
}

/// A vector, in one of OpenAI's two forms.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, schemars::JsonSchema)]
#[serde(untagged, expecting = "expected a list of numbers, or a string of base64")]
#[non_exhaustive]
pub enum Vector {
    /// For [`EncodingFormat::Float`].
    Float(Vec<f32>),
    /// For [`EncodingFormat::Base64`].
    Base64(String),
}

impl Vector {
    /// These numbers, in this form.
    pub fn new(floats: Vec<f32>, format: EncodingFormat) -> Self {
        match format {
            EncodingFormat::Float => Self::Float(floats),
            EncodingFormat::Base64 => {
                let bytes: Vec<u8> = floats.into_iter().flat_map(f32::to_le_bytes).collect();
                Self::Base64(STANDARD.encode(bytes))
            }
        }
    }

    /// The numbers, however they were written. `None` for a string that holds none.
    pub fn into_floats(self) -> Option<Vec<f32>> {
        match self {
            Self::Float(floats) => Some(floats),
            Self::Base64(text) => match STANDARD.decode(text).ok()?.as_chunks() {
                (floats, []) => Some(floats.iter().copied().map(f32::from_le_bytes).collect()),
                _ => None,
            },
        }
    }
}
