use std::path::{Path, PathBuf};

use inferry_store::BatchId;

/// Why a batch could not run. A row that fails is no error, but a line of the output.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Store(#[from] inferry_store::Error),
    #[error(transparent)]
    Client(#[from] inferry_client::Error),
    #[error("can't {action} {path:?}")]
    File { action: &'static str, path: PathBuf, source: std::io::Error },
    #[error("the input has no rows")]
    Empty,
    #[error("the input has more than {limit} {what}: split it")]
    TooMany { what: &'static str, limit: usize },
    #[error(
        "the input is one JSON array, and a batch file has one object on each line: convert it \
         with `jq -c '.[]'`"
    )]
    Array,
    #[error("the input unpacks to more than {0} bytes: unpack it first, or split it")]
    TooLarge(u64),
    #[error("the input is a table, whose rows name no model: add --model NAME")]
    NeedsModel,
    #[error("the input is a spreadsheet or an archive: save it as CSV, or unpack it")]
    Zip,
    #[error("the input has no column {wanted:?}: set {flag} to one of {found:?}")]
    NoColumn { flag: &'static str, wanted: String, found: Vec<String> },
    #[error("the input has more than one column {0:?}: rename all but one")]
    RepeatedColumn(String),
    #[error("the column {0:?} holds lists or records: choose one that holds text")]
    NestedColumn(String),
    #[error(
        "line {0}: a quote is never closed, or has text after it, or the row is too long. Inside a cell, a quote is written twice"
    )]
    OpenQuote(u64),
    #[error("the input is no Parquet file that can be read: {0}")]
    Parquet(String),
    #[error("line {second} repeats the custom_id {id} of line {first}: each row needs its own")]
    RepeatedId { id: String, first: u32, second: u32 },
    #[error("the output {0:?} is the input: give --output another name")]
    OutputIsInput(PathBuf),
    #[error("the output {0:?} is a folder: give --output a file's name")]
    OutputIsFolder(PathBuf),
    #[error("another `inferry batch run` is writing {0:?}")]
    Busy(PathBuf),
    #[error("{0:?} is from a newer inferry: upgrade")]
    NewerBookmark(PathBuf),
    #[error(
        "the input has changed since batch {0} was started for this output. Put the old input back \
         to go on, add --retry-failed to keep the results of the rows that are the same, add \
         --restart to discard that batch, or name another --output"
    )]
    Changed(BatchId),
    #[error(
        "batch {0} is the tenant {1:?}'s. Leave --tenant out to go on, or add --restart to discard \
         that batch"
    )]
    OtherTenant(BatchId, String),
    #[error(
        "{0}. Start one with `inferry worker`, or add `--if-unserved wait` to queue those rows \
         anyway, or `--if-unserved fail` to fail them"
    )]
    Unserved(String),
    #[error(
        "only {finished} of {rows} rows are finished: add --partial to get those, or --wait for \
         the rest"
    )]
    Unfinished { finished: u64, rows: u64 },
    #[error(
        "results of batch {0} are no longer in the store: `inferry batch run` has moved them to its \
         output to make room, or their files were deleted. --partial writes those that are left"
    )]
    Purged(BatchId),
    #[error(
        "no row succeeded, so {path:?}, which has good rows, is left as it was. `inferry batch \
         results {batch}` shows each row's error"
    )]
    NothingSucceeded { path: PathBuf, batch: BatchId },
}

impl Error {
    pub(crate) fn file(action: &'static str, path: &Path) -> impl Fn(std::io::Error) -> Self {
        move |source| Self::File { action, path: path.to_owned(), source }
    }
}
