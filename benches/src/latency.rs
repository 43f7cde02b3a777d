//! How long a token takes from the engine to its caller.

use std::time::Duration;

use anyhow::{Context, ensure};
use futures_util::future::try_join_all;
use serde_json::json;
use tokio::sync::oneshot;
use tokio::time::MissedTickBehavior;

use crate::Bench;
use crate::caller::{Address, Caller, chat, message, question};
use crate::engine::Behaviour;
use crate::prose::Prose;
use crate::report::{Sample, print_head, print_row};
use crate::subject::{Kind, Subject};

const TOKENS: u32 = 150;
/// SmolLM2's ` the`. All tokens are this one, so a text's length tells how many have come.
const WORD: (u32, &str) = (260, " the");
const HUGE_PROMPT_EVERY: Duration = Duration::from_millis(100);

pub async fn run(bench: &Bench) -> anyhow::Result<()> {
    let behaviour = Behaviour { answer: [WORD.0].into(), ..Behaviour::paced(20) };
    let mut subjects = Vec::new();
    for kind in [Kind::NATS, Kind::HTTP, Kind::SMG] {
        subjects.push(Subject::start(bench, kind, &behaviour, 1).await?);
    }
    print_head("From engine to caller, in ms", &["Load", "", "NATS", "Gateway", "SMG"]);
    for (load, streams, has_huge_prompts) in [
        ("1 stream", 1, false),
        ("256 streams", 256, false),
        ("16 streams", 16, false),
        ("16 streams, and 1 MB prompts", 16, true),
    ] {
        let mut figures = [("median", 0.5), ("99th percentile", 0.99)]
            .map(|(name, share)| (name, share, vec![Sample::default(); subjects.len()]));
        for round in 0..bench.args.rounds {
            for (at, subject) in subjects.iter().enumerate() {
                let (stop, stopped) = oneshot::channel();
                let address = subject.addresses[0].clone();
                let sender = has_huge_prompts.then(|| {
                    crate::on_own_thread(async move || send_huge(&address, round, stopped).await)
                });
                let delays = delays(subject, streams).await?;
                drop(stop);
                if let Some(sender) = sender {
                    sender.await??;
                }
                for (_, share, samples) in &mut figures {
                    samples[at].0.push(delays.quantile(*share));
                }
            }
        }
        for (name, _, samples) in figures {
            let cells = samples.iter().map(|sample| sample.with_spread(""));
            print_row(&Vec::from_iter([load.into(), name.into()].into_iter().chain(cells)));
        }
    }
    Ok(())
}

async fn delays(subject: &Subject, streams: usize) -> anyhow::Result<Sample> {
    let job = |number| chat(&question(number), TOKENS, json!({"seed": number}));
    let answers = try_join_all((0..streams).map(|at| subject.callers[0].stream(job(at)))).await?;
    let (notes, mut delays) = (subject.engines[0].take_notes(), Sample::default());
    for (received, seed) in answers.into_iter().zip(0..) {
        ensure!(received.text == WORD.1.repeat(TOKENS as usize), "a wrong answer");
        for (sent, count) in notes.sent.get(&seed).context("a seed was lost")?.iter().zip(1..) {
            let at =
                received.arrivals.partition_point(|(_, length)| *length < count * WORD.1.len());
            delays.0.push((received.arrivals[at].0 - *sent).as_secs_f64() * 1e3);
        }
    }
    Ok(delays)
}

/// One at a time, and each of them new.
async fn send_huge(
    address: &Address,
    seed: u64,
    mut stop: oneshot::Receiver<()>,
) -> anyhow::Result<()> {
    let (caller, mut prose) = (Caller::connect(address).await?, Prose::new(seed));
    let (text, mut clock) = (prose.text(1_000_000), tokio::time::interval(HUGE_PROMPT_EVERY));
    clock.set_missed_tick_behavior(MissedTickBehavior::Delay);
    while stop.try_recv() == Err(oneshot::error::TryRecvError::Empty) {
        clock.tick().await;
        caller.stream(chat(&[message("user", &(prose.text(100) + &text))], 1, json!({}))).await?;
    }
    Ok(())
}
