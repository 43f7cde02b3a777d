//! What one caller's input costs the others, and how well a limit on tokens holds.

use std::time::Duration;

use futures_util::future::{join_all, try_join};
use inferry_client::PreparedJob;
use inferry_local::DEMO_MODEL;
use serde_json::{Value, json};
use tokio::time::{Instant, sleep, sleep_until};

use crate::Bench;
use crate::caller::{Address, Caller, KEY, chat, message, question};
use crate::engine::Behaviour;
use crate::prose::Prose;
use crate::report::{figure, print_head, print_row};
use crate::subject::{Kind, Subject};

const TOKENS_PER_MINUTE: usize = 60_000;
const ANSWER_TOKENS: u32 = 100;

pub async fn inputs(bench: &Bench) -> anyhow::Result<()> {
    let objects = |count, padding| {
        let unknown = json!({"a": vec![json!({"a": 0}); count], "b": "x".repeat(padding)});
        chat(&question(0), 1, json!({"chat_template_kwargs": unknown}))
    };
    let mut prose = Prose::new(0);
    let turns = Vec::from_iter((0..29_000).map(|_| message("user", &prose.text(970))));
    let inputs = [
        ("A short chat", chat(&question(0), 1, json!({}))),
        ("16 MB: two million `{\"a\":0}`", objects(2_000_000, 0)),
        ("16 MB, with as many of them as it may have", objects(199_000, 14_400_000)),
        ("A prompt of 30 MB", chat(&[message("user", &prose.text(30_000_000))], 1, json!({}))),
        ("A chat of 29 MB, in 29,000 messages", chat(&turns, 1, json!({}))),
    ];
    let others = ["Others' longest pause, ms", "Others' slowest 20 kB job, ms"];
    let own = ["Input", "Over", "Status", "Seconds", "Worker, MiB", "Gateway, MiB"];
    print_head("One caller's input", &[&own[..], &others].concat());
    for (name, job) in inputs {
        for way in ["HTTP", "NATS"] {
            let behaviour = Behaviour { context_length: 8192, ..Behaviour::paced(5) };
            let subject = Subject::start(bench, Kind::HTTP, &behaviour, 1).await?;
            let address =
                if way == "HTTP" { subject.addresses[0].clone() } else { subject.bus()? };
            let (cells, usage) = subject.measure(beside_others(&subject, address, &job)).await?;
            let memory = usage.iter().take(2).map(|(_, usage)| figure(usage.peak_mib));
            let [status, seconds, pause, slowest] = cells;
            let row = [name.into(), way.into(), status, seconds].into_iter().chain(memory);
            print_row(&Vec::from_iter(row.chain([pause, slowest])));
        }
    }
    Ok(())
}

async fn beside_others(
    subject: &Subject,
    address: Address,
    job: &Value,
) -> anyhow::Result<[String; 4]> {
    let (body, (sender, mut outcome)) = (job.to_string(), tokio::sync::watch::channel(None));
    let sending = crate::on_own_thread(async move || {
        let caller = Caller::connect(&address).await?;
        let mut began = Instant::now();
        let status = match caller {
            Caller::Http { client, url } => {
                client.post(url).bearer_auth(KEY).body(body).send().await?.status().as_u16()
            }
            Caller::Plain(_) => anyhow::bail!("a plain caller can't send a job in parts"),
            Caller::Nats(client) => {
                let job = PreparedJob::new(serde_json::from_str(&body)?)?;
                began = Instant::now();
                match client.stream_prepared(DEMO_MODEL, job).await?.answer().await {
                    Err(inferry_client::Error::Job(error)) => error.code,
                    outcome => outcome.map(|_| 200)?,
                }
            }
        };
        Ok(sender.send(Some((status, began.elapsed())))?)
    });
    let is_over = || outcome.borrow().is_some();
    let streams = async {
        let mut longest = Duration::ZERO;
        loop {
            let received = subject.callers[0].stream(chat(&question(1), 600, json!({}))).await?;
            let pauses = received.arrivals.windows(2).map(|pair| pair[1].0 - pair[0].0);
            longest = pauses.fold(longest, Duration::max);
            if is_over() {
                return anyhow::Ok(longest);
            }
        }
    };
    let jobs = async {
        let (caller, mut prose) = (as_tenant(subject, "other").await?, Prose::new(1));
        let mut slowest = Duration::ZERO;
        while slowest.is_zero() || !is_over() {
            let job = chat(&[message("user", &prose.text(20_000))], 1, json!({}));
            let began = Instant::now();
            caller.stream(job).await?;
            slowest = slowest.max(began.elapsed());
        }
        Ok(slowest)
    };
    let (pause, slowest) = try_join(streams, jobs).await?;
    sending.await??;
    let (status, time) = outcome.borrow_and_update().unwrap_or_default();
    let ms = |time: Duration| figure(time.as_secs_f64() * 1e3);
    Ok([status.to_string(), figure(time.as_secs_f64()), ms(pause), ms(slowest)])
}

pub async fn quota(bench: &Bench) -> anyhow::Result<()> {
    let policy = tempfile::NamedTempFile::new()?;
    std::fs::write(&policy, format!("[tenants.limited]\ntokens_per_minute = {TOKENS_PER_MINUTE}"))?;
    let flags = vec!["--policy", policy.path().display().to_string().leak()].leak();
    let kind = Kind::Inferry { workers: 3, gateways: 0, flags };
    let subject = Subject::start(bench, kind, &Behaviour::paced(5), 3).await?;
    let caller = &as_tenant(&subject, "limited").await?;
    let retrying = async |number| {
        loop {
            if caller.stream(chat(&question(number), ANSWER_TOKENS, json!({}))).await.is_err() {
                sleep(Duration::from_millis(250)).await;
            }
        }
    };
    let tokens = || {
        let notes = subject.engines.iter().map(|engine| engine.take_notes());
        notes.map(|it| it.prompt_tokens + it.calls * ANSWER_TOKENS as usize).sum::<usize>()
    };
    let count = async {
        let (began, _earlier) = (Instant::now(), tokens());
        print_head("A limit of 60,000 tokens a minute", &["Minute", "Tokens", "Of the limit"]);
        for minute in 1..=4 {
            sleep_until(began + Duration::from_secs(60 * minute)).await;
            let spent = tokens();
            let share = figure(spent as f64 / TOKENS_PER_MINUTE as f64);
            print_row(&[minute.to_string(), spent.to_string(), share]);
        }
    };
    tokio::select! {
        _ = join_all((0..32).map(retrying)) => Ok(()),
        () = count => Ok(()),
    }
}

async fn as_tenant(subject: &Subject, name: &str) -> anyhow::Result<Caller> {
    Ok(match Caller::connect(&subject.bus()?).await? {
        Caller::Nats(client) => Caller::Nats(client.with_tenant(name.parse()?)),
        other => other,
    })
}
