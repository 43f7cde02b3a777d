//! A worker on a real engine. `./dev real ENGINE` starts the engine and runs these.
//!
//! SGLang is sent no seed, because seeded sampling needs a compiled kernel that this CPU set-up lacks.

#![cfg(test)]

mod embeddings;
mod faults;
mod images;
mod trtllm;

use std::os::unix::process::ExitStatusExt;

use futures_util::TryStreamExt;
use inferry_client::Client;
use inferry_schemas::{Answer, Event, Fold, Job, Message};
use inferry_testkit::vllm_http::{PLAIN, ask, assert_same_answer, rerun};
use inferry_testkit::{Bus, Process, Recording};
use serde_json::{Value, json};

struct Fleet {
    bus: Bus,
    engine: String,
    worker: Process,
}

fn variable(name: &str) -> String {
    std::env::var(name).expect("a variable that `./dev real` sets")
}

async fn worker_on(bus: &Bus) -> Process {
    let flags = variable("REAL_FLAGS");
    bus.worker(env!("CARGO_BIN_EXE_inferry"), &Vec::from_iter(flags.split(' '))).await
}

impl Fleet {
    /// The protocol, the model's name, its context and its tokenizer all come from the engine.
    async fn start() -> Self {
        let bus = Bus::start().await;
        Self { worker: worker_on(&bus).await, bus, engine: variable("REAL_ENGINE") }
    }

    fn is_vllm(&self) -> bool {
        self.engine.starts_with("vllm")
    }

    async fn ask(&self, job: Value) -> Value {
        ask(&self.bus.nats, &job).await
    }

    /// Kills the worker at that frame, and starts another.
    async fn through_a_kill(&mut self, model: &str, job: &Job, seq: u64) -> Answer {
        let client = Client::new(self.bus.nats.clone());
        let (mut frames, mut fold) = (client.stream(model, job).await.unwrap(), Fold::default());
        loop {
            let frame = frames.try_next().await.unwrap().unwrap();
            if frame.seq == seq {
                self.worker.signal("KILL");
                self.worker = worker_on(&self.bus).await;
            }
            if let Some(outcome) = fold.push(frame.event) {
                assert_eq!(frames.continuations(), 1);
                return outcome.unwrap();
            }
        }
    }

    async fn text(&self, mut job: Value) -> String {
        job["messages"] = json!([{"role": "user", "content": "What is the capital of France?"}]);
        (job["temperature"], job["max_tokens"]) = (0.into(), 40.into());
        let result = self.ask(job).await;
        result["choices"][0]["text"].as_str().unwrap_or_else(|| panic!("{result}")).to_owned()
    }
}

async fn over_http(path: &str, body: &Value) -> Value {
    let request = reqwest::Client::new().post(variable("REAL_HTTP") + path);
    let request = request.header("content-type", "application/json").body(body.to_string());
    serde_json::from_slice(&request.send().await.unwrap().bytes().await.unwrap()).unwrap()
}

fn list(value: &Value) -> &[Value] {
    value.as_array().unwrap_or_else(|| panic!("{value}"))
}

#[tokio::test]
#[ignore = "needs a real engine: ./dev real"]
async fn answers_equal_those_of_vllms_http_server() {
    let fleet = Fleet::start().await;
    // SGLang's logprobs come after the bias, and its sampler and context are its own.
    let mut names = Vec::from_iter(
        PLAIN.into_iter().filter(|name| fleet.is_vllm() || !name.contains("logit_bias")),
    );
    if fleet.is_vllm() {
        names.extend(["chat_n3_seed", "chat_choice_neg_inf", "cmpl_beyond_context"]);
    }
    // The other frontend's grammar engine spells this answer in other tokens.
    names.extend((fleet.engine == "vllm-smg").then_some("chat_utf8_split"));
    for name in names {
        assert_same_answer(&fleet.bus.nats, name).await;
    }
    let (ours, theirs) = rerun(&fleet.bus.nats, "cmpl_top_p_0").await;
    // vLLM refuses it, and OpenAI does not.
    assert_eq!((&ours["type"], &theirs["http_status"]), (&json!("result"), &json!(400)));
}

#[tokio::test]
#[ignore = "needs a real engine: ./dev real"]
async fn answers_differ_where_the_docs_say() {
    let fleet = Fleet::start().await;
    let (cut, theirs) = rerun(&fleet.bus.nats, "chat_utf8_cut").await;
    assert_eq!(theirs["response"]["choices"][0]["message"]["content"], "");
    assert_eq!(cut["choices"][0]["text"], "\u{fffd}");

    let (split, _) = rerun(&fleet.bus.nats, "chat_utf8_split").await;
    let entries = list(&split["choices"][0]["logprobs"]);
    let bytes = entries
        .iter()
        .flat_map(|entry| list(&entry["bytes"]))
        .map(|byte| byte.as_u64().unwrap() as u8);
    assert_eq!(String::from_utf8(bytes.collect()).unwrap(), "🦀你好世界é<|im_end|>");
    assert!(entries.iter().all(|entry| entry["bytes"] != json!([])));

    let (biased, _) = rerun(&fleet.bus.nats, "chat_logit_bias_top_logprobs_2").await;
    let tops = list(&biased["choices"][0]["logprobs"][0]["top_logprobs"]);
    let expected = if fleet.is_vllm() { ["The", "Paris"] } else { [" banana", "The"] };
    assert_eq!(biased["choices"][0]["text"], " banana banana");
    assert_eq!(Vec::from_iter(tops.iter().map(|top| &top["token"])), expected);

    let (greedy, theirs) = rerun(&fleet.bus.nats, "cmpl_n3_greedy").await;
    let texts = Vec::from_iter(list(&greedy["choices"]).iter().map(|choice| &choice["text"]));
    assert_eq!(theirs["http_status"], 400);
    assert_eq!(texts, [" Paris. Paris is the largest city in"; 3]);
}

#[tokio::test]
#[ignore = "needs a real engine: ./dev real"]
async fn each_constraint_holds_and_a_bad_one_is_a_400() {
    let fleet = Fleet::start().await;
    let schema = json!({"type": "object", "properties": {"city": {"enum": ["Lyon"]}}, "required": ["city"], "additionalProperties": false});
    let object: Value =
        serde_json::from_str(&fleet.text(json!({"json_schema": schema})).await).unwrap();
    assert_eq!(object, json!({"city": "Lyon"}));
    assert!(
        fleet
            .text(json!({"response_format": {"type": "json_object"}}))
            .await
            .trim_start()
            .starts_with('{')
    );
    let digits = fleet.text(json!({"regex": "[0-9]{3}"})).await;
    assert!(digits.len() == 3 && digits.bytes().all(|byte| byte.is_ascii_digit()), "{digits}");
    assert_eq!(fleet.text(json!({"ebnf": r#"root ::= "No" "pe""#})).await, "Nope");
    let awkward = "a.(b|c)\\ [é]-{1}\t$^*+?";
    assert_eq!(fleet.text(json!({"structured_outputs": {"choice": [awkward]}})).await, awkward);

    let refusal = fleet.ask(json!({"prompt": "x", "regex": "(["})).await;
    assert_eq!((&refusal["code"], &refusal["param"]), (&json!(400), &json!("regex")), "{refusal}");
}

#[tokio::test]
#[ignore = "needs a real engine: ./dev real"]
async fn a_forced_call_is_valid() {
    let parameters = json!({"type": "object", "$defs": {"port": {"enum": ["Brest"]}},
        "properties": {"port": {"$ref": "#/$defs/port"}}, "required": ["port"], "additionalProperties": false});
    let job = json!({
        "messages": [{"role": "user", "content": "When is high tide in Brest?"}],
        "tools": [{"type": "function", "function": {"name": "tide", "parameters": parameters}}],
        "tool_choice": "required", "temperature": 0, "max_tokens": 80,
    });
    let result = Fleet::start().await.ask(job).await;
    let (choice, function) =
        (&result["choices"][0], &result["choices"][0]["tool_calls"][0]["function"]);
    assert_eq!(
        (&choice["finish_reason"], &function["name"]),
        (&json!("tool_calls"), &json!("tide")),
        "{result}"
    );
    let arguments: Value = serde_json::from_str(function["arguments"].as_str().unwrap()).unwrap();
    assert_eq!(arguments, json!({"port": "Brest"}));
}

#[tokio::test]
#[ignore = "needs a real engine: ./dev real"]
async fn endings_give_the_tokens_of_a_direct_call_to_vllm() {
    let fleet = Fleet::start().await;
    for name in ["min_tokens", "ignore_eos", "stop_token_ids"] {
        let recording = Recording::load("vllm-smg", name);
        let mut job = recording.0["request"]["sampling_params"].clone();
        job["prompt"] = recording.0["request"]["tokenized"]["input_ids"].clone();
        let result = fleet.ask(job).await;
        assert_eq!(
            result["choices"][0]["token_ids"],
            json!(recording.token_ids()),
            "{name}: {result}"
        );
    }
}

#[tokio::test]
#[ignore = "needs a real engine: ./dev real"]
async fn every_sampling_field_is_taken() {
    let fleet = Fleet::start().await;
    let job = json!({"prompt": "The capital of France is", "max_tokens": 1, "temperature": 1.5, "top_k": 1, "top_p": 0.9,
        "min_p": 0.1, "frequency_penalty": 0.5, "presence_penalty": 0.5, "repetition_penalty": 1.01});
    assert_eq!(fleet.ask(job).await["choices"][0]["text"], " Paris");

    let result = fleet
        .ask(
            json!({"prompt": "x", "max_tokens": 3, "temperature": 0, "return_hidden_states": true}),
        )
        .await;
    if fleet.engine == "sglang-native" {
        let states = list(&result["choices"][0]["hidden_states"]);
        assert_eq!(Vec::from_iter(states.iter().map(|vector| list(vector).len())), [576; 3]);
    } else {
        assert_eq!(result["code"], 400, "{result}");
    }
}

#[tokio::test]
#[ignore = "needs a real engine: ./dev real"]
async fn vllms_own_fields_are_honoured_or_refused() {
    let fleet = Fleet::start().await;
    let ask = async |mut job: Value| {
        let usual =
            json!({"prompt": "The capital of France is", "max_tokens": 1, "temperature": 0});
        for (field, value) in usual.as_object().unwrap() {
            job.as_object_mut().unwrap().entry(field).or_insert(value.clone());
        }
        fleet.ask(job).await
    };
    let choice = async |job| ask(job).await["choices"][0].take();
    assert_eq!(choice(json!({"top_p": 0, "temperature": 2})).await["text"], " Paris");

    let scored = choice(json!({"prompt_logprobs": 2})).await;
    let echoed = choice(json!({"echo": true, "logprobs": 2})).await;
    let tops = |choice: &Value| {
        let entries = list(&choice["prompt"]["logprobs"]).iter().skip(1);
        Vec::from_iter(entries.flat_map(|it| list(&it["top_logprobs"])).map(|it| it["id"].clone()))
    };
    assert_eq!((tops(&scored).len(), tops(&scored)), (8, tops(&echoed)));
    let long = format!("{}The capital of France is", "Never mind. ".repeat(9000));
    let cut = ask(json!({"prompt": long, "truncate_prompt_tokens": 5})).await;
    assert_eq!(cut["usage"]["prompt_tokens"], 5);
    assert_eq!(cut["choices"][0]["text"], " Paris");

    if fleet.engine.ends_with("native") {
        let mut cached = Vec::new();
        for salt in ["a", "a", "b"] {
            let result = ask(json!({"prompt": vec![583; 300], "cache_salt": salt})).await;
            cached.push(result["usage"]["cached_tokens"].as_u64().unwrap() > 0);
        }
        assert_eq!(cached, [false, true, false]);
    }
    let allowed = ask(json!({"allowed_token_ids": [583]})).await;
    if fleet.engine != "vllm-native" {
        return assert_eq!(allowed["param"], "allowed_token_ids");
    }
    assert_eq!(allowed["choices"][0]["token_ids"], json!([583]));
    let free = choice(json!({"max_tokens": 2})).await;
    let barred = choice(json!({"max_tokens": 4, "bad_words": ["Paris."]})).await;
    assert_eq!(
        (&free["text"], &free["token_ids"][0]),
        (&json!(" Paris."), &barred["token_ids"][0])
    );
    assert_ne!(free["token_ids"][1], barred["token_ids"][1]);
    // The word is cut in two by a continuation.
    let resume = json!([{"index": 0, "token_ids": [free["token_ids"][0]]}]);
    let rest = choice(json!({"max_tokens": 4, "bad_words": ["Paris."], "resume": resume})).await;
    assert_eq!(list(&rest["token_ids"]), &list(&barred["token_ids"])[1..]);
}

#[tokio::test]
#[ignore = "needs a real engine: ./dev real"]
async fn a_prompt_is_scored_and_cached_up_to_the_edge_of_the_context() {
    let fleet = Fleet::start().await;
    let longest = if fleet.is_vllm() { 511 } else { 505 };
    let job = json!({"prompt": vec![582; longest], "echo": true, "logprobs": 20, "max_tokens": 0, "temperature": 0});
    let result = fleet.ask(job).await;
    let logprobs = list(&result["choices"][0]["prompt"]["logprobs"]);
    assert_eq!((logprobs.len(), &result["usage"]["completion_tokens"]), (longest, &json!(0)));
    assert!(
        logprobs[1..].iter().all(|entry| matches!(list(&entry["top_logprobs"]).len(), 19 | 20))
    );
    assert_eq!(fleet.ask(json!({"prompt": vec![582; 512]})).await["code"], 400);

    let job = json!({"prompt": vec![582; longest], "temperature": 0});
    fleet.ask(job.clone()).await;
    assert!(fleet.ask(job).await["usage"]["cached_tokens"].as_u64().unwrap() >= 384);
}

#[tokio::test]
#[ignore = "needs a real engine: ./dev real"]
async fn a_greedy_answer_survives_the_killing_of_its_workers() {
    let mut fleet = Fleet::start().await;
    let (client, model) = (Client::new(fleet.bus.nats.clone()), inferry_local::DEMO_MODEL);
    let mut job = Job::chat([Message::user("Tell a long story about a lighthouse.")]);
    (job.temperature, job.max_tokens) = (Some(0.0), Some(120));
    let undisturbed = client.answer(model, &job).await.unwrap();
    assert_eq!(undisturbed.usage.completion_tokens, 120);

    let (mut frames, mut fold) = (client.stream(model, &job).await.unwrap(), Fold::default());
    let mut tokens = 0;
    let answer = loop {
        let event = frames.try_next().await.unwrap().unwrap().event;
        if let Event::Delta(delta) = &event {
            let before = tokens;
            tokens += delta.token_ids.len();
            if [10, 50].iter().any(|cut| (before..tokens).contains(cut)) {
                fleet.worker.signal("KILL");
                assert_eq!(fleet.worker.exit().await.signal(), Some(9));
                fleet.worker = worker_on(&fleet.bus).await;
            }
        }
        if let Some(outcome) = fold.push(event) {
            break outcome.unwrap();
        }
    };
    assert_eq!(answer.choices, undisturbed.choices);
    assert_eq!(answer.usage.prompt_tokens, undisturbed.usage.prompt_tokens);
    assert_eq!(answer.usage.completion_tokens, 120);
    // The third worker ended it, so both kills came in the middle.
    fleet.worker.logged(&answer.id).await;
}

#[tokio::test]
#[ignore = "needs a real engine: ./dev real"]
async fn a_worker_learns_from_the_engines_events_what_another_has_cached() {
    let other = Fleet::start().await;
    if !other.engine.ends_with("smg") {
        return;
    }
    let (bus, url) = (Bus::start().await, variable("VLLM_URL"));
    let flags = ["--engine", &url, "--engine", &url, "--log", "info,inferry_engine=trace"];
    let mut worker = bus.worker(env!("CARGO_BIN_EXE_inferry"), &flags).await;
    let job = |first: u32| json!({"prompt": Vec::from_iter(first..first + 300), "max_tokens": 8});
    // A new subscriber may miss the first events.
    for first in [5000, 6000, 7000] {
        other.ask(job(first)).await;
    }
    assert!(ask(&bus.nats, &job(7000)).await["usage"]["cached_tokens"].as_u64().unwrap() >= 256);
    let worth: u32 = worker.logged_after("worth: ").await.trim_end_matches(',').parse().unwrap();
    assert!(worth >= 4 * 256, "{worth}");
}
