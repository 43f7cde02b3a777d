//! Values as Python's `str` writes them, which is what a template prints.

use std::fmt::Write;

use minijinja::value::ValueKind;
use minijinja::{Error, Value};

use super::python::fault;

/// Deeper than any job can nest. Only a value that holds itself gets here.
pub(super) const MAX_DEPTH: usize = 300;

pub(super) fn write_str(value: &Value, out: &mut impl Write) -> Result<(), Error> {
    match value.as_str() {
        Some(text) => Ok(out.write_str(text)?),
        None => write_repr(value, out, 0),
    }
}

pub(super) fn to_str(value: &Value) -> Result<String, Error> {
    let mut text = String::new();
    write_str(value, &mut text).map(|()| text)
}

/// Rust switches to an exponent where Python does, but gives it no sign and no second digit.
pub(super) fn float(number: f64) -> String {
    let text = format!("{number:?}");
    match text
        .split_once('e')
        .and_then(|(digits, power)| Some((digits, power.parse::<i32>().ok()?)))
    {
        Some((digits, power)) => format!("{digits}e{power:+03}"),
        None => text,
    }
}

fn write_repr(value: &Value, out: &mut impl Write, depth: usize) -> Result<(), Error> {
    match value.kind() {
        _ if depth > MAX_DEPTH => return Err(fault("it printed a value that holds itself")),
        ValueKind::Number if !value.is_integer() => {
            out.write_str(&float(value.clone().try_into()?))?
        }
        ValueKind::String => write_quoted(value.as_str().unwrap_or_default(), out)?,
        kind @ (ValueKind::Map | ValueKind::Seq) if !value.is_tuple() => {
            let is_map = kind == ValueKind::Map;
            out.write_char(if is_map { '{' } else { '[' })?;
            for (at, item) in value.try_iter()?.enumerate() {
                out.write_str(if at > 0 { ", " } else { "" })?;
                write_repr(&item, out, depth + 1)?;
                if is_map {
                    out.write_str(": ")?;
                    write_repr(&value.get_item(&item)?, out, depth + 1)?;
                }
            }
            out.write_char(if is_map { '}' } else { ']' })?;
        }
        _ => write!(out, "{value}")?,
    }
    Ok(())
}

fn write_quoted(text: &str, out: &mut impl Write) -> std::fmt::Result {
    let quote = if text.contains('\'') && !text.contains('"') { '"' } else { '\'' };
    out.write_char(quote)?;
    for character in text.chars() {
        let is_invisible = character.is_control()
            || (character.is_whitespace() && character != ' ')
            || matches!(character, '\u{ad}' | '\u{200b}'..='\u{200f}' | '\u{feff}');
        match character {
            '\\' | '\n' | '\r' | '\t' => write!(out, "{}", character.escape_default()),
            _ if character == quote => write!(out, "\\{quote}"),
            ..='\u{ff}' if is_invisible => write!(out, "\\x{:02x}", u32::from(character)),
            _ if is_invisible => write!(out, "\\u{:04x}", u32::from(character)),
            _ => out.write_char(character),
        }?;
    }
    out.write_char(quote)
}
