//! From a request's body to a job that is ready to be sent, with its images in it.

use hyper::body::Incoming;
use inferry_api::{Request, images};
use inferry_client::schemas::{Job, JobError};

use crate::Gateway;
use crate::bodies::full;
use crate::exchange::Exchange;
use crate::handlers::to_json;

/// Gives a job in the form in which it is sent, and the bytes that its request then holds.
type Write<R, T> = fn(Job, &R) -> Result<(T, usize), JobError>;

enum Stage<R, T> {
    Written(Request<R, T>),
    /// A parsed job is large and slow to drop, so it waits for its images as JSON.
    Waiting(Request<R, Vec<u8>>),
}

pub(crate) async fn read<R: Send + 'static, T: Send + 'static>(
    gateway: &Gateway,
    request: hyper::Request<Incoming>,
    exchange: &mut Exchange,
    read: impl FnOnce(Vec<u8>) -> Result<Request<R>, JobError> + Send + 'static,
    write: Write<R, T>,
) -> Result<Request<R, T>, JobError> {
    let prepare = move |body| {
        let request = read(body)?;
        if request.links.is_empty() {
            return written(request, write).map(|(it, bytes)| (Stage::Written(it), bytes));
        }
        let request = request.map_job(|job| to_json(&job))?;
        let bytes = request.job.len();
        Ok((Stage::Waiting(request), bytes))
    };
    let (bodies, tenant) = (&gateway.bodies, exchange.tenant());
    let mut request = match bodies.read(request, exchange, prepare).await? {
        Stage::Written(request) => return Ok(request),
        Stage::Waiting(request) => request,
    };

    let links = std::mem::take(&mut request.links);
    let (files, held) = gateway.config.images.fetch(links, bodies.share(&tenant)?).await?;
    let bytes = request.job.len() + files.iter().map(|file| file.bytes()).sum::<usize>();
    let mut share = bodies.share(&tenant)?;
    let finish = move || {
        let mut request = request.map_job(|json| Job::from_json(&json))?;
        images::inline(&mut request.job, files.into_iter().map(|file| file.encode()).collect());
        let (request, bytes) = written(request, write)?;
        drop(held);
        share.grow(bytes).then_some((request, share)).ok_or_else(full)
    };
    let (request, share) = bodies.run(&tenant, bytes, finish).await?;
    exchange.body = Some(share);
    Ok(request)
}

fn written<R, T>(
    request: Request<R>,
    write: Write<R, T>,
) -> Result<(Request<R, T>, usize), JobError> {
    let Request { model, job, links, stream, response } = request;
    let (job, bytes) = write(job, &response)?;
    let bytes = bytes + model.len();
    Ok((Request { model, job, links, stream, response }, bytes))
}
