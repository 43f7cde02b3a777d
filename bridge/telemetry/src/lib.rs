//! What the worker and the gateway share to be watched: the `--metrics` port, and spans.
//!
//! Spans do not go through `tracing`, so the log's filter has no say in them and a task's wake-ups
//! cost them nothing.

mod export;
mod metrics;
mod port;
mod span;

pub use export::{Exporter, SettingError};
pub use metrics::{Labels, Metrics, TOKEN_SECONDS, WAIT_SECONDS};
pub use opentelemetry::trace::SpanKind;
pub use port::{Monitor, Watched};
pub use prometheus::{
    self, Histogram, HistogramVec, IntCounter, IntCounterVec, IntGauge, IntGaugeVec,
};
pub use span::Span;
