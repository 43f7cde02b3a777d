//! For the servers that go on sampling if a call is dropped while they write to it.

use std::pin::Pin;
use std::sync::LazyLock;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use futures_util::{Stream, StreamExt};
use inferry_generation::Step;
use tokio::time::{sleep, timeout};
use tokio_util::task::TaskTracker;

use crate::{EngineError, Steps};

/// Then the call is dropped all the same.
const ABORT_TIMEOUT: Duration = Duration::from_secs(5);
/// Time for the server to take a call that its `Abort` has overtaken.
const CATCH_UP: Duration = Duration::from_millis(250);

static ABORTS: LazyLock<TaskTracker> = LazyLock::new(TaskTracker::new);

/// Waits for the `Abort` calls that are under way, so that a process may exit.
pub async fn aborts_sent() {
    ABORTS.close();
    ABORTS.wait().await;
}

#[derive(PartialEq)]
enum Stage {
    /// Nothing was sent, or the server has ended the call.
    Idle,
    Sent,
    Answered,
}

type Abort = Box<dyn Fn() -> Pin<Box<dyn Future<Output = ()> + Send>> + Send + Sync>;

struct Aborting {
    call: Option<(Steps, Abort)>,
    stage: Stage,
}

/// If the steps are dropped before their end, `abort` goes first and is waited for.
pub(super) fn on_drop<F: Future + Send + 'static>(
    steps: Steps,
    abort: impl Fn() -> F + Send + Sync + 'static,
) -> Steps {
    let abort: Abort = Box::new(move || {
        let sending = timeout(ABORT_TIMEOUT, abort());
        Box::pin(async { drop(sending.await) })
    });
    Box::pin(Aborting { call: Some((steps, abort)), stage: Stage::Idle })
}

impl Stream for Aborting {
    type Item = Result<Step, EngineError>;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<Option<Self::Item>> {
        let Self { call: Some((steps, _)), stage } = &mut *self else { return Poll::Ready(None) };
        if *stage == Stage::Idle {
            *stage = Stage::Sent;
        }
        let item = ready!(steps.poll_next_unpin(context));
        match &item {
            Some(Ok(Step { finish: None, .. }) | Err(EngineError::Nonsense(_))) => {
                *stage = Stage::Answered;
            }
            _ => self.call = None,
        }
        Poll::Ready(item)
    }
}

impl Drop for Aborting {
    fn drop(&mut self) {
        let Some((steps, abort)) = self.call.take().filter(|_| self.stage != Stage::Idle) else {
            return;
        };
        let Ok(runtime) = tokio::runtime::Handle::try_current() else { return };
        let is_answered = self.stage == Stage::Answered;
        let ending = async move {
            abort().await;
            // It may have overtaken the call. After the drop is too late: the server may forget the call.
            if !is_answered {
                sleep(CATCH_UP).await;
                abort().await;
            }
            drop(steps);
        };
        ABORTS.spawn_on(ending, &runtime);
    }
}
