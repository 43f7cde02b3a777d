//! Jobs that land on any worker, and run at the one that has their prefix.

use futures_util::future::{join_all, select_all};

use crate::*;

/// Long enough for a loaded machine.
const PATIENT: [&str; 2] = ["--affinity-wait-ms", "20000"];

struct Workers {
    bus: Bus,
    engines: Vec<ScriptedEngine>,
    processes: Vec<Process>,
}

impl Workers {
    async fn start(count: usize, flags: &[&str]) -> Self {
        let (bus, engines) =
            (Bus::start().await, (0..count).map(|_| ScriptedEngine::start(script())));
        let engines = Vec::from_iter(engines);
        let start = async |engine: &ScriptedEngine| {
            let own = ["--engine", &engine.url(), "--log", "inferry=debug"];
            let mut process = bus.worker(INFERRY, &[&own, flags].concat()).await;
            process.logged_times("met a worker", count - 1).await;
            process
        };
        let processes = join_all(engines.iter().map(start)).await;
        Self { bus, engines, processes }
    }

    /// Sends a job as a plain request, and waits for its call.
    async fn open(&self, job: &Value) -> (usize, inferry_testkit::Call, Inbox) {
        let subject = if job["messages"].is_null() { COMPLETION } else { CHAT };
        let inbox = self.bus.send(subject, job.to_string()).await;
        let calls = self.engines.iter().map(|engine| Box::pin(engine.next_call()));
        let (call, at, _) = select_all(calls).await;
        (at, call, inbox)
    }

    /// Runs a job to its end, and tells which worker did.
    async fn run(&self, job: &Value) -> usize {
        let (at, call, mut inbox) = self.open(job).await;
        call.answer(&ids("ok"), "stop");
        assert_eq!(inbox.frame().await["choices"][0]["text"], "ok");
        at
    }
}

fn conversation(system: &str, topic: &str, turns: usize) -> Value {
    let mut messages = vec![json!({"role": "system", "content": system})];
    for role in ["user", "assistant"].iter().cycle().take(turns * 2 - 1) {
        messages.push(json!({"role": role, "content": topic.repeat(300)}));
    }
    json!({"messages": messages})
}

#[tokio::test]
async fn jobs_that_share_a_start_or_a_key_reach_one_of_six_workers() {
    let workers = Workers::start(6, &PATIENT).await;
    let families: [fn(usize) -> Value; 5] = [
        |turn| conversation("", "a", turn),
        |turn| conversation(&"Be brief. ".repeat(100), &turn.to_string(), 1),
        |turn| json!({"prompt": "b".repeat(300 * turn)}),
        |turn| json!({"prompt": vec![99; 100 * turn]}),
        |turn| json!({"prompt": turn.to_string(), "prompt_cache_key": "d"}),
    ];
    for family in families {
        let first = workers.run(&family(1)).await;
        for turn in 2..=5 {
            assert_eq!(workers.run(&family(turn)).await, first, "{}", family(turn));
        }
    }
}

#[tokio::test]
async fn a_hot_prefix_spreads_and_a_full_worker_is_passed_over() {
    for (slots, at_first) in [("100", 5), ("1", 1)] {
        let workers =
            Workers::start(2, &[&PATIENT[..], &["--max-concurrency", slots]].concat()).await;
        let mut open = Vec::new();
        for _ in 0..2 * at_first {
            open.push(workers.open(&json!({"prompt": "a".repeat(2000)})).await);
        }
        let is_first = Vec::from_iter(open.iter().map(|(at, ..)| *at == open[0].0));
        assert_eq!(is_first, [vec![true; at_first], vec![false; at_first]].concat());
    }
}

#[tokio::test]
async fn a_job_whose_worker_has_left_or_died_runs_elsewhere() {
    let (mut workers, job) = (Workers::start(3, &PATIENT).await, conversation("", "a", 1));
    for signal in ["TERM", "KILL"] {
        let home = workers.run(&job).await;
        workers.processes[home].signal(signal);
        workers.processes[home].exit().await;
        // Until the server has seen the connection close, the queue group could lose the job.
        let id = workers.processes[home].logged_after("worker=\"").await;
        let ping = || workers.bus.nats.request(format!("$SRV.PING.inferry.{id}"), "".into());
        while ping().await.unwrap_err().kind() != async_nats::RequestErrorKind::NoResponders {}
        assert_ne!(workers.run(&job).await, home);
    }
}

#[tokio::test]
async fn prompts_that_start_alike_each_find_the_worker_that_really_ran_them() {
    let workers = Workers::start(8, &[&PATIENT[..], &["--max-concurrency", "1"]].concat()).await;
    let job = |user: usize, turns: usize| json!({"prompt": "a".repeat(1500) + &user.to_string().repeat(500 * turns)});
    // With one slot each, the first turns can't all run where their start is cached.
    let mut first_turns = Vec::new();
    for user in 0..8 {
        first_turns.push(workers.open(&job(user, 1)).await);
    }
    let mut holders = Vec::new();
    for (at, call, mut inbox) in first_turns {
        call.answer(&ids("ok"), "stop");
        inbox.frame().await;
        holders.push(at);
    }
    for turns in 2..=4 {
        for (user, holder) in holders.iter().enumerate() {
            assert_eq!(workers.run(&job(user, turns)).await, *holder);
        }
    }
}

#[tokio::test]
async fn in_a_full_fleet_a_job_waits_for_the_worker_that_has_its_prefix() {
    let workers = Workers::start(4, &[&PATIENT[..], &["--max-concurrency", "1"]].concat()).await;
    let job = |user: usize, turns: usize| json!({"prompt": user.to_string().repeat(600 * turns), "stream": true});
    let mut first_turns = Vec::new();
    for user in 0..4 {
        first_turns.push(workers.open(&job(user, 1)).await);
    }
    let sending = (0..4).map(|user| workers.bus.send(COMPLETION, job(user, 2).to_string()));
    let mut second_turns = join_all(sending).await;
    for inbox in &mut second_turns {
        assert_eq!(inbox.any_frame().await["type"], "ping");
    }
    let mut open = Vec::new();
    for (user, (at, call, _)) in first_turns.into_iter().enumerate().rev() {
        call.answer(&ids("ok"), "stop");
        open.push(workers.engines[at].next_call().await);
        assert_eq!(open.last().unwrap().prompt(), ids(&user.to_string().repeat(1200)));
    }
}
