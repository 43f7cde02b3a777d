//! A span that costs next to nothing with no exporter, and then passes its parent on unchanged.

use std::borrow::Cow;
use std::collections::HashMap;
use std::sync::OnceLock;

use inferry_schemas::TraceContext;
use opentelemetry::propagation::TextMapPropagator;
use opentelemetry::trace::{Span as _, SpanKind, Status, Tracer};
use opentelemetry::{Context, KeyValue, Value};
use opentelemetry_sdk::propagation::TraceContextPropagator;
use opentelemetry_sdk::trace::{self as sdk, SdkTracer};

pub(crate) static TRACER: OnceLock<SdkTracer> = OnceLock::new();

/// Dropping it ends it.
#[derive(Default)]
pub struct Span {
    /// `None` unless it is sampled.
    recording: Option<Box<sdk::Span>>,
    context: Option<TraceContext>,
}

impl Span {
    pub fn start<N: Into<Cow<'static, str>>>(
        kind: SpanKind,
        parent: Option<&TraceContext>,
        name: impl FnOnce() -> N,
    ) -> Self {
        let Some(tracer) = TRACER.get() else {
            return Self { recording: None, context: parent.cloned() };
        };
        let headers = parent.into_iter().flat_map(TraceContext::headers);
        let headers: HashMap<String, String> =
            headers.map(|(name, value)| (name.into(), value.into())).collect();
        let parent = TraceContextPropagator::new().extract_with_context(&Context::new(), &headers);
        let span = tracer.span_builder(name()).with_kind(kind).start_with_context(tracer, &parent);

        let ids = span.span_context();
        let (trace, id, flags) = (ids.trace_id(), ids.span_id(), ids.trace_flags());
        let state = headers.get(TraceContext::STATE).map(String::as_str);
        let context = TraceContext::new(&format!("00-{trace}-{id}-{flags:02x}"), state);
        Self { recording: span.is_recording().then(|| Box::new(span)), context }
    }

    /// A step of this span's own work.
    pub fn child(&self, name: &'static str) -> Self {
        match self.recording {
            Some(_) => Self::start(SpanKind::Internal, self.context(), || name),
            None => Self::default(),
        }
    }

    /// What the next hop takes as its parent.
    pub fn context(&self) -> Option<&TraceContext> {
        self.context.as_ref()
    }

    pub fn is_recording(&self) -> bool {
        self.recording.is_some()
    }

    pub fn set(&mut self, key: &'static str, value: impl Into<Value>) {
        if let Some(span) = &mut self.recording {
            span.set_attribute(KeyValue::new(key, value));
        }
    }

    pub fn set_some(&mut self, key: &'static str, value: Option<impl Into<Value>>) {
        value.into_iter().for_each(|value| self.set(key, value));
    }

    pub fn set_text(&mut self, key: &'static str, text: &str) {
        if self.is_recording() {
            self.set(key, text.to_owned());
        }
    }

    pub fn set_count(&mut self, key: &'static str, count: u64) {
        self.set(key, i64::try_from(count).unwrap_or(i64::MAX));
    }

    pub fn set_list(&mut self, key: &'static str, words: impl Iterator<Item = &'static str>) {
        if self.is_recording() {
            let words: Vec<opentelemetry::StringValue> = words.map(Into::into).collect();
            self.set(key, Value::Array(words.into()));
        }
    }

    /// Takes an error's kind and not its message, which may quote a prompt.
    pub fn fail(&mut self, kind: &str) {
        self.set_text("error.type", kind);
        if let Some(span) = &mut self.recording {
            span.set_status(Status::error(""));
        }
    }
}
