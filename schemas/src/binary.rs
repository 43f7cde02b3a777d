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
    let (start, out) = (buffer.len(), &mut Out(buffer));
    if write_typed(frame, out).is_none() {
        out.0.truncate(start);
        out.put((0_u32, serde_json::to_vec(frame)?));
    }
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

/// The numbers are the places in [`WireFrame`].
fn write_typed(&Frame { seq, ref event }: &Frame, out: &mut Out) -> Option<()> {
    fn variant<T: Wire>(number: u32, seq: u64, body: &T::Public, out: &mut Out) -> Option<()> {
        out.put((number, seq))?;
        T::write(body, out)
    }
    match event {
        Event::Start(body) => variant::<WireStart>(1, seq, body, out),
        Event::Prompt(body) => variant::<WirePrompt>(2, seq, body, out),
        Event::Delta(body) => variant::<WireDelta>(3, seq, body, out),
        Event::Ping(body) => variant::<WirePing>(4, seq, body, out),
        Event::Done(body) => variant::<WireDone>(5, seq, body, out),
        Event::Error(body) => variant::<WireError>(6, seq, body, out),
        Event::Result(body) => variant::<WireAnswer>(7, seq, body, out),
        Event::Embedding(_) | Event::Unknown => None,
    }
}

struct Out<'a>(&'a mut Vec<u8>);

impl Out<'_> {
    fn put(&mut self, value: impl Encode) -> Option<()> {
        bincode::encode_into_std_write(value, self.0, bincode::config::standard()).ok().map(drop)
    }
}

#[derive(Decode)]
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

    /// Writes what decodes as `Self`, with no copy made. `None` for a value that is newer than that.
    fn write(public: &Self::Public, out: &mut Out) -> Option<()>;
    fn thaw(self) -> Self::Public;
}

/// A field after a `+` is newer than the wire type, which holds the value only while that is empty.
macro_rules! wire_structs {
    ($($wire:ident for $public:ident { $($field:ident: $type:ty,)+ } $(+ $newer:ident)*)+) => {$(
        #[derive(Decode)]
        struct $wire { $($field: $type,)+ }

        impl Wire for $wire {
            type Public = $public;

            fn write($public { $($field,)+ $($newer,)* }: &$public, out: &mut Out) -> Option<()> {
                $($newer.iter().next().is_none().then_some(())?;)*
                $(<$type>::write($field, out)?;)+
                Some(())
            }

            fn thaw(self) -> $public {
                $public { $($field: self.$field.thaw(),)+ $($newer: Default::default(),)* }
            }
        }
    )+};
}

macro_rules! wire_enums {
    ($($wire:ident for $public:ident { $($variant:ident $(($value:ident: $type:ty))?,)+ })+) => {$(
        #[derive(Decode)]
        enum $wire { $($variant $(($type))?,)+ }

        impl Wire for $wire {
            type Public = $public;

            fn write(public: &$public, out: &mut Out) -> Option<()> {
                let mut numbers = 0_u32..;
                $(if let (number, $public::$variant $(($value))?) = (numbers.next()?, public) {
                    return out.put(number)$(.and_then(|()| <$type>::write($value, out)))?;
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

            fn write(public: &Self, out: &mut Out) -> Option<()> {
                out.put(public)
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

    fn write(public: &Self::Public, out: &mut Out) -> Option<()> {
        out.put(public.len())?;
        public.iter().try_for_each(|item| T::write(item, out))
    }

    fn thaw(self) -> Self::Public {
        self.into_iter().map(T::thaw).collect()
    }
}

impl<T: Wire> Wire for Option<T> {
    type Public = Option<T::Public>;

    fn write(public: &Self::Public, out: &mut Out) -> Option<()> {
        out.put(public.is_some())?;
        public.iter().try_for_each(|value| T::write(value, out))
    }

    fn thaw(self) -> Self::Public {
        self.map(T::thaw)
    }
}
