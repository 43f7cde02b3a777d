#![cfg(test)]

mod answers;
mod calls;
mod families;
mod fitting;
mod forcing;
mod guides;
mod harmony;
mod images;
mod learning;
mod loading;
mod near_misses;
mod oracles;
mod oversized;
mod properties;
mod ranked;
mod real_templates;
mod reasoning;
mod references;
mod resume;
mod round_trip;
mod specials;
mod templates;
mod tokenizing;
mod tools;
mod validation;
mod wheel;

use std::sync::Arc;

use inferry_generation::{Capabilities, EngineInfo, Finish, Step, Token};
use inferry_schemas::{Choice, Done, Event, Fold, Job, JobError};
use inferry_text::{Files, Model, ModelOptions, Plan};
use serde_json::Value;

const FRAME_BYTES: usize = 1 << 20;

fn engine() -> EngineInfo {
    EngineInfo {
        model: None,
        tokenizer: None,
        context_length: 512,
        vocab_size: None,
        eos_token_ids: Vec::new(),
        weights: Default::default(),
        capabilities: Capabilities {
            hidden_states: false,
            seeds: i32::MIN.into()..=i32::MAX.into(),
            unset_seed: Some(-1),
            max_logit_bias: 4,
            max_masked_tokens: 4,
            ..Capabilities::full("the engine")
        },
    }
}

fn load_on(files: &Files, engine: EngineInfo) -> Arc<Model> {
    let options = ModelOptions { name: "toy".to_owned(), ..ModelOptions::default() };
    Arc::new(Model::load(files, options, engine).unwrap())
}

fn load(files: &Files) -> Arc<Model> {
    load_on(files, engine())
}

fn with_file(mut files: Files, name: &str, content: impl ToString) -> Files {
    files.insert(name.to_owned(), content.to_string().into_bytes());
    files
}

fn merged(mut job: Value, fields: &Value) -> Value {
    job.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
    job
}

fn try_plan(model: &Arc<Model>, job: &Value) -> Result<Plan, JobError> {
    let job = Job::from_json(job.to_string().as_bytes())?;
    model.plan(job.kind(), &job)
}

fn plan(model: &Arc<Model>, job: &Value) -> Plan {
    try_plan(model, job).unwrap()
}

/// A step whose tokens each have a logprob that follows from their id.
fn step(ids: &[u32]) -> Step {
    let scored = |&id: &u32| Token { id, logprob: Some(-(id as f32)), top: vec![(1, -0.5)] };
    Step { tokens: ids.iter().map(scored).collect(), ..Step::default() }
}

fn finish(finish: Finish) -> Step {
    Step { finish: Some(finish), ..Step::default() }
}

/// One step for each id, then the engine's `stop`.
fn one_by_one(ids: &[u32]) -> Vec<Step> {
    ids.iter().map(|&id| step(&[id])).chain([finish(Finish::Stop)]).collect()
}

/// The first choice's events. An error is the last of them.
fn events(plan: &Plan, steps: Vec<Step>, frame_bytes: usize) -> Vec<Event> {
    let (mut choice, mut events) = (plan.choice(0, frame_bytes), Vec::new());
    let outcome = std::iter::once(Step::default()).chain(steps).try_for_each(|step| {
        choice.accept(step)?;
        while let Some(event) = choice.next_event()? {
            events.push(event);
        }
        Ok(())
    });
    events.extend(outcome.err().map(Event::Error));
    events
}

fn fold(events: Vec<Event>) -> Result<Choice, JobError> {
    let mut fold = Fold::default();
    let mut events = events.into_iter().chain([Event::Done(Done::default())]);
    Ok(events.find_map(|event| fold.push(event)).unwrap()?.choices.remove(0))
}

fn answer(model: &Arc<Model>, job: &Value, steps: Vec<Step>) -> Choice {
    fold(events(&plan(model, job), steps, FRAME_BYTES)).unwrap()
}

fn ids(text: &str) -> Vec<u32> {
    text.bytes().map(u32::from).collect()
}
