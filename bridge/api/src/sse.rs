//! Server-sent events, written straight into a buffer.

use serde::Serialize;

pub(crate) fn comment(out: &mut Vec<u8>) {
    out.extend_from_slice(b": keep-alive\n\n");
}

/// Compact JSON has no line break, so a caller's text can't end an event.
pub(crate) fn json(out: &mut Vec<u8>, value: &impl Serialize) {
    // A `Vec` takes every write, and all of our maps have string keys.
    let _ = serde_json::to_writer(out, value);
}

pub(crate) fn to_json(value: &impl Serialize) -> Vec<u8> {
    let mut out = Vec::new();
    json(&mut out, value);
    out
}

pub(crate) fn data(out: &mut Vec<u8>, value: &impl Serialize) {
    out.extend_from_slice(b"data: ");
    json(out, value);
    out.extend_from_slice(b"\n\n");
}
