//! Many calls to the store at once, so that a distant server costs few round trips.

use futures_util::StreamExt;
use futures_util::stream::FuturesOrdered;

use crate::Error;

const MAX_CALLS: usize = 1024;
const MAX_BYTES: usize = 4 << 20;

/// Runs `calls`, each of which moves about so many bytes, and passes on their outcomes in order.
pub(crate) async fn in_order<T, F: Future<Output = Result<T, inferry_store::Error>>>(
    calls: impl Iterator<Item = Result<(usize, F), Error>>,
    mut each: impl FnMut(T) -> Result<(), Error>,
) -> Result<(), Error> {
    let (mut calls, mut running, mut bytes) = (calls.fuse(), FuturesOrdered::new(), 0);
    loop {
        while running.len() < MAX_CALLS
            && bytes < MAX_BYTES
            && let Some((size, call)) = calls.next().transpose()?
        {
            bytes += size;
            running.push_back(async move { (size, call.await) });
        }
        let Some((size, outcome)) = running.next().await else { return Ok(()) };
        bytes -= size;
        each(outcome?)?;
    }
}
