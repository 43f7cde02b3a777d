//! What stops a template that loops or explodes.

use std::cell::Cell;

use minijinja::{Error, ErrorKind, Value};
use regex::{Captures, Regex};

use super::python::fault;

/// The instructions that one render may run: a few seconds' worth.
pub(super) const FUEL: u64 = 50_000_000;
/// The same for each of the small samples that are rendered at start.
pub(super) const SAMPLE_FUEL: u64 = 1_000_000;
pub(super) const MAX_PROMPT_BYTES: usize = 64 << 20;
/// For all the text that one render prints or hands to macros. Nested macros repeat a prompt's.
const MAX_HANDLED_BYTES: usize = 8 * MAX_PROMPT_BYTES;
/// The most items in a list that a template builds up.
const MAX_ITEMS: usize = 1 << 20;

pub(super) const ENDLESS: &str = "it takes too many steps, as an endless loop does";
const GROWING: &str = "it builds a value that keeps growing";
const TOO_LONG: &str = "a prompt may have 67108864 bytes at most";

thread_local!(static HANDLED_BYTES: Cell<usize> = const { Cell::new(0) });

pub(super) struct BoundedPrompt(pub Vec<u8>);

impl BoundedPrompt {
    /// Starts a render on this thread.
    pub fn new() -> Self {
        HANDLED_BYTES.set(0);
        Self(Vec::new())
    }
}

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
    fault(TOO_LONG)
}

/// Whether a render met one of these bounds, so that another would be as slow.
pub(super) fn is_runaway(error: &Error) -> bool {
    error.kind() == ErrorKind::OutOfFuel || matches!(error.detail(), Some(GROWING | TOO_LONG))
}

/// Fuel counts steps, and doubling a value needs few. To do it again, a template must assign the
/// value, print it into a block or hand it to a macro, so each of those is checked.
pub(super) fn with_bounds(source: &str) -> Result<String, Error> {
    const CODE: &str = r#"(?:'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*"|[^'"])*?"#;
    let raw = r"\{%[-+]?\s*raw\s*[-+]?%\}.*?endraw";
    let set = format!(r"(\{{%[-+]?\s*set\s+[[:word:].]+\s*=)({CODE})([-+]?%\}})");
    let head = format!(r"(\{{%[-+]?\s*macro\s+[[:word:]]+\s*\(({CODE})\)\s*)([-+]?%\}})");
    let tag = format!(r"(?s)\{{#.*?#\}}|{raw}|{set}|{head}|\{{%{CODE}%\}}|\{{\{{{CODE}\}}\}}");
    let parameter = Regex::new(r"(?:^|,)\s*([[:alpha:]_][[:word:]]*)").map_err(fault)?;
    let rewrite = |found: &Captures| match (found.get(1), found.get(4)) {
        (Some(_), _) => format!("{}({}) | bounded {}", &found[1], &found[2], &found[3]),
        (_, Some(_)) => {
            let names = parameter.captures_iter(&found[5]).map(|it| it[1].to_owned() + ", ");
            let names = String::from_iter(names);
            format!("{}%}}{{% if [{names}] | handled %}}{{% endif {}", &found[4], &found[6])
        }
        _ => found[0].to_owned(),
    };
    Ok(Regex::new(&tag).map_err(fault)?.replace_all(source, rewrite).into_owned())
}

pub(super) fn bounded(value: Value) -> Result<Value, Error> {
    let is_too_large = match value.as_str() {
        Some(text) => text.len() > MAX_PROMPT_BYTES,
        None => value.len().is_some_and(|length| length > MAX_ITEMS),
    };
    if is_too_large { Err(fault(GROWING)) } else { Ok(value) }
}

/// Counts values toward what one render may handle.
pub(super) fn handled(values: &[Value]) -> Result<(), Error> {
    for value in values {
        let bytes = bounded(value.clone())?.as_str().map_or(0, str::len);
        HANDLED_BYTES.set(HANDLED_BYTES.get() + bytes);
    }
    if HANDLED_BYTES.get() > MAX_HANDLED_BYTES { Err(fault(GROWING)) } else { Ok(()) }
}
