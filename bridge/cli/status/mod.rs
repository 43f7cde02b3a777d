//! `inferry status`: the fleet, once or again and again.

mod fleet;
mod tables;

use std::io::{ErrorKind, IsTerminal, Write};
use std::process::ExitCode;
use std::time::Duration;

use clap::builder::BoolishValueParser;
use tokio::time::MissedTickBehavior;

use crate::bus::Bus;
use crate::terminal;
pub use fleet::Fleet;

const REFRESH_EVERY: Duration = Duration::from_secs(2);
const CLEAR_SCREEN: &[u8] = b"\x1b[H\x1b[2J";

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    bus: Bus,
    /// Ask again every 2 seconds until Ctrl-C, and show tokens a second
    #[arg(long, env = "INFERRY_WATCH", value_parser = BoolishValueParser::new())]
    watch: bool,
    /// Print one line of JSON in place of the tables
    #[arg(long, env = "INFERRY_JSON", value_parser = BoolishValueParser::new())]
    json: bool,
}

pub async fn run(args: Args) -> anyhow::Result<ExitCode> {
    let client = args.bus.connect().await?;
    let (mut every, mut last) = (tokio::time::interval(REFRESH_EVERY), None);
    every.set_missed_tick_behavior(MissedTickBehavior::Delay);
    loop {
        every.tick().await;
        let fleet = Fleet::ask(&client, &args.bus.subjects, last.as_ref()).await;
        let text = match &fleet {
            Ok(fleet) if args.json => serde_json::to_string(fleet)? + "\n",
            Ok(fleet) => tables::of(fleet),
            Err(error) if args.json && args.watch => {
                serde_json::json!({"error": error.to_string()}).to_string() + "\n"
            }
            Err(error) if args.watch => format!("{error}\n"),
            Err(_) => return fleet.map(|_| ExitCode::FAILURE),
        };
        match show(&text, args.watch && !args.json) {
            Ok(()) if args.watch => last = fleet.ok(),
            Err(error) if error.kind() != ErrorKind::BrokenPipe => return Err(error.into()),
            _ => return Ok(ExitCode::SUCCESS),
        }
    }
}

fn show(text: &str, is_a_screen: bool) -> std::io::Result<()> {
    if !is_a_screen {
        return terminal::print(text);
    }
    if std::io::stdout().is_terminal() {
        std::io::stdout().write_all(CLEAR_SCREEN)?;
    }
    terminal::print(&format!("{:.0}\n\n{text}\n", jiff::Timestamp::now()))
}
