//! What the engines' cache events gain, where caches are far too small for the guess.

use futures_util::future::try_join_all;
use rand::RngExt;
use serde_json::json;

use crate::Bench;
use crate::caller::{chat, message};
use crate::engine::{Behaviour, Engine};
use crate::prose::Prose;
use crate::report::{Sample, print_head, print_row};
use crate::subject::{Kind, Subject};

const ENGINES: usize = 4;
const DOCUMENTS: u64 = 60;
const DOCUMENT_BYTES: usize = 8000;
/// About ten documents.
const CACHE_TOKENS: usize = 22_000;
const USERS: u64 = 24;
const QUESTIONS: usize = 50;

pub async fn run(bench: &Bench) -> anyhow::Result<()> {
    print_head("Questions on documents", &["", "Cached, by the guess", "With events"]);
    for (name, workers) in [("1 worker", 1), ("4 workers", ENGINES)] {
        let mut shares = [Sample::default(), Sample::default()];
        for round in 0..bench.args.rounds {
            for (has_events, shares) in [false, true].into_iter().zip(&mut shares) {
                let behaviour =
                    Behaviour { cache_tokens: CACHE_TOKENS, has_events, ..Behaviour::paced(20) };
                let kind = Kind::Inferry { workers, gateways: 0, flags: &[] };
                let subject = Subject::start(bench, kind, &behaviour, ENGINES).await?;
                shares.0.push(cached_percent(&subject, 1000 * round).await?);
            }
        }
        print_row(&[name.into(), shares[0].with_spread("%"), shares[1].with_spread("%")]);
    }
    Ok(())
}

async fn cached_percent(subject: &Subject, seed: u64) -> anyhow::Result<f64> {
    let documents =
        Vec::from_iter((0..DOCUMENTS).map(|it| Prose::new(seed + it).text(DOCUMENT_BYTES)));
    let user = async |number| {
        let mut prose = Prose::new(seed + DOCUMENTS + number);
        for _ in 0..QUESTIONS {
            // The first few are asked about most.
            let at = prose.random.random::<f64>().powi(2) * DOCUMENTS as f64;
            let messages =
                [message("system", &documents[at as usize]), message("user", &prose.text(100))];
            subject.callers[0]
                .stream(chat(&messages, prose.random.random_range(5..25), json!({})))
                .await?;
        }
        anyhow::Ok(())
    };
    subject.measure(try_join_all((0..USERS).map(user))).await?;
    let notes = Vec::from_iter(subject.engines.iter().map(Engine::take_notes));
    let cached: usize = notes.iter().map(|notes| notes.cached_tokens).sum();
    Ok(100.0 * cached as f64 / notes.iter().map(|notes| notes.prompt_tokens).sum::<usize>() as f64)
}
