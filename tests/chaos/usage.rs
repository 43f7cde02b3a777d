//! The workers' usage records, kept in a stream on all three servers.

use std::collections::BTreeMap;
use std::time::Duration;

use async_nats::jetstream::{self, stream};
use inferry_schemas::Answer;
use inferry_testkit::in_time;
use serde_json::Value;

const STREAM: &str = "usage";

pub struct Ledger(jetstream::Context);

impl Ledger {
    pub async fn open(nats: async_nats::Client) -> Self {
        let config = stream::Config {
            name: STREAM.into(),
            subjects: vec!["llm.usage.v1.>".into()],
            num_replicas: 3,
            allow_direct: true,
            duplicate_window: Duration::from_secs(3600),
            ..stream::Config::default()
        };
        let jetstream = jetstream::new(nats);
        let mut every = tokio::time::interval(Duration::from_millis(250));
        let made = async {
            while jetstream.create_stream(config.clone()).await.is_err() {
                every.tick().await;
            }
        };
        in_time("JetStream's leader", made).await;
        Self(jetstream)
    }

    /// Each worker numbers its records, so a lost one leaves a gap.
    async fn records(&self) -> Result<Vec<Value>, String> {
        let stream = self.0.get_stream(STREAM).await.map_err(|error| error.to_string())?;
        let (mut records, mut numbers) = (Vec::new(), BTreeMap::<_, Vec<usize>>::new());
        for at in 1..=stream.cached_info().state.last_sequence {
            let message = stream.direct_get(at).await.map_err(|error| error.to_string())?;
            let id = message.headers.get("Nats-Msg-Id").unwrap().as_str();
            let (worker, number) = id.rsplit_once('-').unwrap();
            numbers.entry(worker.to_owned()).or_default().push(number.parse().unwrap());
            records.push(serde_json::from_slice(&message.payload).unwrap());
        }
        for (worker, mut numbers) in numbers {
            numbers.sort();
            if let Some((_, lost)) = numbers.iter().zip(1..).find(|(got, wanted)| *got != wanted) {
                return Err(format!("record {lost} of worker {worker} is missing or there twice"));
            }
        }
        Ok(records)
    }

    pub async fn assert_adds_up_to(&self, answers: &[Answer]) {
        let count = |record: &Value, field: &str| record[field].as_u64().unwrap();
        // A worker's last records leave no gap while they are missing.
        let lacks_some = |records: &Vec<Value>| {
            answers.iter().any(|answer| {
                let own = records.iter().filter(|record| record["job_id"] == *answer.id);
                own.map(|it| count(it, "completion_tokens")).sum::<u64>()
                    < answer.usage.completion_tokens
            })
        };
        let mut records = self.records().await;
        // A worker sends again what may be lost, some seconds after a fault.
        let mut every = tokio::time::interval(Duration::from_secs(1));
        for _ in 0..20 {
            if records.as_ref().map_or(true, lacks_some) {
                every.tick().await;
                records = self.records().await;
            }
        }
        let mut records = records.unwrap();
        let all = ["prompt_tokens", "resumed_tokens", "completion_tokens"];
        let attempts = records.len();

        let mut for_nobody = [0; 2];
        let mut by_id = BTreeMap::<_, Vec<&Answer>>::new();
        answers.iter().for_each(|answer| by_id.entry(&answer.id).or_default().push(answer));
        for (id, answers) in by_id {
            let own = Vec::from_iter(records.extract_if(.., |record| record["job_id"] == **id));
            let (usage, times) = (answers[0].usage, answers.len() as u64);
            // The attempt that ended an answer had all its other tokens from the earlier ones.
            let is_whole = |record: &&Value| {
                all.iter().map(|field| count(record, field)).sum::<u64>()
                    == usage.prompt_tokens + usage.completion_tokens
            };
            let mut done = own.iter().filter(|record| record["outcome"] == "done");
            assert!(done.all(|it| is_whole(&it)), "{own:?}");
            let wanted = [(all[0], usage.prompt_tokens), (all[2], usage.completion_tokens)];
            for (extra, (field, wanted)) in for_nobody.iter_mut().zip(wanted) {
                let billed: u64 = own.iter().map(|record| count(record, field)).sum();
                assert!(billed >= wanted * times, "{field} of {usage:?}: {own:?}");
                assert!(own.len() as u64 > times || billed == wanted * times, "{own:?}");
                *extra += billed - wanted * times;
            }
        }
        let [prompt, sampled] = for_nobody;
        println!("{attempts} records; for nobody: {prompt} prompt and {sampled} sampled tokens");
        println!("and {} records of abandoned jobs", records.len());
    }
}
