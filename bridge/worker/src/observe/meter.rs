//! One job's mark on the metrics, its trace and the log, read off the events that it sends.

use std::sync::Arc;

use inferry_schemas::{Event, FinishReason, Job, JobError, JobKind, Tenant, TraceContext, Usage};
use inferry_telemetry::{Span, SpanKind};
use inferry_text::Plan;
use parking_lot::Mutex;
use tokio::time::Instant;

use super::Counts;
use super::tenants::Account;
use crate::OpenJob;

pub(crate) struct Meter {
    counts: Arc<Counts>,
    kind: JobKind,
    arrived: Instant,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// `None` once the job has ended.
    account: Option<Box<Account>>,
    span: Span,
    /// What the job does before its `start`.
    step: Span,
    is_waiting: bool,
    is_continuation: bool,
    has_token: bool,
    /// The server of its latest call.
    engine: Option<Box<str>>,
    choices: Vec<Choice>,
}

#[derive(Clone, Copy, Default)]
struct Choice {
    last_token: Option<Instant>,
    finish: Option<FinishReason>,
}

/// What a trace shows of a job's fields.
pub(crate) struct Asked {
    max_tokens: Option<i64>,
    pub resumes: bool,
    n: Option<i64>,
    seed: Option<i64>,
    stream: Option<bool>,
    temperature: Option<f64>,
    top_p: Option<f64>,
    top_k: Option<i64>,
    frequency_penalty: Option<f64>,
    presence_penalty: Option<f64>,
}

impl Asked {
    pub fn of(job: &Job) -> Self {
        let Job {
            n,
            seed,
            stream,
            temperature,
            top_p,
            top_k,
            frequency_penalty,
            presence_penalty,
            ..
        } = *job;
        let max_tokens = job.max_completion_tokens.or(job.max_tokens);
        let resumes = job.resume.as_ref().is_some_and(|resume| !resume.is_empty());
        Self {
            max_tokens,
            resumes,
            n,
            seed,
            stream,
            temperature,
            top_p,
            top_k,
            frequency_penalty,
            presence_penalty,
        }
    }
}

impl Meter {
    pub fn new(
        counts: &Arc<Counts>,
        kind: JobKind,
        tenant: &Tenant,
        arrived: Instant,
        parent: Option<TraceContext>,
    ) -> Self {
        let operation = match kind {
            JobKind::Chat => "chat",
            JobKind::Completion => "text_completion",
            JobKind::Embedding => "embeddings",
        };
        let model = &counts.model;
        let mut span =
            Span::start(SpanKind::Server, parent.as_ref(), || format!("{operation} {model}"));
        span.set("gen_ai.operation.name", operation);
        span.set("gen_ai.provider.name", "inferry");
        span.set_text("gen_ai.request.model", model);
        span.set_text("inferry.worker", &counts.worker);
        span.set_text("inferry.tenant", tenant.as_str());
        let (counts, account) =
            (Arc::clone(counts), Account::open(&counts.tenants, tenant.clone()));
        counts.waiting.inc();
        account.waiting().inc();
        let (step, account) = (span.child("queue"), Some(Box::new(account)));
        let state = State { account, step, span, is_waiting: true, ..State::default() };
        Self { counts, kind, arrived, state: state.into() }
    }

    /// A batch's row counts as backlog, and not as a job that waits.
    pub fn of_row(counts: &Arc<Counts>, kind: JobKind, tenant: &Tenant) -> Self {
        let meter = Self::new(counts, kind, tenant, Instant::now(), None);
        meter.stop_waiting(&mut meter.state.lock());
        meter
    }

    /// The parent of the job's engine calls.
    pub fn trace(&self) -> Option<TraceContext> {
        self.state.lock().span.context().cloned()
    }

    pub fn note_parsed(&self, job: &Asked, id: &str, is_continuation: bool) {
        tracing::Span::current().record("id", id);
        let state = &mut *self.state.lock();
        state.is_continuation = job.resumes;
        state.bill(|it| (it.record.job_id, it.is_continuation) = (id.to_owned(), is_continuation));
        let span = &mut state.span;
        span.set_text("gen_ai.response.id", id);
        span.set_some("gen_ai.request.max_tokens", job.max_tokens);
        span.set_some("gen_ai.request.choice.count", job.n.filter(|&n| n != 1));
        span.set_some("gen_ai.request.seed", job.seed);
        span.set_some("gen_ai.request.stream", job.stream);
        span.set_some("gen_ai.request.temperature", job.temperature);
        span.set_some("gen_ai.request.top_p", job.top_p);
        span.set_some("gen_ai.request.top_k", job.top_k.map(|k| k as f64));
        span.set_some("gen_ai.request.frequency_penalty", job.frequency_penalty);
        span.set_some("gen_ai.request.presence_penalty", job.presence_penalty);
        span.set_some("inferry.continuation", state.is_continuation.then_some(true));
    }

    pub fn note_placed(&self) {
        let state = &mut *self.state.lock();
        state.step = state.span.child("prepare");
    }

    pub fn note_call(&self, plan: &Plan, index: usize) {
        self.state.lock().bill(|account| match plan.input_tokens(index) {
            Some(tokens) => account.note_input(tokens),
            None => account.note_call(plan.prompt_tokens(), plan.resumed_tokens()),
        });
    }

    pub fn note_engine(&self, engine: Box<str>) {
        self.state.lock().engine = Some(engine);
    }

    /// `None` until the job is parsed, and once it has ended.
    pub fn describe(&self) -> Option<OpenJob> {
        let state = self.state.lock();
        let account = state.account.as_ref().filter(|it| !it.record.job_id.is_empty())?;
        let record = &account.record;
        Some(OpenJob {
            id: record.job_id.clone(),
            tenant: record.tenant.to_string(),
            model: self.counts.model.clone(),
            worker: self.counts.worker.clone(),
            state: if account.has_called { "running" } else { "waiting" }.to_owned(),
            age_ms: self.arrived.elapsed().as_millis() as u64,
            prompt_tokens: account.prompt_tokens(),
            completion_tokens: record.completion_tokens,
        })
    }

    pub fn note_images(&self, tokens: u64) {
        self.state.lock().bill(|account| account.note_input(tokens));
    }

    /// The input's call has ended, and not in an error.
    pub fn note_embedded(&self, tokens: u64) {
        self.state.lock().bill(|account| account.charge_prompts(tokens));
    }

    pub fn note_withheld(&self, tokens: usize) {
        self.state.lock().bill(|account| account.note_withheld(tokens as u64));
    }

    pub fn note_cached(&self, tokens: u64) {
        self.state.lock().bill(|account| account.note_cached(tokens));
    }

    /// This is on every token's way: it looks nothing up, and reads no clock.
    pub fn note(&self, event: &Event, now: Instant) {
        let (state, counts) = (&mut *self.state.lock(), &*self.counts);
        let seconds = |since: Instant| (now - since).as_secs_f64();
        match event {
            Event::Start(start) => {
                self.stop_waiting(state);
                state.step = Span::default();
                counts.queue_time.observe(seconds(self.arrived));
                state.bill(|account| account.note_start(now - self.arrived));
                counts.continuations.inc_by(state.is_continuation.into());
                state.span.set_text("gen_ai.response.model", &start.model);
            }
            Event::Delta(delta) => {
                let index = delta.index as usize;
                if state.choices.len() <= index {
                    state.choices.resize(index + 1, Choice::default());
                }
                let choice = &mut state.choices[index];
                choice.finish = delta.finish_reason;
                if delta.token_ids.is_empty() {
                    return;
                }
                counts.completion_tokens.inc_by(delta.token_ids.len() as u64);
                if let Some(last) = choice.last_token.replace(now) {
                    counts.token_gap.observe(seconds(last));
                } else if !std::mem::replace(&mut state.has_token, true) {
                    counts.first_token.observe(seconds(self.arrived));
                    let time = (now - self.arrived).as_millis();
                    state.bill(|account| account.record.first_token_ms = Some(time));
                    state.span.set("gen_ai.response.time_to_first_chunk", seconds(self.arrived));
                }
                state.bill(|account| account.note_sent(delta.token_ids.len() as u64));
            }
            _ => {}
        }
    }

    pub fn note_replay(&self, is_served: bool) {
        self.counts.replay(is_served).inc();
    }

    /// The worker that takes the job counts it.
    pub fn note_moved(&self) {
        tracing::debug!("moved to another worker");
        self.counts.moves.inc();
        self.end().span.set("inferry.moved", true);
    }

    /// For an attempt that ends with no last frame, as a row's may.
    pub fn abandon(&self, outcome: &str) {
        if let Some(account) = self.end().account.filter(|account| account.has_called) {
            account.close(outcome, self.arrived.elapsed());
        }
    }

    pub fn close(&self, outcome: &Result<Usage, JobError>) {
        let (State { mut span, choices, account, engine, .. }, counts) =
            (self.end(), &*self.counts);
        let finishes = || choices.iter().filter_map(|choice| choice.finish);
        let (word, code) = match outcome {
            Ok(_) if finishes().any(|it| it == FinishReason::Cancelled) => ("cancelled", 200),
            Ok(_) => ("done", 200),
            Err(error) => (error.kind.as_str(), error.code),
        };
        counts.outcome(self.kind, word, code).inc();
        let record = account.as_ref().filter(|it| it.has_called).map(|it| &it.record);
        let line = Line {
            engine: engine.as_deref(),
            queue_ms: record.map(|it| it.queue_ms as u64),
            first_token_ms: record.and_then(|it| it.first_token_ms).map(|ms| ms as u64),
            finish_reason: finishes().next_back().map(finish_word),
            ms: self.arrived.elapsed().as_millis() as u64,
        };
        line.log(outcome);
        account.into_iter().for_each(|account| account.close(word, self.arrived.elapsed()));
        if let Some(endpoint) = counts.endpoint(self.kind) {
            endpoint.record(self.arrived.elapsed(), outcome.as_ref().err());
        }
        let Ok(usage) = outcome else { return span.fail(word) };
        counts.job_time.observe(self.arrived.elapsed().as_secs_f64());
        counts.prompt_tokens.inc_by(usage.prompt_tokens);
        counts.cached_tokens.inc_by(usage.cached_tokens);
        counts.reasoning_tokens.inc_by(usage.reasoning_tokens);
        span.set_count("gen_ai.usage.input_tokens", usage.prompt_tokens);
        span.set_count("gen_ai.usage.output_tokens", usage.completion_tokens);
        span.set_count("gen_ai.usage.cache_read.input_tokens", usage.cached_tokens);
        span.set_count("gen_ai.usage.reasoning.output_tokens", usage.reasoning_tokens);
        span.set_list("gen_ai.response.finish_reasons", finishes().map(finish_word));
    }

    /// The meter lives on with the frames that are kept for `replay`, so it lets go of the rest.
    fn end(&self) -> State {
        let state = &mut *self.state.lock();
        self.stop_waiting(state);
        std::mem::take(state)
    }

    fn stop_waiting(&self, state: &mut State) {
        if std::mem::take(&mut state.is_waiting) {
            self.counts.waiting.dec();
            state.bill(|account| account.waiting().dec());
        }
    }
}

impl State {
    fn bill(&mut self, change: impl FnOnce(&mut Account)) {
        if let Some(account) = &mut self.account {
            change(account);
        }
    }
}

impl Drop for Meter {
    fn drop(&mut self) {
        self.abandon("cancelled");
    }
}

/// What a job's log line has beside its outcome, and its span's id and tenant.
struct Line<'a> {
    engine: Option<&'a str>,
    queue_ms: Option<u64>,
    first_token_ms: Option<u64>,
    /// Of its last choice.
    finish_reason: Option<&'static str>,
    ms: u64,
}

impl Line<'_> {
    fn log(self, outcome: &Result<Usage, JobError>) {
        let Self { engine, queue_ms, first_token_ms, finish_reason, ms } = self;
        match outcome {
            Ok(Usage { prompt_tokens, completion_tokens, .. }) => tracing::info!(
                prompt_tokens,
                completion_tokens,
                ms,
                engine,
                queue_ms,
                first_token_ms,
                finish_reason,
                "done"
            ),
            Err(JobError { code: code @ 500.., kind, message, param: None, .. }) => {
                tracing::warn!(
                    code,
                    kind,
                    cause = message,
                    ms,
                    engine,
                    queue_ms,
                    first_token_ms,
                    "failed"
                );
            }
            // Where the job is at fault, the message may quote it.
            Err(JobError { code, kind, param, .. }) => {
                tracing::info!(code, kind, param, ms, engine, queue_ms, first_token_ms, "failed");
            }
        }
    }
}

fn finish_word(reason: FinishReason) -> &'static str {
    match reason {
        FinishReason::Stop => "stop",
        FinishReason::Length => "length",
        FinishReason::ToolCalls => "tool_calls",
        FinishReason::Cancelled => "cancelled",
        _ => "unknown",
    }
}
