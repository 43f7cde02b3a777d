//! Recorded chat traffic on eight engines: their cache hits, as a share of one pooled cache's.

use std::path::Path;
use std::time::Duration;

use anyhow::Context;
use futures_util::{StreamExt, TryStreamExt, stream};
use serde::Deserialize;
use serde_json::json;
use tokio::time::{Instant, sleep_until};

use crate::Bench;
use crate::caller::{chat, message};
use crate::engine::{Behaviour, Engine};
use crate::prose::Prose;
use crate::report::{figure, print_head, print_row};
use crate::subject::{Kind, Subject};

const ENGINES: usize = 8;
/// Prompts are a quarter of their size and time runs 40 times faster, so that two cores can keep up.
const BLOCK_TOKENS: usize = 512;
const BLOCK_BYTES: usize = 512;
const SPEED: u32 = 40;
const TOKEN_MS: u64 = 20;
/// About 2,000 blocks.
const CACHE_TOKENS: usize = 250_000;

const fn inferry(workers: usize, flags: &'static [&'static str]) -> Kind {
    Kind::Inferry { workers, gateways: 1, flags }
}

/// With the callers that send the jobs as fast as they can, if not at their recorded times.
const SUBJECTS: [(&str, Kind, Option<usize>); 4] = [
    ("SMG `cache_aware`", Kind::Smg { gateways: 1, flags: &["--policy", "cache_aware"] }, None),
    ("inferry, 1 worker", inferry(1, &[]), None),
    ("inferry, 8 workers", inferry(8, &[]), None),
    (
        "inferry, 8 workers of 4 slots, 64 callers",
        inferry(8, &["--max-concurrency", "4"]),
        Some(64),
    ),
];

/// A line of a trace in Mooncake's format.
#[derive(Deserialize)]
struct Line {
    timestamp: u64,
    input_length: usize,
    output_length: u32,
    /// Equal ids are equal prefixes.
    hash_ids: Vec<u64>,
}

pub async fn run(bench: &Bench, path: &Path) -> anyhow::Result<()> {
    let text = std::fs::read_to_string(path).with_context(|| format!("--trace {path:?}"))?;
    let lines =
        serde_json::Deserializer::from_str(&text).into_iter().collect::<Result<Vec<Line>, _>>();
    let lines = lines.with_context(|| format!("--trace {path:?}"))?;

    let behaviour = |cache_tokens| Behaviour { cache_tokens, ..Behaviour::paced(TOKEN_MS) };
    let pooled =
        Subject::start(bench, inferry(1, &[]), &behaviour(ENGINES * CACHE_TOKENS), 1).await?;
    let (best, _) = replay(pooled, &lines, Some(64)).await?;
    let title =
        format!("Recorded traffic, of which one pooled cache has {}%", figure(100.0 * best));
    print_head(&title, &["", "Of the pooled cache's hits", "Busiest ÷ mean"]);
    for (name, kind, callers) in SUBJECTS {
        let subject = Subject::start(bench, kind, &behaviour(CACHE_TOKENS), ENGINES).await?;
        let (cached, balance) = replay(subject, &lines, callers).await?;
        print_row(&[name.into(), figure(100.0 * cached / best) + "%", figure(balance)]);
    }
    Ok(())
}

/// The share of cached tokens, and the busiest engine's calls over the mean.
async fn replay(
    subject: Subject,
    lines: &[Line],
    callers: Option<usize>,
) -> anyhow::Result<(f64, f64)> {
    let (began, first) = (Instant::now(), lines.first().context("the trace is empty")?.timestamp);
    let due = stream::iter(lines).then(async |line| {
        if callers.is_none() {
            sleep_until(
                began + Duration::from_millis(line.timestamp.saturating_sub(first)) / SPEED,
            )
            .await;
        }
        Ok(line)
    });
    let caller = &subject.callers[0];
    let sending = due.try_for_each_concurrent(callers, async |line| {
        let mut prompt =
            String::from_iter(line.hash_ids.iter().map(|&id| Prose::new(id).text(BLOCK_BYTES)));
        prompt.truncate(line.input_length.max(1) * BLOCK_BYTES / BLOCK_TOKENS);
        let tokens = line.output_length.div_ceil(SPEED).max(1);
        caller.stream(chat(&[message("user", &prompt)], tokens, json!({}))).await.map(drop)
    });
    subject.measure(sending).await?;

    let notes = Vec::from_iter(subject.engines.iter().map(Engine::take_notes));
    let cached: usize = notes.iter().map(|notes| notes.cached_tokens).sum();
    let all: usize = notes.iter().map(|notes| notes.prompt_tokens).sum();
    let busiest = notes.iter().map(|notes| notes.calls).max().unwrap_or(0);
    Ok((cached as f64 / all as f64, (busiest * notes.len()) as f64 / lines.len() as f64))
}
