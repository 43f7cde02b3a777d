//! Fetches the images that a request links to, from the listed hosts alone.

use std::error::Error as _;
use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;

use base64::Engine as _;
use base64::engine::general_purpose::STANDARD;
use futures_util::{StreamExt, TryStreamExt, stream};
use inferry_api::images::Link;
use inferry_client::schemas::{ImageUrl, JobError};
use inferry_tenants::Share;
use parking_lot::Mutex;
use reqwest::Url;
use reqwest::redirect::{Attempt, Policy};
use tokio::time::{Instant, timeout_at};

use crate::bodies::full;

/// For all of a request's images. In base64 they leave a job 5 MiB for the rest.
const MAX_BYTES: usize = 20 << 20;
/// For all of them too.
const MAX_TIME: Duration = Duration::from_secs(10);
const MAX_REDIRECTS: usize = 5;
/// Of one request's images.
const AT_ONCE: usize = 4;

/// A name or an address. Without a port, it stands for the usual ones of HTTP and HTTPS.
#[derive(Clone, Debug)]
pub struct ImageHost {
    name: String,
    port: Option<u16>,
}

impl FromStr for ImageHost {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        const WRONG: &str = "expected a host such as images.example.com or 10.0.0.5:9000";
        if text.contains(['/', '\\', '@', '?', '#', '*']) {
            return Err(WRONG);
        }
        // Parsed as a request's URL is, so that the two compare. A URL hides its scheme's own port.
        let parse = |scheme| Url::parse(&format!("{scheme}://{}", text.trim())).map_err(|_| WRONG);
        let (http, https) = (parse("http")?, parse("https")?);
        Ok(Self {
            name: http.host_str().ok_or(WRONG)?.to_owned(),
            port: http.port().or(https.port()),
        })
    }
}

impl ImageHost {
    fn has(&self, url: &Url) -> bool {
        let port = if self.port.is_some() { url.port_or_known_default() } else { url.port() };
        url.host_str() == Some(&self.name) && port == self.port
    }
}

/// An error says why not.
fn check(url: &Url, hosts: &[ImageHost]) -> Result<(), String> {
    if !matches!(url.scheme(), "http" | "https") {
        return Err("only data:, http: and https: URLs are supported".to_owned());
    }
    if hosts.iter().any(|host| host.has(url)) {
        return Ok(());
    }
    let origin = url.origin().ascii_serialization();
    Err(format!("the gateway's --image-host does not list {origin}: send the image as a data: URL"))
}

#[derive(Clone, Default)]
pub struct Images {
    hosts: Arc<[ImageHost]>,
    /// `None` without hosts, since it is slow to load the system's certificates.
    client: Option<reqwest::Client>,
}

pub(crate) struct File {
    link: Link,
    media_type: &'static str,
    bytes: Vec<u8>,
}

/// What one request's images have taken so far.
struct Room {
    bytes: usize,
    share: Share,
}

impl Images {
    pub fn from_hosts(hosts: Vec<ImageHost>) -> Result<Self, reqwest::Error> {
        let hosts: Arc<[_]> = hosts.into();
        let listed = Arc::clone(&hosts);
        let redirect = move |attempt: Attempt| match check(attempt.url(), &listed) {
            Err(problem) => attempt.error(format!("it redirects, and {problem}")),
            Ok(()) if attempt.previous().len() > MAX_REDIRECTS => {
                attempt.error(format!("it redirects more than {MAX_REDIRECTS} times"))
            }
            Ok(()) => attempt.follow(),
        };
        let builder = reqwest::Client::builder()
            .redirect(Policy::custom(redirect))
            // A signed URL is a secret.
            .referer(false)
            .pool_max_idle_per_host(AT_ONCE)
            .user_agent(concat!("inferry/", env!("CARGO_PKG_VERSION")));
        Ok(Self { client: (!hosts.is_empty()).then(|| builder.build()).transpose()?, hosts })
    }

    /// Fetches none unless all are allowed. `share` grows by their size.
    pub(crate) async fn fetch(
        &self,
        links: Vec<Link>,
        share: Share,
    ) -> Result<(Vec<File>, Share), JobError> {
        let requests = links.into_iter().map(|link| match self.request(&link.url) {
            Ok(request) => Ok((link, request)),
            Err(problem) => Err(link.refusal(problem)),
        });
        let requests = requests.collect::<Result<Vec<_>, _>>()?;
        let (room, deadline) = (Mutex::new(Room { bytes: 0, share }), Instant::now() + MAX_TIME);
        let files = stream::iter(requests)
            .map(|(link, request)| file(link, request, &room, deadline))
            .buffer_unordered(AT_ONCE)
            .try_collect()
            .await?;
        Ok((files, room.into_inner().share))
    }

    fn request(&self, url: &str) -> Result<reqwest::RequestBuilder, String> {
        let url = Url::parse(url).map_err(|error| format!("is no URL: {error}"))?;
        check(&url, &self.hosts)?;
        Ok(self.client.as_ref().ok_or("the gateway fetches no images")?.get(url))
    }
}

async fn file(
    link: Link,
    request: reqwest::RequestBuilder,
    room: &Mutex<Room>,
    deadline: Instant,
) -> Result<File, JobError> {
    let late = || link.refusal(format!("a request's images must arrive within {MAX_TIME:?}"));
    let bytes =
        timeout_at(deadline, download(&link, request, room)).await.map_err(|_| late())??;
    // Stores often call an image `application/octet-stream`.
    let media_type = match bytes.as_slice() {
        [0x89, b'P', b'N', b'G', ..] => "image/png",
        [0xFF, 0xD8, 0xFF, ..] => "image/jpeg",
        [b'G', b'I', b'F', b'8', ..] => "image/gif",
        [b'R', b'I', b'F', b'F', _, _, _, _, b'W', b'E', b'B', b'P', ..] => "image/webp",
        _ => return Err(link.refusal("what it links to is no PNG, JPEG, WebP or GIF")),
    };
    Ok(File { link, media_type, bytes })
}

async fn download(
    link: &Link,
    request: reqwest::RequestBuilder,
    room: &Mutex<Room>,
) -> Result<Vec<u8>, JobError> {
    let failed = |error: reqwest::Error| {
        let error = error.without_url();
        let cause = std::iter::successors(error.source(), |cause| (*cause).source()).last();
        link.refusal(format!("can't be fetched: {}", cause.unwrap_or(&error)))
    };
    let too_large =
        || link.refusal(format!("a request's images may have {} MiB in all", MAX_BYTES >> 20));
    let mut response = request.send().await.map_err(failed)?;
    if response.status() != reqwest::StatusCode::OK {
        return Err(link.refusal(format!("can't be fetched: its host says {}", response.status())));
    }
    if response.content_length().is_some_and(|length| length > MAX_BYTES as u64) {
        return Err(too_large());
    }
    let mut bytes = Vec::new();
    while let Some(chunk) = response.chunk().await.map_err(failed)? {
        let mut room = room.lock();
        room.bytes += chunk.len();
        if room.bytes > MAX_BYTES {
            return Err(too_large());
        }
        room.share.grow(chunk.len()).then_some(()).ok_or_else(full)?;
        bytes.extend_from_slice(&chunk);
    }
    Ok(bytes)
}

impl File {
    pub fn bytes(&self) -> usize {
        self.bytes.len()
    }

    pub fn encode(self) -> (Link, ImageUrl) {
        (self.link, ImageUrl::from_base64(self.media_type, &STANDARD.encode(self.bytes)))
    }
}
