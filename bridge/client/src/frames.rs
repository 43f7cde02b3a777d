use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::task::{Context, Poll, ready};

use futures_util::Stream;
use inferry_schemas::{Answer, ErrorKind, Event, Fold, Frame, JobError, Start};
use tokio::sync::{Notify, mpsc};
use tokio_util::sync::CancellationToken;

use crate::Error;

/// Frames that may wait for a reader. Past this, no more are taken until half have been read.
const MAX_BACKLOG_BYTES: usize = 8 << 20;

/// One job's frames, in order and without pings. The last item is the `done` frame or an error.
/// However many workers it takes, there is one `start`, and `seq` has no gap.
///
/// Dropping it cancels the job.
#[derive(Debug)]
#[must_use = "dropping the stream cancels the job"]
pub struct Frames {
    items: mpsc::UnboundedReceiver<Item>,
    link: Arc<Link>,
    start: Start,
    has_read_past_start: bool,
}

/// The other end of a [`Frames`].
pub(crate) struct Reader {
    items: mpsc::UnboundedSender<Item>,
    link: Arc<Link>,
}

#[derive(Debug, Default)]
struct Link {
    cancel: CancellationToken,
    backlog_bytes: AtomicUsize,
    has_room: Notify,
    /// The reader sees nothing before the end.
    folds: AtomicBool,
    continuations: AtomicUsize,
}

#[derive(Debug)]
enum Item {
    /// With what it counts for in the backlog.
    Frame(Box<Frame>, usize),
    Failure(Box<Error>),
    /// The choices so far are void. Only a fold gets this.
    Restart,
}

pub(crate) fn channel() -> (Reader, Frames) {
    let ((sender, items), link) = (mpsc::unbounded_channel(), Arc::default());
    let reader = Reader { items: sender, link: Arc::clone(&link) };
    (reader, Frames { items, link, start: Start::default(), has_read_past_start: false })
}

impl Frames {
    /// Asks the worker to stop. The stream goes on to `done`, and open choices finish as
    /// `cancelled`. If the worker is lost, the job is not sent again.
    pub fn cancel(&self) {
        self.link.cancel.cancel();
    }

    /// Folds the frames that have not been read yet. If no more than `start` has been read, even a
    /// job that can't be continued outlives its worker, by starting again.
    ///
    /// # Errors
    /// If the job is refused or does not finish.
    pub async fn answer(self) -> Result<Answer, Error> {
        self.answer_within(usize::MAX).await
    }

    /// [`Self::answer`], for a frontend that must bound its memory.
    ///
    /// # Errors
    /// Also a 413, once the encoded frames have more than `max_bytes`.
    pub async fn answer_within(mut self, max_bytes: usize) -> Result<Answer, Error> {
        self.fold_within(max_bytes).await
    }

    /// How often so far the answer has gone on in a new attempt, after the loss of a worker or an engine.
    pub fn continuations(&self) -> usize {
        self.link.continuations.load(SeqCst)
    }

    /// [`Self::answer_within`], which leaves the stream to be asked for its [`Self::continuations`].
    ///
    /// # Errors
    /// The same.
    pub async fn fold_within(&mut self, max_bytes: usize) -> Result<Answer, Error> {
        self.link.folds.store(!self.has_read_past_start, SeqCst);
        let (mut fold, mut held) = (self.new_fold(), 0usize);
        while let Some(item) = std::future::poll_fn(|context| self.poll_item(context)).await {
            match item {
                Item::Frame(frame, bytes) => {
                    held = held.saturating_add(bytes - size_of::<Frame>());
                    if held > max_bytes {
                        let message = format!("the answer is over {max_bytes} bytes: stream it");
                        let error = JobError::new(ErrorKind::TooLarge, message);
                        return Err(error.with_param("stream").into());
                    }
                    if let Some(outcome) = fold.push(frame.event) {
                        return Ok(outcome?);
                    }
                }
                Item::Failure(error) => return Err(*error),
                Item::Restart => (fold, held) = (self.new_fold(), 0),
            }
        }
        Err(Error::protocol("the stream has already ended"))
    }

    fn new_fold(&self) -> Fold {
        let mut fold = Fold::default();
        fold.push(Event::Start(self.start.clone()));
        fold
    }

    fn poll_item(&mut self, context: &mut Context) -> Poll<Option<Item>> {
        let item = ready!(self.items.poll_recv(context));
        if let Some(Item::Frame(frame, bytes)) = &item {
            let before = self.link.backlog_bytes.fetch_sub(*bytes, SeqCst);
            if (before - bytes..before).contains(&(MAX_BACKLOG_BYTES / 2)) {
                self.link.has_room.notify_one();
            }
            match &frame.event {
                Event::Start(start) => self.start = start.clone(),
                _ => self.has_read_past_start = true,
            }
        }
        Poll::Ready(item)
    }
}

impl Stream for Frames {
    type Item = Result<Frame, Error>;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<Option<Self::Item>> {
        self.poll_item(context).map(|item| match item? {
            Item::Frame(frame, _) => Some(Ok(*frame)),
            Item::Failure(error) => Some(Err(*error)),
            Item::Restart => Some(Err(Error::protocol("the answer started again"))),
        })
    }
}

impl Drop for Frames {
    fn drop(&mut self) {
        self.items.close();
        self.cancel();
    }
}

impl Reader {
    /// Returns whether there is room for more.
    pub fn give(&self, frame: Frame, encoded_bytes: usize) -> bool {
        let bytes = size_of::<Frame>() + encoded_bytes;
        let backlog = self.link.backlog_bytes.fetch_add(bytes, SeqCst) + bytes;
        let _ = self.items.send(Item::Frame(Box::new(frame), bytes));
        backlog < MAX_BACKLOG_BYTES
    }

    /// Waits until half of the backlog is read, or the reader is gone.
    pub async fn room(&self) {
        while self.link.backlog_bytes.load(SeqCst) > MAX_BACKLOG_BYTES / 2 {
            tokio::select! {
                () = self.link.has_room.notified() => {}
                () = self.items.closed() => return,
            }
        }
    }

    pub fn note_continuation(&self) {
        self.link.continuations.fetch_add(1, SeqCst);
    }

    pub fn fail(&self, error: Error) {
        let _ = self.items.send(Item::Failure(Box::new(error)));
    }

    /// Takes back the choices so far, which only a fold allows.
    pub fn restart(&self) -> bool {
        self.link.folds.load(SeqCst) && self.items.send(Item::Restart).is_ok()
    }

    pub fn cancel(&self) -> &CancellationToken {
        &self.link.cancel
    }

    pub fn is_gone(&self) -> bool {
        self.items.is_closed()
    }
}
