/// The least that the standard has every hop pass on.
const MAX_STATE_BYTES: usize = 512;

/// A job's place in a distributed trace: the two headers of
/// [W3C Trace Context](https://www.w3.org/TR/trace-context/).
///
/// ```
/// use inferry_schemas::TraceContext;
///
/// let parent = "00-4bf92f3577b34da6a3ce929d0e0e4736-00f067aa0ba902b7-01";
/// let trace = TraceContext::new(parent, Some("acme=7")).unwrap();
/// assert_eq!(trace.trace_id(), "4bf92f3577b34da6a3ce929d0e0e4736");
/// assert_eq!(TraceContext::new("nonsense", None), None);
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TraceContext {
    parent: Box<str>,
    state: Option<Box<str>>,
}

impl TraceContext {
    /// The header that names the trace and the caller's span.
    pub const PARENT: &str = "traceparent";
    /// The header with the vendors' own entries.
    pub const STATE: &str = "tracestate";

    /// Reads the headers' values. `None` if `parent` is malformed. A `state` that is not printable
    /// ASCII is left out, and one of over 512 bytes loses its last entries.
    pub fn new(parent: &str, state: Option<&str>) -> Option<Self> {
        let mut fields = parent.trim().split('-');
        let mut hex = |digits: usize| {
            let is_hex = |byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f');
            fields.next().filter(|field| field.len() == digits && field.bytes().all(is_hex))
        };
        let (version, trace, span, flags) = (hex(2)?, hex(32)?, hex(16)?, hex(2)?);
        let is_zero = |id: &str| id.bytes().all(|digit| digit == b'0');
        // A later version may add fields.
        let has_extra = version == "00" && fields.next().is_some();
        if version == "ff" || has_extra || is_zero(trace) || is_zero(span) {
            return None;
        }
        let parent = format!("00-{trace}-{span}-{flags}").into();
        Some(Self { parent, state: state.and_then(fit).map(Into::into) })
    }

    /// The trace's 32 hexadecimal digits.
    pub fn trace_id(&self) -> &str {
        &self.parent[3..35]
    }

    /// The headers to send on, as names and values.
    pub fn headers(&self) -> impl Iterator<Item = (&'static str, &str)> {
        let state = self.state.as_deref().map(|state| (Self::STATE, state));
        [(Self::PARENT, &*self.parent)].into_iter().chain(state)
    }
}

fn fit(state: &str) -> Option<&str> {
    let state = state.trim();
    if state.is_empty() || !state.bytes().all(|byte| matches!(byte, b' '..=b'~')) {
        return None;
    }
    match state.get(..=MAX_STATE_BYTES) {
        Some(head) => Some(head.rsplit_once(',')?.0),
        None => Some(state),
    }
}

#[cfg(test)]
mod tests {
    use super::TraceContext;

    const IDS: &str = "4bf92f3577b34da6a3ce929d0e0e4736-00f067aa0ba902b7";

    fn values(parent: &str, state: &str) -> Vec<String> {
        let trace = TraceContext::new(parent, Some(state));
        trace.iter().flat_map(TraceContext::headers).map(|(_, value)| value.into()).collect()
    }

    #[test]
    fn only_well_formed_headers_go_on() {
        let good = format!("00-{IDS}-01");
        assert_eq!(values(&good, " a=1, b=2"), [&good, "a=1, b=2"]);
        assert_eq!(values(&format!("07-{IDS}-01-more"), ""), [&*good]);
        assert_eq!(values(&good, "a=1\r\nAccept: x"), [&*good]);
        assert_eq!(values(&good, &format!("a=1,b={}", "x".repeat(600))), [&good, "a=1"]);
        for bad in [
            format!("00-{IDS}"),
            format!("00-{IDS}-01-more"),
            format!("ff-{IDS}-01"),
            good.to_uppercase(),
            good.replace("00f067aa0ba902b7", "0000000000000000"),
            good.replace("4b", "é"),
        ] {
            assert_eq!(values(&bad, "a=1"), [""; 0], "{bad}");
        }
    }
}
