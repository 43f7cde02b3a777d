//! How a worker or a gateway is watched: `--metrics`, and the `OTEL_*` variables.

use std::net::SocketAddr;
use std::sync::Arc;

use anyhow::Context;
use inferry_telemetry::Monitor;
use tokio::net::TcpListener;

#[derive(clap::Args)]
pub struct MetricsFlag {
    /// Serve /metrics, /health and /ready here, such as 127.0.0.1:9464 [default: nowhere]
    #[arg(long, env = "INFERRY_METRICS", value_name = "ADDR", value_parser = address)]
    pub metrics: Option<SocketAddr>,
}

impl MetricsFlag {
    /// Opens the port, if there is to be one.
    pub async fn serve(&self, role: &'static str) -> anyhow::Result<Arc<Monitor>> {
        let monitor = Monitor::new(role);
        if let Some(address) = self.metrics {
            let listener = (TcpListener::bind(address).await)
                .with_context(|| format!("can't listen on {address}, so change --metrics"))?;
            tracing::info!("metrics at http://{}", listener.local_addr()?);
            tokio::spawn(Arc::clone(&monitor).serve(listener));
        }
        Ok(monitor)
    }
}

/// Reads a flag's address to listen on.
pub fn address(text: &str) -> Result<SocketAddr, &'static str> {
    let found = std::net::ToSocketAddrs::to_socket_addrs(text).ok();
    // `localhost` has two, and clients try IPv4 most.
    let first = found.and_then(|found| found.min_by_key(SocketAddr::is_ipv6));
    first.ok_or("expected HOST:PORT, such as 127.0.0.1:8080")
}
