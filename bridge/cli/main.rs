//! Flags and wiring, nothing else.

mod ask;
mod batch;
mod bus;
#[cfg(feature = "demo")]
mod demo;
mod doctor;
mod engines;
mod gateway;
mod https;
mod logs;
mod model;
mod operator;
mod parsers;
mod policy;
mod signals;
mod status;
mod telemetry;
mod terminal;
mod worker;

use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};
use tokio::runtime::Builder;

use logs::Logs;

/// It takes the least memory of the usual ones, for the same CPU.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// LLM engines on a NATS bus.
#[derive(Parser)]
#[command(version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    logs: Logs,
}

#[derive(Subcommand)]
enum Command {
    /// Serve one model: take jobs from NATS and run them on an engine
    Worker(worker::Args),
    /// Serve the fleet over HTTP, to OpenAI and Anthropic clients
    Gateway(gateway::Args),
    /// Send one job and stream its answer
    Ask(ask::Args),
    /// Run a file of jobs durably, through JetStream
    #[command(subcommand)]
    Batch(batch::Command),
    /// Show the fleet's models, workers, engines, load and errors
    Status(status::Args),
    /// List the jobs that run or wait
    Jobs(operator::JobsArgs),
    /// Cancel a job, whoever sent it
    Cancel(operator::CancelArgs),
    /// Have a worker finish its jobs and exit
    Drain(operator::DrainArgs),
    /// Check all that a worker with these flags needs, and say how to mend what fails
    Doctor(worker::Args),
    /// Make a gateway key for a tenant, and print its lines for the policy
    Key(policy::KeyArgs),
    /// Run NATS, a worker and a small model on this machine, and ask it a question
    #[cfg(feature = "demo")]
    Demo(demo::Args),
    /// Print a shell's script for completing inferry's commands and flags
    Completions { shell: clap_complete::Shell },
}

fn main() -> ExitCode {
    let Cli { command, logs } = Cli::parse();
    run(command, &logs).unwrap_or_else(|error| {
        logs.last_words(&error);
        ExitCode::FAILURE
    })
}

fn run(command: Command, logs: &Logs) -> anyhow::Result<ExitCode> {
    let default_filter = match command {
        Command::Worker(_) | Command::Gateway(_) => "warn,inferry=info",
        _ => "error",
    };
    logs.start(default_filter)?;

    // One thread moves all of a worker's tokens: waking a second one would cost more than a token's
    // work. A gateway's tokens cost a system call each, and those can go side by side.
    let mut builder = match &command {
        Command::Gateway(args) if args.threads() > 1 => {
            let mut builder = Builder::new_multi_thread();
            builder.worker_threads(args.threads());
            builder
        }
        _ => Builder::new_current_thread(),
    };
    let runtime = builder.enable_all().build()?;
    let outcome = runtime.block_on(async {
        match command {
            Command::Worker(args) => worker::run(args).await,
            Command::Gateway(args) => gateway::run(args).await,
            Command::Ask(args) => ask::run(args).await,
            Command::Batch(command) => batch::run(command).await,
            Command::Status(args) => status::run(args).await,
            Command::Jobs(args) => operator::jobs(args).await,
            Command::Cancel(args) => operator::cancel(args).await,
            Command::Drain(args) => operator::drain(args).await,
            Command::Doctor(args) => doctor::run(args).await,
            Command::Key(args) => policy::key(&args),
            #[cfg(feature = "demo")]
            Command::Demo(args) => demo::run(args).await,
            Command::Completions { shell } => completions(shell),
        }
    });
    // A long prompt may still be in the tokenizer, for a job that is over.
    runtime.shutdown_background();
    outcome
}

fn completions(shell: clap_complete::Shell) -> anyhow::Result<ExitCode> {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), "inferry", &mut script);
    terminal::print(&String::from_utf8(script)?)?;
    Ok(ExitCode::SUCCESS)
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    #[test]
    fn every_flag_has_a_variable_of_its_name() {
        let cli = super::Cli::command();
        let nested = cli.get_subcommands().flat_map(clap::Command::get_subcommands);
        let commands = std::iter::once(&cli).chain(cli.get_subcommands()).chain(nested);
        for flag in
            commands.flat_map(clap::Command::get_arguments).filter(|arg| !arg.is_positional())
        {
            let name = flag.get_long().unwrap().to_uppercase().replace('-', "_");
            assert_eq!(flag.get_env(), Some(format!("INFERRY_{name}").as_ref()));
        }
    }
}
