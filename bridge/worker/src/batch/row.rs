//! One row, from its delivery to its stored result.

use std::sync::Arc;
use std::time::Duration;

use inferry_schemas::{ErrorKind, JobError};
use inferry_store::line::{self, MAX_ROW_BYTES, Response};
use inferry_store::{Delivery, Error, Record};
use tokio::sync::Semaphore;
use tokio::time::sleep;

use super::Rows;
use super::run::{self, Stop};
use super::sources::Source;
use super::taker::Spot;
use crate::placement::Place;

/// How often a row is run again after a lost engine or a lost worker.
const MAX_RERUNS: u32 = 4;
const STORE_AGAIN_AFTER: Duration = Duration::from_millis(500);
/// A failed row keeps its room for this long, so a broken engine does not race through a batch.
const FAILURE_PAUSE: Duration = Duration::from_millis(250);

struct Held {
    rows: Arc<Rows>,
    source: Arc<Source>,
    delivery: Delivery,
    bytes: Arc<Semaphore>,
}

enum Ending {
    Stored,
    HandBack(Duration),
}

/// The task that serves a row.
pub(super) fn serve(
    rows: Arc<Rows>,
    source: Arc<Source>,
    delivery: Delivery,
    Spot { place, room, bytes }: Spot,
) -> impl Future<Output = ()> {
    let running = Arc::clone(&source.running);
    let held = Held { rows, source, delivery, bytes };
    async move {
        let keep = async {
            loop {
                sleep(Delivery::KEEP_EVERY).await;
                held.delivery.keep().await;
            }
        };
        let ending = tokio::select! {
            ending = held.work(place, running) => ending,
            never = keep => never,
        };
        let Held { rows, source, delivery, .. } = held;
        if rows.draining.is_cancelled() {
            source.queue.release().await;
        }
        match ending {
            Ok(Ending::Stored) => delivery.finish().await,
            Ok(Ending::HandBack(delay)) => delivery.hand_back(delay).await,
            Err(error) => {
                let (batch, row) = (delivery.batch().id(), delivery.row.number);
                tracing::debug!(%batch, row, %error, "handed a row back");
                delivery.hand_back(Delivery::KEEP_EVERY).await;
            }
        }
        drop(room);
    }
}

impl Held {
    async fn work(&self, place: Place, running: Arc<()>) -> Result<Ending, Error> {
        let (batch, row) = (self.delivery.batch(), &self.delivery.row);
        // Even on a first delivery: a server that was killed forgets its last acknowledgements.
        if self.delivery.has_result().await? {
            return Ok(Ending::Stored);
        }
        let size = self.delivery.bytes();
        if size > MAX_ROW_BYTES {
            return self.fail(b"", &line::too_large()).await;
        }
        let _own_bytes = self.bytes.acquire_many(size as u32).await;
        let _bytes = self.rows.held_bytes.acquire_many(size as u32).await;
        let line = self.delivery.line().await?;

        // A rerun is counted before it starts, since its worker may not live to count it.
        let mut rerun = 0;
        if !self.delivery.is_first() {
            rerun = batch.tries(*row).await?.saturating_add(1);
            if rerun > MAX_RERUNS {
                let message = format!("the row was started {rerun} times, and never finished");
                return self
                    .fail(&line, &JobError::new(ErrorKind::WorkerUnavailable, message))
                    .await;
            }
            self.write(|| batch.set_tries(*row, rerun)).await?;
        }

        // Boxed, or each future around it would hold, and move, a copy.
        let job = Box::pin(run::job(
            &self.rows,
            (&self.source.tenant, &self.delivery),
            line.clone(),
            place,
        ));
        let outcome = self.source.ended.run_until_cancelled(job).await;
        drop(running);
        match outcome.unwrap_or(Err(Stop::NotNow(Duration::ZERO))) {
            Ok(result) => self.store(result).await,
            Err(Stop::Failed(error)) if !error.retryable || rerun == MAX_RERUNS => {
                self.fail(&line, &error).await
            }
            Err(Stop::Failed(_)) => {
                sleep(FAILURE_PAUSE).await;
                // Rows that failed together come back apart, in case one of them was the cause.
                let spread = 1.0 + (row.number % 16) as f64 / 16.0;
                Ok(Ending::HandBack(Duration::from_millis(500 << rerun).mul_f64(spread)))
            }
            Err(Stop::NotNow(delay)) => {
                if rerun > 0 {
                    let _ = batch.set_tries(*row, rerun - 1).await;
                }
                Ok(Ending::HandBack(delay))
            }
        }
    }

    async fn fail(&self, request: &[u8], error: &JobError) -> Result<Ending, Error> {
        let response =
            Response { batch: self.delivery.batch().id(), row: self.delivery.row, request };
        self.store(response.failure(error)).await
    }

    async fn store(&self, result: Record) -> Result<Ending, Error> {
        Box::pin(self.write(|| self.delivery.put_result(result.clone()))).await?;
        Ok(Ending::Stored)
    }

    /// Tries for as long as the batch and the worker last, since a result cost engine time.
    async fn write<F>(&self, attempt: impl Fn() -> F) -> Result<(), Error>
    where
        F: Future<Output = Result<(), Error>>,
    {
        let (batch, row) = (self.delivery.batch(), self.delivery.row.number);
        let mut has_warned = false;
        loop {
            let Err(error) = attempt().await else { return Ok(()) };
            if self.source.ended.is_cancelled() || self.rows.runner.replies.stopping.is_cancelled()
            {
                return Err(error);
            }
            if let Error::Full(cause) = &error {
                batch.announce_full(cause).await;
            }
            if !error.may_pass() && !std::mem::replace(&mut has_warned, true) {
                tracing::warn!(batch = %batch.id(), row, %error, "holding a row until it can be stored");
            }
            sleep(STORE_AGAIN_AFTER).await;
        }
    }
}
