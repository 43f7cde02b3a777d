use std::sync::{Arc, LazyLock};

use inferry_generation::{Capabilities, EngineInfo, Finish, Step, Token};
use inferry_schemas::{Choice, Done, Event, FinishReason, Fold, Job};
use inferry_testkit::Toy;
use inferry_text::{Model, ModelOptions, Plan, reasoning_parser_names, tool_parser_names};
use serde_json::{Value, json};

const TEMPLATES: [&str; 3] = [
    include_str!("../seeds/template/framed"),
    include_str!("../seeds/template/literal"),
    include_str!("../seeds/template/tags"),
];

/// One for each named tool format, with the reasoning formats in turn, and some with learnt ones.
static MODELS: LazyLock<Vec<Arc<Model>>> = LazyLock::new(|| {
    let reasonings = reasoning_parser_names().into_iter().filter(|name| *name != "harmony").cycle();
    let pairs = tool_parser_names().into_iter().zip(reasonings);
    let named = pairs.map(|(tools, other)| ModelOptions {
        tool_parser: Some(tools.to_owned()),
        reasoning_parser: Some(if tools == "harmony" { tools } else { other }.to_owned()),
        ..ModelOptions::default()
    });
    let learnt = TEMPLATES.map(|source| load(under(source)).unwrap());
    assert_eq!(learnt.each_ref().map(|model| model.tool_parser()), ["learnt"; 3]);
    named.map(|options| load(options).unwrap()).chain(learnt).collect()
});

fn under(template: &str) -> ModelOptions {
    ModelOptions { chat_template: Some(template.to_owned()), ..ModelOptions::default() }
}

fn load(options: ModelOptions) -> Option<Arc<Model>> {
    let engine = EngineInfo {
        model: None,
        tokenizer: None,
        context_length: 1 << 20,
        vocab_size: None,
        eos_token_ids: Vec::new(),
        weights: Default::default(),
        capabilities: Capabilities::full("the engine"),
    };
    Model::load(&Toy::byte_level(&[]).files(), options, engine).ok().map(Arc::new)
}

/// A template loads or is refused, and whatever format it teaches can be read and forced.
pub fn template(source: &[u8]) {
    let Some(model) = load(under(&String::from_utf8_lossy(source))) else { return };
    for choice in ["auto", "required"] {
        let mut job = tool_chat();
        job["tool_choice"] = choice.into();
        let job: Job = serde_json::from_value(job).unwrap();
        if let Ok(plan) = model.plan(job.kind(), &job) {
            let output = model.describe_formats().concat().replace("\\n", "\n");
            let ids = output.bytes().chain(source.iter().copied()).map(u32::from);
            fold(events(&plan, &Vec::from_iter(ids), Some(Finish::Stop)));
        }
    }
}

/// A body is planned, or refused as the caller's fault.
pub fn job(input: &[u8]) {
    let streams = Job::asks_to_stream(input);
    let planned = Job::from_json(input).and_then(|job| {
        assert_eq!(streams, job.stream == Some(true));
        MODELS[input.len() % MODELS.len()].plan(job.kind(), &job)
    });
    match planned {
        Ok(plan) => {
            assert!(plan.generation(plan.choice_count() - 1).max_tokens > 0);
            let mut choice = plan.choice(0, 1 << 10);
            choice.cancel();
            while choice.next_event().unwrap().is_some() {}
            assert!(choice.is_finished());
        }
        Err(error) => assert!(matches!(error.code, 400 | 409), "{error}"),
    }
}

/// In every format, a model's output gives well-numbered calls, and the same after a continuation.
pub fn scanner(output: &[u8]) {
    let ids: Vec<u32> = output.iter().copied().map(u32::from).collect();
    MODELS.iter().for_each(|model| scan(model, &ids));
}

fn tool_chat() -> Value {
    let properties = json!({"s": {"type": "string"}, "n": {"type": ["integer", "null"]}});
    let tool = json!({"name": "f", "parameters": {"type": "object", "properties": properties}});
    json!({"messages": [{"role": "user", "content": "x"}], "stop": "\n\n\n",
        "tools": [{"type": "function", "function": tool}]})
}

fn scan(model: &Arc<Model>, ids: &[u32]) {
    let mut job = tool_chat();
    let plan_of = |job: &Value| {
        let job: Job = serde_json::from_value(job.clone()).unwrap();
        model.plan(job.kind(), &job).unwrap()
    };

    let plan = plan_of(&job);
    let whole = fold(events(&plan, ids, Some(Finish::Stop)));
    if whole.finish_reason == Some(FinishReason::ToolCalls) {
        for (at, call) in whole.tool_calls.iter().enumerate() {
            assert_eq!((call.index as usize, call.id.is_some()), (at, true));
        }
    }

    let (seen, rest) = ids.split_at(whole.token_ids.len() / 2);
    job["resume"] = json!([{"index": 0, "token_ids": seen}]);
    let later = events(&plan_of(&job), rest, Some(Finish::Stop));
    assert_eq!(fold([events(&plan, seen, None), later].concat()), whole);
}

fn events(plan: &Plan, ids: &[u32], finish: Option<Finish>) -> Vec<Event> {
    let mut choice = plan.choice(0, 1 << 20);
    let tokens = ids.iter().copied().map(Token::from).collect();
    choice.accept(Step { tokens, finish, ..Step::default() }).unwrap();
    std::iter::from_fn(|| choice.next_event().unwrap()).collect()
}

fn fold(events: Vec<Event>) -> Choice {
    let mut fold = Fold::default();
    let mut events = events.into_iter().chain([Event::Done(Done::default())]);
    events.find_map(|event| fold.push(event)).unwrap().unwrap().choices.remove(0)
}
