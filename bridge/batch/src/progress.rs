//! A bar on a terminal, and plain lines anywhere else.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::time::{Duration, Instant};

use indicatif::{HumanCount, HumanDuration, ProgressBar, ProgressStyle};
use inferry_store::Counts;

use crate::Error;

const LINE_EVERY: Duration = Duration::from_secs(5);
/// Speed is that of about this long ago until now.
const SPEED_WINDOW: Duration = Duration::from_secs(60);
const RETRY_AFTER: Duration = Duration::from_millis(500);

pub struct Progress {
    bar: ProgressBar,
    write_line: fn(&str),
    seen: RefCell<Seen>,
}

struct Seen {
    last_line: Instant,
    last_warning: String,
    samples: VecDeque<(Instant, Counts)>,
}

impl Progress {
    pub fn new(write_line: fn(&str)) -> Self {
        let style = ProgressStyle::with_template("{bar:20} {wide_msg}");
        let bar =
            ProgressBar::no_length().with_style(style.unwrap_or(ProgressStyle::default_bar()));
        let (last_warning, samples) = (String::new(), VecDeque::new());
        let seen = RefCell::new(Seen { last_line: Instant::now(), last_warning, samples });
        Self { bar, write_line, seen }
    }

    /// For work that nobody watches.
    pub(crate) fn silent() -> Self {
        Self { bar: ProgressBar::hidden(), ..Self::new(|_| {}) }
    }

    pub fn note(&self, text: &str) {
        self.bar.suspend(|| (self.write_line)(text));
    }

    /// A note that is not repeated until rows move again.
    pub(crate) fn warn(&self, text: &str) {
        let last = std::mem::replace(&mut self.seen.borrow_mut().last_warning, text.to_owned());
        if last != text {
            self.note(text);
        }
    }

    pub(crate) fn step(&self, action: &str, done: u64, rows: u64) {
        self.show(done, rows, format!("{action} {}/{} rows", HumanCount(done), HumanCount(rows)));
    }

    pub(crate) fn running(&self, counts: Counts, rows: u64) {
        let (done, failed) = (counts.finished(), HumanCount(counts.failed));
        let mut text = format!("{}/{} rows, {failed} failed", HumanCount(done), HumanCount(rows));
        let (since, before) = self.sample(counts);
        let (seconds, new_rows) = (since.as_secs_f64(), done.saturating_sub(before.finished()));
        if new_rows > 0 && seconds > 0.0 {
            let tokens = counts.completion_tokens.saturating_sub(before.completion_tokens);
            let speed = HumanCount((tokens as f64 / seconds) as u64);
            let left = rows.saturating_sub(done) as f64 * seconds / new_rows as f64;
            let left = HumanDuration(Duration::from_secs(left as u32 as u64));
            text += &format!(", {speed} tokens/s, {left} left");
        }
        self.show(done, rows, text);
    }

    /// Returns the oldest sample that counts, with its age.
    fn sample(&self, counts: Counts) -> (Duration, Counts) {
        let mut seen = self.seen.borrow_mut();
        if seen.samples.back().is_some_and(|(_, last)| *last != counts) {
            seen.last_warning.clear();
        }
        seen.samples.push_back((Instant::now(), counts));
        while seen.samples[0].0.elapsed() > SPEED_WINDOW && seen.samples.len() > 2 {
            seen.samples.pop_front();
        }
        (seen.samples[0].0.elapsed(), seen.samples[0].1)
    }

    fn show(&self, done: u64, rows: u64, text: String) {
        let last_line = &mut self.seen.borrow_mut().last_line;
        if !self.bar.is_hidden() {
            self.bar.set_length(rows);
            self.bar.set_position(done);
            self.bar.set_message(text);
        } else if last_line.elapsed() >= LINE_EVERY {
            *last_line = Instant::now();
            (self.write_line)(&text);
        }
    }

    pub fn clear(&self) {
        self.bar.finish_and_clear();
    }

    /// Starts `work` again for as long as JetStream is away.
    pub(crate) async fn with_retries<T>(
        &self,
        mut work: impl AsyncFnMut() -> Result<T, Error>,
    ) -> Result<T, Error> {
        loop {
            match work().await {
                Err(Error::Store(inferry_store::Error::NoJetStream)) => {
                    self.warn("Waiting, since JetStream is gone. A full disk turns it off.");
                }
                Err(Error::Store(error)) if error.may_pass() => {
                    self.warn(&format!("Waiting, since {error}."));
                }
                outcome => return outcome,
            }
            tokio::time::sleep(RETRY_AFTER).await;
        }
    }
}
