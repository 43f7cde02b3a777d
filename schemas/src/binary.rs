//! Frames in bincode.
//!
//! bincode has no field names, so these wire types are frozen: never add, drop or move a field or
//! a variant. A frame that they can't hold travels as [`WireFrame::Json`]. The conversions name
//! every public field, so a new one fails to compile until it is routed there.

use bincode::{Decode, Encode};

use crate::encoding::Cause;
use crate::{
    Answer, Choice, Delta, Done, Event, FinishReason, Frame, FunctionPiece, JobError, Logprob,
    MatchedStop, Ping, PromptEcho, Start, ToolCallPiece, TopLogprob, Usage,
};

/// The most memory that a frame's length prefixes may claim.
const MAX_DECODED_BYTES: usize = 512 << 20;

pub(crate) fn encode(frame: &Frame, buffer: &mut Vec<u8>) -> Result<(), Cause> {
    let wire = match typed(frame) {
        Some(wire) => wire,
        None => WireFrame::Json(serde_json::to_vec(frame)?),
    };
    bincode::encode_into_std_write(wire, buffer, bincode::config::standard())?;
    Ok(())
}

pub(crate) fn decode(bytes: &[u8]) -> Result<Frame, Cause> {
    let config = bincode::config::standard().with_limit::<MAX_DECODED_BYTES>();
    let (wire, read) = bincode::decode_from_slice(bytes, config)?;
    if read != bytes.len() {
        return Err(format!("{} bytes follow the frame", bytes.len() - read).into());
    }
    Ok(match wire {
        WireFrame::Json(json) => serde_json::from_slice(&json)?,
        WireFrame::Start(seq, body) => Frame::new(seq, Event::Start(body.thaw())),
        WireFrame::Prompt(seq, body) => Frame::new(seq, Event::Prompt(body.thaw())),
        WireFrame::Delta(seq, body) => Frame::new(seq, Event::Delta(body.thaw())),
        WireFrame::Ping(seq, body) => Frame::new(seq, Event::Ping(body.thaw())),
        WireFrame::Done(seq, body) => Frame::new(seq, Event::Done(body.thaw())),
        WireFrame::Error(seq, body) => Frame::new(seq, Event::Error(body.thaw())),
        WireFrame::Result(seq, body) => Frame::new(seq, Event::Result(body.thaw())),
    })
}

fn typed(&Frame { seq, ref event }: &Frame) -> Option<WireFrame> {
    Some(match event {
        Event::Start(body) => WireFrame::Start(seq, Wire::freeze(body)?),
        Event::Prompt(body) => WireFrame::Prompt(seq, Wire::freeze(body)?),
        Event::Delta(body) => WireFrame::Delta(seq, Wire::freeze(body)?),
        Event::Ping(body) => WireFrame::Ping(seq, Wire::freeze(body)?),
        Event::Done(body) => WireFrame::Done(seq, Wire::freeze(body)?),
        Event::Error(body) => WireFrame::Error(seq, Wire::freeze(body)?),
        Event::Result(body) => WireFrame::Result(seq, Wire::freeze(body)?),
        Event::Embedding(_) | Event::Unknown => return None,
    })
}

#[derive(Encode, Decode)]
enum WireFrame {
    Json(Vec<u8>),
    Start(u64, WireStart),
    Prompt(u64, WirePrompt),
    Delta(u64, WireDelta),
    Ping(u64, WirePing),
    Done(u64, WireDone),
    Error(u64, WireError),
    Result(u64, WireAnswer),
}

/// The frozen twin of a public type.
trait Wire: Sized {
    type Public;

    /// `None` for a value that is newer than the wire type.
    fn freeze(public: &Self::Public) -> Option<Self>;
    fn thaw(self) -> Self::Public;
}

/// A field after a `+` is newer than the wire type, which holds the value only while that is empty.
macro_rules! wire_structs {
    ($($wire:ident for $public:ident { $($field:ident: $type:ty,)+ } $(+ $newer:ident)*)+) => {$(
        #[derive(Encode, Decode)]
        struct $wire { $($field: $type,)+ }

        impl Wire for $wire {
            type Public = $public;

            fn freeze($public { $($field,)+ $($newer,)* }: &$public) -> Option<Self> {
                $($newer.iter().next().is_none().then_some(())?;)*
                Some(Self { $($field: Wire::freeze($field)?,)+ })
            }

            fn thaw(self) -> $public {
                $public { $($field: self.$field.thaw(),)+ $($newer: Default::default(),)* }
            }
        }
    )+};
}

macro_rules! wire_enums {
    ($($wire:ident for $public:ident { $($variant:ident $(($value:ident: $type:ty))?,)+ })+) => {$(
        #[derive(Encode, Decode)]
        enum $wire { $($variant $(($type))?,)+ }

        impl Wire for $wire {
            type Public = $public;

            fn freeze(public: &$public) -> Option<Self> {
                $(if let $public::$variant $(($value))? = public {
                    return Some(Self::$variant $((Wire::freeze($value)?))?);
                })+
                None
            }

            fn thaw(self) -> $public {
                match self {
                    $(Self::$variant $(($value))? => $public::$variant $(($value.thaw()))?,)+
                }
            }
        }
    )+};
}

macro_rules! wire_as_is {
    ($($type:ty),+) => {$(
        impl Wire for $type {
            type Public = Self;

            fn freeze(public: &Self) -> Option<Self> {
                Some(public.to_owned())
            }

            fn thaw(self) -> Self {
                self
            }
        }
    )+};
}

wire_structs! {
    WireStart for Start {
        id: String, model: String, fingerprint: String, worker: String, control: String,
        warnings: Vec<String>,
    }
    WirePrompt for PromptEcho {
        index: u32, text: String, token_ids: Vec<u32>, logprobs: Vec<WireLogprob>, more: bool,
    }
    WireDelta for Delta {
        index: u32, text: String, reasoning: String, tool_calls: Vec<WireToolCall>,
        token_ids: Vec<u32>, logprobs: Vec<WireLogprob>, finish_reason: Option<WireFinish>,
        matched_stop: Option<WireStop>, hidden_states: Vec<Vec<f32>>,
    }
    WirePing for Ping { control: String, }
    WireDone for Done { usage: WireUsage, }
    WireError for JobError {
        code: u16, kind: String, message: String, param: Option<String>, retryable: bool,
    } + retry_after_ms
    WireAnswer for Answer {
        id: String, model: String, fingerprint: String, warnings: Vec<String>, usage: WireUsage,
        choices: Vec<WireChoice>,
    } + embeddings
    WireChoice for Choice {
        index: u32, text: String, reasoning: String, tool_calls: Vec<WireToolCall>,
        token_ids: Vec<u32>, logprobs: Vec<WireLogprob>, finish_reason: Option<WireFinish>,
        matched_stop: Option<WireStop>, hidden_states: Vec<Vec<f32>>, prompt: Option<WirePrompt>,
    }
    WireUsage for Usage {
        prompt_tokens: u64, completion_tokens: u64, cached_tokens: u64, reasoning_tokens: u64,
    }
    WireLogprob for Logprob {
        id: u32, token: String, bytes: Vec<u8>, logprob: Option<f32>, top_logprobs: Vec<WireTop>,
    }
    WireTop for TopLogprob { id: u32, token: String, bytes: Vec<u8>, logprob: f32, }
    WireToolCall for ToolCallPiece { index: u32, id: Option<String>, function: WireFunction, }
    WireFunction for FunctionPiece { name: Option<String>, arguments: String, }
}

wire_enums! {
    WireFinish for FinishReason { Stop, Length, ToolCalls, Cancelled, }
    WireStop for MatchedStop { Text(text: String), TokenId(id: u32), }
}

wire_as_is!(bool, u8, u16, u32, u64, f32, String);

impl<T: Wire> Wire for Vec<T> {
    type Public = Vec<T::Public>;

    fn freeze(public: &Self::Public) -> Option<Self> {
        public.iter().map(T::freeze).collect()
    }

    fn thaw(self) -> Self::Public {
        self.into_iter().map(T::thaw).collect()
    }
}

impl<T: Wire> Wire for Option<T> {
    type Public = Option<T::Public>;

    fn freeze(public: &Self::Public) -> Option<Self> {
        public.as_ref().map_or(Some(None), |value| T::freeze(value).map(Some))
    }

    fn thaw(self) -> Self::Public {
        self.map(T::thaw)
    }
}
