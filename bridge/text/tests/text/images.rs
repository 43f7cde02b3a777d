//! Images: where the template puts them, and which are refused.

use inferry_testkit::{Toy, picture, png};
use serde_json::json;

use crate::*;

fn seeing() -> Arc<Model> {
    load(&Toy::seeing().files())
}

fn showing(parts: &[Value]) -> Value {
    json!({"messages": [{"role": "user", "content": parts}]})
}

fn text(words: &str) -> Value {
    json!({"type": "text", "text": words})
}

fn at(url: &str) -> Value {
    json!({"type": "image_url", "image_url": {"url": url}})
}

/// The prompt, with the file's number in place of each image.
fn shown(job: &Value, files: &[&[u8]]) -> String {
    let generation = plan(&seeing(), job).generation(0);
    let mut prompt = generation.prompt.to_vec();
    for image in &generation.sampling.images {
        assert_eq!(prompt[image.position], Toy::FIRST);
        let number = files.iter().position(|it| **it == *image.bytes).unwrap();
        prompt[image.position] = u32::from(b'0') + number as u32;
    }
    prompt.into_iter().map(|id| char::from(u8::try_from(id).unwrap())).collect()
}

#[test]
fn each_image_has_its_own_placeholder_and_a_spelling_is_none() {
    let [red, blue] = [[255, 0, 0], [0, 0, 255]].map(|colour| png(64, colour));
    let job = showing(&[picture(&blue), text(" <image> or "), picture(&red), picture(&blue)]);
    assert_eq!(shown(&job, &[&red, &blue]), "[user]1 <image> or 01");
    let images = plan(&seeing(), &job).generation(0).sampling.images.clone();
    assert!(images[0].hash != images[1].hash && images[0].hash == images[2].hash);
}

#[test]
fn a_results_image_that_the_template_would_drop_moves_to_a_user_turn() {
    let [red, blue] = [[255, 0, 0], [0, 0, 255]].map(|colour| png(64, colour));
    let call =
        json!({"id": "a", "type": "function", "function": {"name": "see", "arguments": "{}"}});
    let job = json!({"messages": [
        {"role": "user", "content": [picture(&red)]},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "a", "content": [text("Seen"), picture(&blue)]},
    ]});
    let prompt = shown(&job, &[&red, &blue]);
    let (before, last) = prompt.rsplit_once("[user]").unwrap();
    assert!(before.starts_with("[user]0") && before.contains("Seen"), "{prompt}");
    assert!(last.ends_with('1'), "{prompt}");
}

#[test]
fn base64_may_have_line_breaks_and_no_padding_and_the_bytes_tell_the_type() {
    let url = "DATA:image/jpeg;base64,R0lGODlh\r\nAQABAAAAADs";
    let generation = plan(&seeing(), &showing(&[at(url)])).generation(0);
    assert_eq!(generation.sampling.images[0].media_type, "image/gif");
}

#[test]
fn a_bad_image_is_a_400_that_names_its_part() {
    let (model, sized) = (seeing(), |side| picture(&png(side, [0; 3])));
    for (parts, words) in [
        (vec![text("a"), at("http://127.0.0.1:1/a.png")], "part 1 of message 0 must have a URL"),
        (vec![at("data:image/png;base64,iV*O")], "broken base64"),
        (vec![picture(b"<svg xmlns='http://www.w3.org/2000/svg'/>")], "is no PNG"),
        (vec![picture(b"")], "is no PNG"),
        (vec![picture(&png(64, [0; 3])[..18])], "damaged image/png"),
        (vec![sized(0)], "0 × 0 pixels"),
        (vec![sized(8193)], "8193 × 8193 pixels"),
        (vec![sized(8192); 9], "part 8 of message 0 takes the job's images past"),
        (vec![sized(1); 257], "at most 256 images, not 257"),
        (
            vec![picture(&[png(1, [0; 3]), vec![0; 20 << 20]].concat())],
            "an image may have 20971520",
        ),
    ] {
        let error = try_plan(&model, &showing(&parts)).err().unwrap();
        assert_eq!((error.code, error.param.as_deref()), (400, Some("messages")));
        assert!(error.message.contains(words), "{}", error.message);
    }
    plan(&model, &showing(&vec![sized(1); 256]));
    let scored = merged(showing(&[sized(1)]), &json!({"prompt_logprobs": 0}));
    assert_eq!(try_plan(&model, &scored).err().unwrap().param.unwrap(), "prompt_logprobs");
}

#[test]
fn a_model_that_cannot_see_says_why() {
    let llama = with_file(Toy::seeing().files(), "config.json", json!({"model_type": "llama"}));
    for (files, words) in
        [(llama, "reads only text"), (Toy::byte_level(&[]).files(), "places none")]
    {
        let error = try_plan(&load(&files), &showing(&[picture(&png(1, [0; 3]))])).err().unwrap();
        assert!(error.code == 400 && error.message.contains(words), "{}", error.message);
    }
}
