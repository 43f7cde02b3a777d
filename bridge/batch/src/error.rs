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
         to go on, add --restart to discard that batch, or name another --output"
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
}

impl Error {
    pub(crate) fn file(action: &'static str, path: &Path) -> impl Fn(std::io::Error) -> Self {
        move |source| Self::File { action, path: path.to_owned(), source }
    }
}
