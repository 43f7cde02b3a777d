//! Where a sample call's name and arguments stand, and how they are spelt.

use super::common::{after, before, between, split_end, split_start};
use super::keep;
use super::samples::{AWKWARD, NUMBER, STRING, Samples, arguments};
use crate::format::{Body, Literal, NAME, Object, Tags};
use crate::template::probe::NAMES;

/// A call's body, with what stands before and after it. A repeated name is a wildcard.
pub(super) struct Found<'a> {
    pub head: String,
    pub body: Body,
    pub rest: &'a str,
}

/// The first call in `text`, which is to `name`.
pub(super) fn find<'a>(text: &'a str, name: &str, samples: &Samples) -> Option<Found<'a>> {
    let key = text.find(STRING[0])?;
    let end = key + text[key..].find(NUMBER[1])? + NUMBER[1].len();
    let (start, body, end) = json(text, name, key, end).or_else(|| {
        let start = text[..key].rfind(name)?;
        let (inside, rest) = (&text[start + name.len()..end], &text[end..]);
        let (body, taken) =
            literal(inside, rest, samples).or_else(|| tags(inside, rest, name, samples))?;
        Some((start, body, end + taken))
    })?;
    Some(Found { head: text[..start].replace(name, NAME), body, rest: &text[end..] })
}

/// Arguments in JSON, or as Python prints a dict, or as JSON within a string.
fn json(text: &str, name: &str, key: usize, end: usize) -> Option<(usize, Body, usize)> {
    let open = text[..key].rfind('{')?;
    let close = end + text[end..].find('}')? + 1;
    let (open, close) = match text[open + 1..key].trim() {
        "\"" | "'" => (open, close),
        "\\\"" if text[..open].ends_with('"') && text[close..].starts_with('"') => {
            (open - 1, close + 1)
        }
        _ => return None,
    };
    let quoted = format!("\"{name}\"");
    let object = || {
        // The name is in the same object if no other opens or closes between the two.
        let start = text[..open].rfind('{')?;
        let end = close + text[close..].find('}')? + 1;
        let frame = [&text[start..open], &text[close..end]];
        let name_key = frame.iter().find_map(|part| last_key(before(part, &quoted)?))?;
        let keys = [name_key, last_key(frame[0])?].map(keep);
        let frame = frame.map(|part| keep(&part.replace(name, NAME)));
        Some((start, Body::Object(Object { keys, frame }), end))
    };
    object().or_else(|| {
        let start = text[..open].rfind(name)?;
        Some((start, Body::Json { name_end: keep(&text[start + name.len()..open]) }, close))
    })
}

/// The `"key"` of a text that ends in `"key": `.
fn last_key(text: &str) -> Option<&str> {
    let text = text.trim_end().strip_suffix(':')?.trim_end();
    Some(&text[text.strip_suffix('"')?.rfind('"')?..])
}

/// `inside` runs from the name's end to the last value's. Also returns how much of `rest` is body.
fn literal(inside: &str, rest: &str, samples: &Samples) -> Option<(Body, usize)> {
    let open = before(inside, STRING[0])?.trim();
    let brackets = [["(", ")"], ["{", "}"]].into_iter().find(|pair| pair[0] == open)?;
    let gap = between(inside, STRING[0], STRING[1])?;
    let quote = gap.trim_start().strip_prefix(['=', ':'])?.trim_start();
    let comma = between(inside, STRING[1], NUMBER[0])?.strip_prefix(quote)?;

    let backwards = serde_json::json!({NUMBER[0]: 1, STRING[0]: ""});
    let backwards = samples.render("", "", &[(NAMES[0], backwards)])?;
    let literal = Literal {
        brackets,
        assign: keep(&gap[..gap.len() - quote.len()]),
        comma: keep(comma),
        quote: if quote.len() > 1 { keep(quote) } else { "" },
        sorts_keys: backwards.rfind(STRING[0]) < backwards.rfind(NUMBER[0]),
    };
    Some((Body::Literal(literal), rest.find(brackets[1])? + 1))
}

fn tags(inside: &str, rest: &str, name: &str, samples: &Samples) -> Option<(Body, usize)> {
    let (first, second) = inside.split_once(STRING[1])?;
    let (to_key, value_open) = first.split_once(STRING[0])?;
    let (to_next_key, number_open) = second.split_once(NUMBER[0])?;
    let to_next_key = &to_next_key.replace(STRING[0], NAME);
    let (name_end, key_open) = split_end(to_key, to_next_key);
    let value_close = split_end(to_next_key, to_key).0.trim_end();

    // A marker that names the value's type has a wildcard there, unless all but strings share it.
    let json_open = number_open.strip_suffix(NUMBER[1])?;
    let list = samples.render("", "", &[(NAMES[0], serde_json::json!({"probe_f": [5]}))])?;
    let (same, differing) = split_start(json_open, list.rsplit_once("probe_f")?.1);
    let json_open = match super::common::atoms(differing).first() {
        _ if json_open == value_open => String::new(),
        Some(word) => [same, crate::format::WORD, &differing[word.end..]].concat(),
        None => json_open.to_owned(),
    };

    let awkward = samples.render("", "", &[(NAMES[0], arguments(AWKWARD))])?;
    let wrapper = awkward.split_once(AWKWARD).and_then(|(head, tail)| {
        Some([after(head.rsplit_once(STRING[0])?.1, value_open)?, before(tail, value_close)?])
    });
    let tags = Tags {
        name_end: keep(&name_end.replace(name, NAME)),
        key_open: keep(key_open),
        value_open: keep(&value_open.replace(STRING[0], NAME)),
        json_open: keep(&json_open),
        value_close: keep(value_close),
        wrapper: wrapper.unwrap_or_default().map(keep),
    };
    let taken = split_start(rest, &value_close.replace(NAME, NUMBER[0])).0.len();
    (!key_open.is_empty()).then_some((Body::Tags(tags), taken))
}
