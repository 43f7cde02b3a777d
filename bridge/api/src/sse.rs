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

/// Adds the members of the object that `write` appends to the one at the end of `out`. Neither may
/// be empty.
pub(crate) fn merge(out: &mut Vec<u8>, write: impl FnOnce(&mut Vec<u8>)) {
    out.pop();
    let seam = out.len();
    write(out);
    if let Some(brace) = out.get_mut(seam) {
        *brace = b',';
    }
}
