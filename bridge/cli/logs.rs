//! The log, on standard error.

use std::io::IsTerminal;

use anyhow::anyhow;
use tracing_subscriber::EnvFilter;

use crate::bus;

#[derive(clap::Args)]
pub struct Logs {
    /// What to log on standard error, such as `debug` or `inferry_worker=warn`
    #[arg(long, global = true, env = "INFERRY_LOG", value_name = "FILTER")]
    log: Option<String>,
    /// `json` writes one object on each line
    #[arg(long, global = true, env = "INFERRY_LOG_FORMAT", value_name = "FORMAT")]
    #[arg(default_value = "text")]
    log_format: Format,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Format {
    Text,
    Json,
}

impl Logs {
    pub fn start(&self, default_filter: &str) -> anyhow::Result<()> {
        let filter =
            EnvFilter::try_new(self.log.as_deref().unwrap_or(default_filter)).map_err(|cause| {
                anyhow!("--log takes a level such as `debug`, or a filter: {cause}")
            })?;
        let log = tracing_subscriber::fmt()
            .with_env_filter(filter.add_directive(bus::NO_WIRE_LOG.parse()?))
            .with_target(false)
            .with_writer(std::io::stderr);
        match self.log_format {
            Format::Text => log.with_ansi(std::io::stderr().is_terminal()).init(),
            Format::Json => log.json().flatten_event(true).with_span_list(false).init(),
        }
        Ok(())
    }

    /// Says why the program ends, whatever the filter.
    pub fn last_words(&self, error: &anyhow::Error) {
        let message = format!("{error:#}");
        crate::terminal::note(&match self.log_format {
            Format::Text => format!("error: {message}"),
            Format::Json => {
                let timestamp = jiff::Timestamp::now().to_string();
                serde_json::json!({"timestamp": timestamp, "level": "ERROR", "message": message})
                    .to_string()
            }
        });
    }
}
