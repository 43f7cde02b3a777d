//! A chat's images: read from their `data:` URLs, checked, and matched to their placeholders.

use base64::engine::{DecodePaddingMode, GeneralPurpose, GeneralPurposeConfig};
use base64::{Engine as _, alphabet};
use imagesize::ImageType;
use inferry_generation::Image;
use inferry_schemas::{Content, ImageUrl, Job, JobError};
use sha2::{Digest, Sha256};

use super::check::{invalid, unsupported};
use super::limits::{MAX_IMAGE_BYTES, MAX_IMAGE_PIXELS, MAX_IMAGES, MAX_PIXELS};
use crate::model::Model;
use crate::template::Place;

const BASE64: GeneralPurpose = GeneralPurpose::new(
    &alphabet::STANDARD,
    GeneralPurposeConfig::new().with_decode_padding_mode(DecodePaddingMode::Indifferent),
);

/// The URL of each image in the job.
fn urls(job: &Job) -> impl Iterator<Item = (Place, &str)> {
    job.messages.iter().flatten().enumerate().flat_map(|(message, it)| {
        let parts = if let Some(Content::Parts(parts)) = &it.content { &parts[..] } else { &[] };
        let url = move |(part, it)| Some(((message, part), ImageUrl::url_in(it)?));
        parts.iter().enumerate().filter_map(url)
    })
}

/// What can be told without reading an image.
pub(super) fn check(model: &Model, job: &Job) -> Result<(), JobError> {
    let Some((first, _)) = urls(job).next() else { return Ok(()) };
    if let Some(lack) = model.lack_of_images() {
        return Err(unsupported("messages", format!("{} is an image, and {lack}", name(first))));
    }
    if let count @ MAX_IMAGES.. = urls(job).skip(1).count() {
        let problem = format!("a job takes at most {MAX_IMAGES} images, not {}", count + 1);
        return Err(invalid("messages", problem));
    }
    let by_position = [
        ("prompt_logprobs", job.prompt_logprobs.is_some()),
        ("truncate_prompt_tokens", job.truncate_prompt_tokens.is_some()),
    ];
    match by_position.into_iter().find(|(_, is_set)| *is_set) {
        Some((field, _)) => {
            Err(unsupported(field, "only the engine knows the tokens of a chat with images"))
        }
        None => Ok(()),
    }
}

/// `order` is that in which the template was given them.
pub(super) fn read(
    model: &Model,
    job: &Job,
    order: &[Place],
    prompt: &[u32],
) -> Result<Vec<Image>, JobError> {
    if order.is_empty() {
        return Ok(Vec::new());
    }
    let is_placeholder = |at: &usize| Some(prompt[*at]) == model.image_id;
    let positions = Vec::from_iter((0..prompt.len()).filter(is_placeholder));
    if positions.len() != order.len() {
        let (placed, given) = (positions.len(), order.len());
        let problem = format!("the prompt has {placed} placeholders for its {given} images");
        return Err(invalid("messages", problem));
    }
    let mut urls = Vec::from_iter(urls(job));
    urls.sort_by_key(|(place, _)| order.iter().position(|it| it == place));
    let mut pixels = 0;
    let image = |((place, url), position)| {
        let refuse = |problem| invalid("messages", format!("{} {problem}", name(place)));
        let bytes = file(url).map_err(refuse)?;
        let (media_type, own) = kind_and_pixels(&bytes).map_err(refuse)?;
        pixels += own;
        if pixels > MAX_PIXELS {
            return Err(refuse(format!("takes the job's images past {MAX_PIXELS} pixels in all")));
        }
        let hash = Sha256::digest(&bytes).first_chunk().copied().map_or(0, u64::from_le_bytes);
        Ok(Image { media_type, bytes: bytes.into(), hash, position })
    };
    urls.into_iter().zip(positions).map(image).collect()
}

fn name((message, part): Place) -> String {
    format!("part {part} of message {message}")
}

fn file(url: &str) -> Result<Vec<u8>, String> {
    let is_base64 = |header: &str| {
        let header = header.to_ascii_lowercase();
        header.starts_with("data:") && header.ends_with(";base64")
    };
    let (_, data) = url
        .split_once(',')
        .filter(|(header, _)| is_base64(header))
        .ok_or("must have a URL such as data:image/png;base64,…: a worker fetches nothing")?;
    // The `base64` command breaks its lines.
    let digits = Vec::from_iter(data.bytes().filter(|byte| !byte.is_ascii_whitespace()));
    let bytes = BASE64.decode(digits).map_err(|it| format!("has broken base64: {it}"))?;
    match bytes.len() {
        ..=MAX_IMAGE_BYTES => Ok(bytes),
        size => Err(format!("has {size} bytes, and an image may have {MAX_IMAGE_BYTES}")),
    }
}

/// From the file's header, since a few bytes can unpack to gigabytes in the engine.
fn kind_and_pixels(bytes: &[u8]) -> Result<(&'static str, usize), String> {
    let media_type = match imagesize::image_type(bytes) {
        Ok(ImageType::Png) => "image/png",
        Ok(ImageType::Jpeg) => "image/jpeg",
        Ok(ImageType::Webp) => "image/webp",
        Ok(ImageType::Gif) => "image/gif",
        _ => return Err("is no PNG, JPEG, WebP or GIF".to_owned()),
    };
    let size = imagesize::blob_size(bytes).map_err(|_| format!("is a damaged {media_type}"))?;
    match size.width.saturating_mul(size.height) {
        pixels @ 1..=MAX_IMAGE_PIXELS => Ok((media_type, pixels)),
        _ => Err(format!(
            "has {} × {} pixels, and an image may have 1 to {MAX_IMAGE_PIXELS}",
            size.width, size.height
        )),
    }
}
