//! Images in a chat. Every API's become `image_url` parts, and a worker takes only `data:` URLs, so
//! the others are listed for the gateway to fetch.

use inferry_schemas::{Content, ContentPart, ImageUrl, Job, JobError, Message};
use serde_json::Value;

use crate::fields::Object;
use crate::invalid;

/// In one request.
const MAX_LINKS: usize = 32;
const MAX_URL_BYTES: usize = 8192;

/// An image that a request gives by its address.
pub struct Link {
    /// Where the request has it, such as `input[0].content[1].image_url`.
    path: String,
    pub url: String,
}

impl Link {
    /// A 400 that names its field.
    pub fn refusal(&self, problem: impl std::fmt::Display) -> JobError {
        invalid(&self.path, problem)
    }
}

/// Adds `url` to `links`, unless it holds the image itself.
pub(crate) fn note(
    links: &mut Vec<Link>,
    url: &str,
    path: impl FnOnce() -> String,
) -> Result<(), JobError> {
    if url.get(.."data:".len()).is_some_and(|scheme| scheme.eq_ignore_ascii_case("data:")) {
        return Ok(());
    }
    let problem = if url.len() > MAX_URL_BYTES {
        format!("a URL that does not start with data: may have {MAX_URL_BYTES} bytes at most")
    } else if links.len() == MAX_LINKS {
        format!("a request may give {MAX_LINKS} images by URL at most")
    } else {
        links.push(Link { path: path(), url: url.to_owned() });
        return Ok(());
    };
    Err(invalid(&path(), problem))
}

/// The links in a chat that is in OpenAI's form already.
pub(crate) fn links_in(job: &mut Job) -> Result<Vec<Link>, JobError> {
    let mut links = Vec::new();
    for (message, position, part) in image_parts(job) {
        let path = || format!("messages[{message}].content[{position}].image_url.url");
        // Some clients give the bare URL.
        if let Some(image @ Value::String(_)) = part.get_mut(ImageUrl::TYPE) {
            *image = Object::from_iter([("url".to_owned(), image.take())]).into();
        }
        let url = ImageUrl::url_in(part).ok_or_else(|| invalid(&path(), "expected a string"))?;
        note(&mut links, url, path)?;
    }
    Ok(links)
}

/// Puts each link's image in its place.
pub fn inline(job: &mut Job, mut images: Vec<(Link, ImageUrl)>) {
    for (_, _, part) in image_parts(job) {
        let url = ImageUrl::url_in(part);
        if let Some(at) = images.iter().position(|(link, _)| Some(link.url.as_str()) == url) {
            part[ImageUrl::TYPE]["url"] = images.remove(at).1.url.into();
        }
    }
}

/// Each with its message's position, and its own.
fn image_parts(job: &mut Job) -> impl Iterator<Item = (usize, usize, &mut Object)> {
    let messages = job.messages.iter_mut().flatten().enumerate();
    let lists = messages.filter_map(|(at, message)| match &mut message.content {
        Some(Content::Parts(parts)) => Some((at, parts)),
        _ => None,
    });
    lists
        .flat_map(|(at, parts)| parts.iter_mut().enumerate().map(move |(own, it)| (at, own, it)))
        .filter(|(_, _, part)| part.get("type").is_some_and(|kind| kind == ImageUrl::TYPE))
}

pub(crate) fn text_of(part: &ContentPart) -> Option<&str> {
    match part {
        ContentPart::Text(text) => Some(text),
        _ => None,
    }
}

/// Without an image it is plain text, which every template takes.
pub(crate) fn message(role: &str, parts: Vec<ContentPart>, separator: &str) -> Message {
    match parts.iter().map(text_of).collect::<Option<Vec<_>>>() {
        Some(texts) => Message::new(role, texts.join(separator)),
        None => Message::with_parts(role, parts),
    }
}
