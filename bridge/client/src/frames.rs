use std::pin::Pin;
use std::task::{Context, Poll};

use futures_util::{Stream, TryStreamExt};
use inferry_schemas::{Answer, Fold, Frame};
use tokio::sync::mpsc;
use tokio_util::sync::CancellationToken;

use crate::Error;

/// One job's frames, in order and without pings. The last item is the `done` frame or an error.
///
/// Dropping it cancels the job.
#[derive(Debug)]
#[must_use = "dropping the stream cancels the job"]
pub struct Frames {
    pub(crate) frames: mpsc::Receiver<Result<Frame, Error>>,
    pub(crate) cancel: CancellationToken,
}

impl Frames {
    /// Asks the worker to stop. The stream goes on to `done`, and open choices finish as
    /// `cancelled`.
    pub fn cancel(&self) {
        self.cancel.cancel();
    }

    /// Folds the frames that have not been read yet.
    ///
    /// # Errors
    /// If the job is refused or does not finish.
    pub async fn answer(mut self) -> Result<Answer, Error> {
        let mut fold = Fold::default();
        while let Some(frame) = self.try_next().await? {
            if let Some(outcome) = fold.push(frame.event) {
                return Ok(outcome?);
            }
        }
        Err(Error::protocol("the stream has already ended"))
    }
}

impl Stream for Frames {
    type Item = Result<Frame, Error>;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<Option<Self::Item>> {
        self.frames.poll_recv(context)
    }
}

impl Drop for Frames {
    fn drop(&mut self) {
        self.cancel();
    }
}
