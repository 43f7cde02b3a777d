//! What stops a template that loops or explodes.

use minijinja::{Error, Value};
use regex::{Captures, Regex};

use super::python::fault;

/// The instructions that one render may run: a few seconds' worth.
pub(super) const FUEL: u64 = 50_000_000;
/// The same for each of the small samples that are rendered at start.
pub(super) const SAMPLE_FUEL: u64 = 100_000;
pub(super) const MAX_PROMPT_BYTES: usize = 64 << 20;
/// The most items in a list that a template builds up.
const MAX_ITEMS: usize = 1 << 20;

pub(super) struct BoundedPrompt(pub Vec<u8>);

impl std::io::Write for BoundedPrompt {
    fn write(&mut self, bytes: &[u8]) -> std::io::Result<usize> {
        if self.0.len() + bytes.len() > MAX_PROMPT_BYTES {
            return Err(std::io::ErrorKind::OutOfMemory.into());
        }
        self.0.write(bytes)
    }

    fn flush(&mut self) -> std::io::Result<()> {
        Ok(())
    }
}

pub(super) fn too_long() -> Error {
    fault(format!("a prompt may have {MAX_PROMPT_BYTES} bytes at most"))
}

/// Fuel counts steps, and a loop that doubles a value needs few. It must keep the value in a
/// namespace, so each assignment to one is checked.
pub(super) fn with_bounds(source: &str) -> Result<String, Error> {
    const CODE: &str = r#"(?:'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*"|[^'"])*?"#;
    let raw = r"\{%[-+]?\s*raw\s*[-+]?%\}.*?endraw";
    let set = format!(r"(\{{%[-+]?\s*set\s+[[:word:]]+\.[[:word:]]+\s*=)({CODE})([-+]?%\}})");
    let tag = format!(r"(?s)\{{#.*?#\}}|{raw}|{set}|\{{%{CODE}%\}}|\{{\{{{CODE}\}}\}}");
    let rewrite = |found: &Captures| match found.get(1) {
        Some(_) => format!("{}({}) | bounded {}", &found[1], &found[2], &found[3]),
        None => found[0].to_owned(),
    };
    Ok(Regex::new(&tag).map_err(fault)?.replace_all(source, rewrite).into_owned())
}

pub(super) fn bounded(value: Value) -> Result<Value, Error> {
    let is_too_large = match value.as_str() {
        Some(text) => text.len() > MAX_PROMPT_BYTES,
        None => value.len().is_some_and(|length| length > MAX_ITEMS),
    };
    if is_too_large {
        Err(fault("it ran out of fuel, on a value that keeps growing"))
    } else {
        Ok(value)
    }
}
