//! The `--metrics` port and the trace collector, where they are set.

use std::io::ErrorKind;
use std::net::TcpListener;

use inferry_telemetry::{Exporter, Span, SpanKind};

use super::Report;
use crate::telemetry::MetricsFlag;

pub fn check(flag: &MetricsFlag, report: &mut Report) {
    if let Some(address) = flag.metrics {
        match TcpListener::bind(address) {
            Ok(_) => report.pass("metrics", format!("{address} is free")),
            Err(error) if error.kind() == ErrorKind::AddrInUse => report.warn(
                "metrics",
                format!("{address} is taken: unless the worker has it, change --metrics"),
            ),
            Err(error) => report.fail("metrics", format!("{address}: {error}: change --metrics")),
        }
    }
    let exporter = Exporter::from_env("inferry-doctor").map_err(Into::into);
    let Some(Some(exporter)) = report.need("traces", exporter) else { return };
    let span = Span::start(SpanKind::Internal, None, || "doctor");
    if !span.is_recording() {
        return report.skip("traces", "OTEL_TRACES_SAMPLER did not choose the trial span");
    }
    drop(span);
    match exporter.flush() {
        Ok(()) => report.pass("traces", "the collector took a span"),
        Err(error) => report.warn("traces", error),
    }
}
