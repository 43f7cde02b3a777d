//! Sends spans over OTLP, as the `OTEL_*` variables say. It all happens on threads of its own,
//! behind a bounded queue, so a collector that is down or slow holds nothing up.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use opentelemetry::KeyValue;
use opentelemetry::trace::TracerProvider;
use opentelemetry_otlp::{Protocol, WithExportConfig, WithTonicConfig};
use opentelemetry_sdk::Resource;
use opentelemetry_sdk::error::OTelSdkResult;
use opentelemetry_sdk::trace::{SdkTracerProvider, SpanData, SpanExporter};
use tokio::runtime::Handle;
use tonic::transport::{Certificate, ClientTlsConfig, Identity, Uri};

use crate::span::TRACER;

/// How long a process that ends waits for its last spans to go out.
const FAREWELL: Duration = Duration::from_secs(1);

#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct SettingError(String);

/// Spans are recorded once this exists. Dropping it sends what is left.
pub struct Exporter(SdkTracerProvider);

impl Exporter {
    /// `None` unless the variables name a collector or ask for `otlp`.
    pub fn from_env(service: &'static str) -> Result<Option<Self>, SettingError> {
        let endpoint = setting("ENDPOINT");
        let is_wanted = match variable("OTEL_TRACES_EXPORTER").map(|it| it.to_lowercase()) {
            _ if variable("OTEL_SDK_DISABLED")
                .is_some_and(|it| it.eq_ignore_ascii_case("true")) =>
            {
                false
            }
            None => endpoint.is_some(),
            Some(names) if names.split(',').any(|name| name.trim() == "otlp") => true,
            Some(names) if names == "none" => false,
            Some(_) => return Err(SettingError("set OTEL_TRACES_EXPORTER to otlp or none".into())),
        };
        if !is_wanted {
            return Ok(None);
        }
        let is_https = endpoint.map(check_endpoint).transpose()? == Some(true);
        let runtime = background_runtime().map_err(unusable)?;
        let otlp = {
            let _inside = runtime.enter();
            otlp(is_https)?
        };
        let provider = SdkTracerProvider::builder()
            .with_batch_exporter(Detached { otlp, runtime, is_failing: false.into() })
            .with_resource(resource(service))
            .build();
        let _ = TRACER.set(provider.tracer("inferry"));
        Ok(Some(Self(provider)))
    }

    /// Sends what waits, and blocks for a few seconds at most.
    pub fn flush(&self) -> Result<(), SettingError> {
        self.0.force_flush().map_err(unusable)
    }
}

impl Drop for Exporter {
    fn drop(&mut self) {
        let _ = self.0.shutdown_with_timeout(FAREWELL);
    }
}

fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.trim().is_empty())
}

/// The variable that counts, and its value. The one for traces beats the one for all signals.
fn setting(name: &str) -> Option<(String, String)> {
    let names = ["TRACES_", ""].map(|signal| format!("OTEL_EXPORTER_OTLP_{signal}{name}"));
    names.into_iter().find_map(|name| variable(&name).map(|value| (name, value)))
}

fn unusable(cause: impl std::fmt::Display) -> SettingError {
    SettingError(format!("can't send spans, so check the OTEL_* variables: {cause}"))
}

/// Returns whether it takes TLS. The exporter's own errors would show a password in it.
fn check_endpoint((name, url): (String, String)) -> Result<bool, SettingError> {
    let uri = url.trim().parse::<Uri>().ok().filter(|_| !url.contains('@'));
    match uri.as_ref().and_then(Uri::scheme_str) {
        Some(scheme @ ("http" | "https")) => Ok(scheme == "https"),
        _ => Err(SettingError(format!(
            "{name} must look like http://HOST:PORT or https://HOST:PORT, with any credentials in \
             OTEL_EXPORTER_OTLP_HEADERS"
        ))),
    }
}

fn otlp(is_https: bool) -> Result<opentelemetry_otlp::SpanExporter, SettingError> {
    let builder = opentelemetry_otlp::SpanExporter::builder();
    let exporter = match setting("PROTOCOL") {
        Some((_, protocol)) if protocol.eq_ignore_ascii_case("grpc") => match is_https {
            true => builder.with_tonic().with_tls_config(tls()?).build(),
            false => builder.with_tonic().build(),
        },
        Some((name, protocol)) if !protocol.eq_ignore_ascii_case("http/protobuf") => {
            return Err(SettingError(format!("set {name} to grpc or http/protobuf")));
        }
        _ => builder.with_http().with_protocol(Protocol::HttpBinary).build(),
    };
    exporter.map_err(unusable)
}

fn tls() -> Result<ClientTlsConfig, SettingError> {
    let read = |name| {
        let file = setting(name).map(|(name, path)| {
            std::fs::read(path).map_err(|_| SettingError(format!("{name} must name a PEM file")))
        });
        file.transpose()
    };
    let roots = ClientTlsConfig::new().with_native_roots();
    let config = roots.ca_certificates(read("CERTIFICATE")?.map(Certificate::from_pem));
    Ok(match read("CLIENT_CERTIFICATE")?.zip(read("CLIENT_KEY")?) {
        Some((certificate, key)) => config.identity(Identity::from_pem(certificate, key)),
        None => config,
    })
}

fn resource(service: &'static str) -> Resource {
    let resource = Resource::builder()
        .with_attribute(KeyValue::new("service.version", env!("CARGO_PKG_VERSION")));
    let is_named = variable("OTEL_SERVICE_NAME").is_some()
        || variable("OTEL_RESOURCE_ATTRIBUTES").is_some_and(|it| it.contains("service.name="));
    if is_named { resource } else { resource.with_service_name(service) }.build()
}

fn background_runtime() -> std::io::Result<Handle> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let handle = runtime.handle().clone();
    let run = move || runtime.block_on(std::future::pending::<()>());
    std::thread::Builder::new().name("otlp".into()).spawn(run)?;
    Ok(handle)
}

/// The SDK calls this on a plain thread, and the exporter's sockets and timers need a runtime.
#[derive(Debug)]
struct Detached {
    otlp: opentelemetry_otlp::SpanExporter,
    runtime: Handle,
    is_failing: AtomicBool,
}

impl SpanExporter for Detached {
    async fn export(&self, batch: Vec<SpanData>) -> OTelSdkResult {
        let outcome = self.runtime.block_on(self.otlp.export(batch));
        match (self.is_failing.swap(outcome.is_err(), Relaxed), &outcome) {
            (false, Err(error)) => {
                tracing::warn!(cause = error.to_string(), "the trace collector takes no spans");
            }
            (true, Ok(())) => tracing::info!("the trace collector takes spans again"),
            _ => {}
        }
        outcome
    }

    fn set_resource(&mut self, resource: &Resource) {
        self.otlp.set_resource(resource);
    }
}
