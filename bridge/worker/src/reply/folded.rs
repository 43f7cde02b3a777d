//! A row's events, summed into its answer.

use inferry_schemas::{Answer, Encoding, ErrorKind, Event, Fold, JobError};
use tokio::sync::oneshot;

use super::whole::least_bytes;

pub(crate) struct Folded {
    fold: Fold,
    /// Fewer bytes than the result will have.
    least_bytes: usize,
    answer: Option<oneshot::Sender<(Answer, usize)>>,
}

impl Folded {
    /// A result is stored in parts, so only the worker's memory limits it.
    const MAX_BYTES: usize = 128 << 20;

    /// The receiver gets the answer and its least size.
    pub fn new() -> (Self, oneshot::Receiver<(Answer, usize)>) {
        let (sender, answer) = oneshot::channel();
        (Self { fold: Fold::default(), least_bytes: 0, answer: Some(sender) }, answer)
    }

    pub fn send(&mut self, event: Event) -> Result<(), JobError> {
        self.least_bytes += least_bytes(&event, Encoding::Json);
        if self.least_bytes > Self::MAX_BYTES {
            let message = format!("a row's result may have about {} bytes", Self::MAX_BYTES);
            return Err(JobError::new(ErrorKind::TooLarge, message));
        }
        if let Some(answer) = self.fold.push(event).transpose()?
            && let Some(sender) = self.answer.take()
        {
            let _ = sender.send((answer, self.least_bytes));
        }
        Ok(())
    }
}
