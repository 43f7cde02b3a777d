//! The wire format of inferry: the [`Job`] that a caller publishes, the [`Frame`]s that answer it,
//! and the [`Subjects`] that carry both.
//!
//! The protocol only grows. Readers ignore fields and frame types that they don't know, and every
//! public type is `#[non_exhaustive]`: start from a constructor or `default()`, then set fields.
//!
//! ```
//! use inferry_schemas::{Encoding, Event, Job, Message};
//!
//! let mut job = Job::chat([Message::user("What is the capital of France?")]);
//! job.max_tokens = Some(20);
//!
//! let frame = Encoding::Json.decode(br#"{"type":"delta","seq":1,"index":0,"text":"Paris"}"#)?;
//! assert!(matches!(frame.event, Event::Delta(delta) if delta.text == "Paris"));
//! # Ok::<(), inferry_schemas::DecodeError>(())
//! ```

#![warn(missing_docs)]

mod answer;
mod binary;
mod bundle;
mod constraint;
mod control;
mod embedding;
mod encoding;
mod error;
mod frame;
mod job;
mod message;
mod parse;
mod part;
mod prompt;
mod subjects;
mod tenant;
pub mod timing;
mod token;
mod tokenize;
mod trace;

pub use answer::{Answer, Choice, Fold};
pub use bundle::Bundle;
pub use constraint::{JsonSchema, NamedSchema, ResponseFormat, StructuredOutputs};
pub use control::{Control, ServedModel};
pub use embedding::{Embedding, EncodingFormat, Vector};
pub use encoding::{DecodeError, EncodeError, Encoding};
pub use error::{ErrorKind, JobError};
pub use frame::{
    Delta, Done, Event, FinishReason, Frame, FunctionPiece, MatchedStop, Ping, PromptEcho, Start,
    ToolCallPiece, Usage,
};
pub use job::{Job, JobKind, Logprobs, Prompt, PromptItem, Resumed, Stop};
pub use message::{Content, ContentPart, ImageUrl, Message};
pub use part::{Part, max_body_bytes, max_part_bytes};
pub use subjects::{InvalidPrefix, Subjects};
pub use tenant::{InvalidTenant, Tenant};
pub use token::{Logprob, TopLogprob};
pub use tokenize::{Detokenize, Detokenized, Tokenize, TokenizerInfo, TokenizerQuery, Tokens};
pub use trace::TraceContext;
