//! inferry alone: ten times each usual size, and ten thousand streams.

use std::collections::BTreeMap;

use anyhow::{anyhow, ensure};
use serde_json::json;

use crate::Bench;
use crate::caller::Caller;
use crate::costs::{new_prompts, one_at_a_time, streams};
use crate::engine::Behaviour;
use crate::prose::Prose;
use crate::report::{Sample, figure, print_head, print_row};
use crate::subject::{Kind, Subject};
use crate::usage::Usage;

const WITH_TOOLS: Kind =
    Kind::Inferry { workers: 1, gateways: 0, flags: &["--tool-parser", "hermes"] };
const OPEN_STREAMS: usize = 10_000;

#[derive(Clone, Copy)]
enum Size {
    AnswerTokens,
    PromptBytes,
    Stops,
    ArgumentBytes,
    Streams,
}

pub async fn tenfold(bench: &Bench) -> anyhow::Result<()> {
    print_head("At ten times the size", &["Size", "CPU", "Ratio", "Peak memory", "Ratio"]);
    for (name, size, usual) in [
        ("Tokens in an answer", Size::AnswerTokens, 500),
        ("Bytes in a prompt", Size::PromptBytes, 32_000),
        ("Stop strings", Size::Stops, 16),
        ("Bytes of tool arguments", Size::ArgumentBytes, 2000),
        ("Streams", Size::Streams, 256),
    ] {
        let [mut cpu, mut memory]: [[Sample; 2]; 2] = Default::default();
        for _ in 0..bench.args.rounds {
            for (at, amount) in [usual, usual * 10].into_iter().enumerate() {
                let usage = cost(bench, size, amount).await?;
                cpu[at].0.push(usage.cpu.as_secs_f64());
                memory[at].0.push(usage.peak_mib);
            }
        }
        let mut cells = vec![format!("{name}: {usual} to {}", usual * 10)];
        for ([small, large], unit) in [(cpu, "s"), (memory, "MiB")] {
            cells.push(format!("{} to {} {unit}", figure(small.median()), figure(large.median())));
            cells.push(large.over(&small).with_spread("×"));
        }
        print_row(&cells);
    }
    Ok(())
}

/// On fresh processes, so that the peak is this load's.
async fn cost(bench: &Bench, size: Size, amount: usize) -> anyhow::Result<Usage> {
    let behaviour = match size {
        Size::PromptBytes => Behaviour::paced(0),
        Size::Streams => Behaviour::paced(50),
        Size::ArgumentBytes => {
            Behaviour { answer: call(bench, amount)?.into(), ..Behaviour::paced(1) }
        }
        Size::AnswerTokens | Size::Stops => Behaviour::paced(1),
    };
    let subject = Subject::start(bench, WITH_TOOLS, &behaviour, 1).await?;
    let load = async |caller: &Caller| match size {
        Size::AnswerTokens => streams(caller, 32, amount as u32, &json!({})).await,
        Size::PromptBytes => one_at_a_time(caller, new_prompts(0, 100, amount)).await,
        Size::Stops => {
            // Each starts like most tokens, so none is ruled out by its first byte.
            let stops = Vec::from_iter((0..amount).map(|number| format!(" stop number {number}.")));
            streams(caller, 32, 500, &json!({"stop": stops})).await
        }
        Size::ArgumentBytes => {
            let tools = json!({"tools": [{"type": "function", "function": {"name": "write"}}]});
            let done = streams(caller, 32, behaviour.answer.len() as u32, &tools).await?;
            ensure!(done.answer.0.starts_with(r#"{"text""#), "the answer was not read as a call");
            Ok(done)
        }
        Size::Streams => streams(caller, amount, 60, &json!({})).await,
    };
    Ok(Usage::total(&subject.measure(load(&subject.callers[0])).await?.1))
}

/// The ids of a tool call.
fn call(bench: &Bench, bytes: usize) -> anyhow::Result<Vec<u32>> {
    let call = json!({"name": "write", "arguments": {"text": Prose::new(0).text(bytes)}});
    tokenizers::Tokenizer::from_file(format!("{}/tokenizer.json", bench.tokenizer))
        .and_then(|tokenizer| tokenizer.encode(format!("<tool_call>\n{call}\n</tool_call>"), false))
        .map(|encoding| encoding.get_ids().to_vec())
        .map_err(|error| anyhow!(error))
}

/// At a load that nearly fills the machine, where the least time goes into waking up.
pub async fn rate(bench: &Bench) -> anyhow::Result<()> {
    print_head(
        "Thousands of tokens for each second of CPU, at 1,024 streams",
        &["Caller", "Process", "Tokens"],
    );
    let (behaviour, fields) = (Behaviour::paced(25), json!({}));
    for (caller, kind) in [
        ("Plain", Kind::Plain),
        ("Rust client", Kind::NATS),
        ("HTTP", Kind::HTTP),
        ("HTTP", Kind::SMG),
    ] {
        let (subject, mut rates) =
            (Subject::start(bench, kind, &behaviour, 1).await?, BTreeMap::new());
        for _ in 0..bench.args.rounds {
            let (_, parts) =
                subject.measure(streams(&subject.callers[0], 1024, 250, &fields)).await?;
            for (process, usage) in parts {
                let Sample(rates) = rates.entry(process).or_default();
                rates.push(1024.0 * 250.0 / usage.cpu.as_secs_f64() / 1e3);
            }
        }
        for (process, rate) in rates {
            print_row(&[caller.into(), process.into(), Sample::with_spread(&rate, "")]);
        }
    }
    Ok(())
}

pub async fn open_streams(bench: &Bench) -> anyhow::Result<()> {
    let subject = Subject::start(bench, Kind::NATS, &Behaviour::paced(250), 1).await?;
    let fields = json!({});
    let (_, parts) =
        subject.measure(streams(&subject.callers[0], OPEN_STREAMS, 80, &fields)).await?;
    let notes = subject.engines[0].take_notes();
    print_head(
        "10,000 streams on one worker",
        &["Open at once", "Sent again", "Worker", "nats-server", "Target"],
    );
    let is_met = (notes.most_at_once, notes.calls) == (OPEN_STREAMS, OPEN_STREAMS)
        && Usage::total(&parts).peak_mib < 512.0;
    let mut cells = vec![notes.most_at_once.to_string(), (notes.calls - OPEN_STREAMS).to_string()];
    cells.extend(parts.iter().map(|(_, usage)| format!("{:.0} MiB", usage.peak_mib)));
    cells.push(format!("512 MiB, {}", if is_met { "met" } else { "**missed**" }));
    print_row(&cells);
    Ok(())
}
