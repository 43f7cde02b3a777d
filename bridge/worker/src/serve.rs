//! A worker's parts and its life: it serves, drains, and hands back what is left.

use std::sync::Arc;
use std::time::Duration;

use async_nats::SubscribeError;
use futures_util::FutureExt;
use inferry_engine::Engine;
use inferry_telemetry::Watched;
use inferry_text::Model;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;
use tokio_util::task::{AbortOnDropHandle, TaskTracker};

use crate::Config;
use crate::batch::Rows;
use crate::bus::Bus;
use crate::intake::{Intake, Uploads};
use crate::job::Runner;
use crate::lanes::Lanes;
use crate::observe::{Counts, Discovery, Gauges, Records};
use crate::operator::Operator;
use crate::placement::Placement;
use crate::reply::Replies;

const CHECK_DRAIN_EVERY: Duration = Duration::from_millis(50);
/// How long jobs may still come, from servers that have not yet heard that the worker has left.
const STRAGGLERS: Duration = Duration::from_millis(200);
/// How long a stopping worker tries to get its last frames out.
const FAREWELL: Duration = Duration::from_secs(3);
/// For the last usage records. A stream may take that long to elect a leader.
const STORING_TIME: Duration = Duration::from_secs(30);

pub struct Worker {
    intake: Intake,
    rows: Arc<Rows>,
    runner: Arc<Runner>,
    gauges: Arc<Gauges>,
    /// The tasks of jobs, rows and tokenizer queries.
    jobs: TaskTracker,
    draining: CancellationToken,
    drain_asked: CancellationToken,
    drain_timeout: Duration,
    _scheduler: AbortOnDropHandle<()>,
}

impl Worker {
    pub async fn subscribe(
        nats: async_nats::Client,
        engine: Arc<dyn Engine>,
        model: Model,
        config: Config,
    ) -> Result<Self, SubscribeError> {
        let bus = Bus::new(nats, config.subjects.clone(), config.jetstream.clone());
        let (bus, model) = (Arc::new(bus), Arc::new(model));
        let (jobs, draining) = (TaskTracker::new(), CancellationToken::new());
        let (placement, scheduler) = Placement::start(&bus, &engine, &model, &config).await?;
        let replies = Replies::new(Arc::clone(&bus), &config);
        let records = match config.publish_usage {
            true => Some(Records::start(Arc::clone(&bus), model.name()).await?),
            false => None,
        };
        let policy = config.policy.clone();
        let counts = Counts::new(&model, &bus.worker, policy, placement.clone(), records);
        let runner = Arc::new(Runner {
            model: Arc::clone(&model),
            engine: Arc::clone(&engine),
            lanes: Lanes::new(),
            placement: placement.clone(),
            policy: config.policy.clone(),
            replies,
            counts: Arc::new(counts),
        });
        let rows = Rows::new(Arc::clone(&runner), config.batch_slots(), &jobs, &draining);
        let uploads = Arc::new(Uploads::new());
        let gauges = Arc::new(Gauges {
            counts: Arc::clone(&runner.counts),
            slots: config.max_concurrency as usize,
            replay_budget: Arc::clone(&runner.replies.budget),
            uploads: Arc::clone(&uploads),
            batches: Arc::clone(&rows.sources),
            jobs: jobs.clone(),
            draining: draining.clone(),
            denied: Arc::clone(&config.denied),
            site: config.site.clone(),
            bus: Arc::clone(&bus),
            engine,
            placement,
        });
        let discovery = Discovery::new(bus, &model, Arc::clone(&gauges));
        let drain_asked = CancellationToken::new();
        let operator = Operator { runner: Arc::clone(&runner), drain_asked: drain_asked.clone() };
        let intake =
            Intake::subscribe(Arc::clone(&runner), uploads, discovery, operator, jobs.clone())
                .await?;
        let drain_timeout = config.drain_timeout;
        Ok(Self {
            intake,
            rows,
            runner,
            gauges,
            jobs,
            draining,
            drain_asked,
            drain_timeout,
            _scheduler: scheduler,
        })
    }

    /// For the `--metrics` port.
    pub fn watched(&self) -> Arc<dyn Watched> {
        self.gauges.clone()
    }

    /// Fires when an operator asks this worker to drain.
    pub fn drain_asked(&self) -> CancellationToken {
        self.drain_asked.clone()
    }

    /// Serves until a `signal` or an operator's drain, then finishes its jobs. At the next one, or after the drain timeout,
    /// it ends them with a retryable error.
    pub async fn serve(mut self, mut signal: impl AsyncFnMut()) {
        let Runner { model, replies, placement, counts, .. } = &*Arc::clone(&self.runner);
        let worker = &replies.bus.worker;
        tracing::info!(model = model.name(), fingerprint = model.fingerprint(), worker, "ready");
        let taking_rows = self.draining.clone().drop_guard();
        self.rows.start();
        self.intake.listen_until(self.drain_asked.run_until_cancelled(signal()).map(drop)).await;

        drop(taking_rows);
        placement.drain();
        tracing::info!(jobs = self.jobs.len(), "draining");
        tokio::select! {
            _ = timeout(self.drain_timeout, self.drain()) => {}
            () = signal() => {}
        }

        tracing::info!(jobs = self.jobs.len(), "stopping");
        self.intake.close();
        replies.stopping.cancel();
        self.jobs.close();
        let farewell = async {
            self.jobs.wait().await;
            replies.bus.flush().await;
        };
        let _ = timeout(FAREWELL, farewell).await;
        let _ = timeout(FAREWELL, inferry_engine::aborts_sent()).await;
        if let Some(records) = &counts.tenants.records {
            tokio::select! {
                _ = timeout(STORING_TIME, records.until_stored()) => {}
                () = signal() => {}
            }
            if let records @ 1.. = records.unstored() {
                tracing::error!(records, "usage records are lost, since they could not be stored");
            }
        }
    }

    async fn drain(&mut self) {
        self.intake.unsubscribe().await;
        self.intake.listen_until(sleep(STRAGGLERS)).await;
        self.intake.close();
        while !self.jobs.is_empty()
            || self.runner.placement.holdings().incoming > 0
            || self.gauges.uploads.held_bytes() > 0
        {
            self.intake.listen_until(sleep(CHECK_DRAIN_EVERY)).await;
        }
    }
}
