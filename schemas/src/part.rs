use std::fmt;

/// Where a message's body lies within a body that is sent in parts.
///
/// The first part goes to the job's subject, with the job's headers. Each part but the last is
/// answered with an `error`, or with an empty message whose [`NEXT_HEADER`](Self::NEXT_HEADER)
/// names the subject for the next one. The last part's reply subject is the job's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Part {
    /// The bytes of all earlier parts.
    pub offset: usize,
    /// The bytes of the whole body.
    pub total: usize,
}

impl Part {
    /// The header that marks a part. Its value is `OFFSET/TOTAL`.
    pub const HEADER: &str = "Inferry-Part";
    /// The header in which a worker says where the next part goes.
    pub const NEXT_HEADER: &str = "Inferry-Next-Part";

    /// The part that starts at `offset`.
    pub fn new(offset: usize, total: usize) -> Self {
        Self { offset, total }
    }

    /// Reads the value of [`HEADER`](Self::HEADER).
    pub fn from_header(value: &str) -> Option<Self> {
        let (offset, total) = value.split_once('/')?;
        Some(Self::new(offset.parse().ok()?, total.parse().ok()?))
    }
}

impl fmt::Display for Part {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "{}/{}", self.offset, self.total)
    }
}

/// The largest body that is safe to publish on a server with this `max_payload`. The rest is room
/// for headers, to which an account import adds its own.
pub fn max_body_bytes(max_payload: usize) -> usize {
    max_payload - (max_payload / 4).min(4096)
}

/// [`max_body_bytes`], for what can be split. It stays below 1 MiB even where the server allows more:
/// a link further on may not, and would be cut.
pub fn max_part_bytes(max_payload: usize) -> usize {
    max_body_bytes(max_payload.min(1 << 20)).max(1)
}
