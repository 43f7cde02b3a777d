use std::fmt;
use std::ops::Range;

/// A caller's permission to send a job's frames in one message with those of its other jobs.
///
/// Jobs that name the same `key` may share a message, which goes to the reply subject of the one
/// with the highest `number`. So their reply subjects must differ only in the last token, and be
/// read through one wildcard. Any frame may still come in a message of its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Bundle<'a> {
    /// A secret of the caller's.
    pub key: &'a str,
    /// Tells this job's frames from the others'.
    pub number: u64,
}

impl<'a> Bundle<'a> {
    /// On a job or a `replay`, its value is `KEY/NUMBER`. On a reply, it marks a bundle.
    pub const HEADER: &'static str = "Inferry-Bundle";
    /// What precedes each frame in a bundle: its job's number and its length.
    pub const PREFIX_BYTES: usize = size_of::<u64>() + size_of::<u32>();

    /// The job `number` among those with this `key`.
    pub fn new(key: &'a str, number: u64) -> Self {
        Self { key, number }
    }

    /// Reads a job's [`HEADER`](Self::HEADER). The key must have 16 to 256 bytes.
    pub fn from_header(value: &'a str) -> Option<Self> {
        let (key, number) = value.rsplit_once('/')?;
        (16..=256).contains(&key.len()).then_some(Self::new(key, number.parse().ok()?))
    }

    /// Adds a frame of job `number` to a bundle's body.
    pub fn push(body: &mut Vec<u8>, number: u64, frame: &[u8]) {
        body.extend_from_slice(&number.to_le_bytes());
        body.extend_from_slice(&(frame.len() as u32).to_le_bytes());
        body.extend_from_slice(frame);
    }

    /// Each frame's job number, and its place in a bundle's `body`. It ends at one that is cut short.
    pub fn frames(body: &[u8]) -> impl Iterator<Item = (u64, Range<usize>)> {
        let mut rest = body;
        std::iter::from_fn(move || {
            let (number, after) = rest.split_first_chunk()?;
            let (length, after) = after.split_first_chunk()?;
            rest = after.get(u32::from_le_bytes(*length) as usize..)?;
            Some((u64::from_le_bytes(*number), body.len() - after.len()..body.len() - rest.len()))
        })
    }
}

impl fmt::Display for Bundle<'_> {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "{}/{}", self.key, self.number)
    }
}
