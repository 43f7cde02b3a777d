//! Makes minijinja behave as the Jinja that transformers runs.

use minijinja::syntax::SyntaxConfig;
use minijinja::value::{ValueKind, from_args};
use minijinja::{AutoEscape, Environment, Error, ErrorKind, State, Value};
use minijinja_contrib::pycompat;
use regex::Regex;

use super::bounds::{bounded, handled, with_bounds};
use super::repr;

pub(super) fn environment(name: &'static str, source: &str) -> Result<Environment<'static>, Error> {
    let mut environment = Environment::new();
    environment.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
    environment.set_auto_escape_callback(|_| AutoEscape::None);
    environment.set_unknown_method_callback(call_method);
    environment.add_filter("tojson", super::tojson::tojson);
    environment.set_formatter(|out, _, value| {
        handled(std::slice::from_ref(value))?;
        repr::write_str(value, out)
    });
    environment.add_filter("handled", |values: Vec<Value>| handled(&values));
    environment.add_filter("string", repr::to_str);
    environment.add_filter("bounded", bounded);
    environment.add_function("raise_exception", |message: String| Err::<Value, _>(fault(message)));
    environment.add_function("strftime_now", |format: &str| {
        jiff::fmt::strtime::format(format, &jiff::Zoned::now()).map_err(fault)
    });
    environment.add_test("iterable", |value: &Value| !value.is_none() && value.try_iter().is_ok());
    environment.add_test("sequence", |value: &Value| {
        use ValueKind::{Map, Seq, String, Undefined};
        matches!(value.kind(), Map | Seq | String | Undefined)
    });
    environment.add_template_owned(name, with_bounds(&as_plain_jinja(source)?)?)?;
    Ok(environment)
}

pub(super) fn fault(problem: impl ToString) -> Error {
    Error::new(ErrorKind::InvalidOperation, problem.to_string())
}

/// Jinja reads any line ending as `\n`, and transformers' `generation` block only marks text.
fn as_plain_jinja(source: &str) -> Result<String, Error> {
    let tag = Regex::new(r"(\{%[-+]?\s*(?:end)?)generation(\s*[-+]?%\})").map_err(fault)?;
    Ok(tag.replace_all(&source.replace("\r\n", "\n"), "${1}with${2}").into_owned())
}

fn call_method(
    state: &mut State,
    value: &Value,
    method: &str,
    args: &[Value],
) -> Result<Value, Error> {
    let one_string = || from_args::<(&str,)>(args).map(|(text,)| text);
    match (value.as_str(), method) {
        (Some(text), "removeprefix") => Ok(text.strip_prefix(one_string()?).unwrap_or(text).into()),
        (Some(text), "removesuffix") => Ok(text.strip_suffix(one_string()?).unwrap_or(text).into()),
        (Some(text), "partition") => {
            let separator = one_string()?;
            let parts = text.split_once(separator).map(|(head, tail)| [head, separator, tail]);
            Ok(parts.unwrap_or([text, "", ""]).into_iter().collect())
        }
        (Some(text), "rpartition") => {
            let separator = one_string()?;
            let parts = text.rsplit_once(separator).map(|(head, tail)| [head, separator, tail]);
            Ok(parts.unwrap_or(["", "", text]).into_iter().collect())
        }
        (Some(text), "rsplit") => {
            let (separator, splits): (&str, Option<i64>) = from_args(args)?;
            let count = splits.and_then(|splits| usize::try_from(splits).ok());
            let count = count.map_or(usize::MAX, |splits| splits.saturating_add(1));
            let parts: Vec<&str> = text.rsplitn(count, separator).collect();
            Ok(parts.into_iter().rev().collect())
        }
        (Some(text), "index") => {
            let at = text.find(one_string()?).ok_or_else(|| fault("substring not found"))?;
            Ok(text[..at].chars().count().into())
        }
        (None, "index") if value.kind() == ValueKind::Seq => {
            let (wanted,): (&Value,) = from_args(args)?;
            let at = value.try_iter()?.position(|item| item == *wanted);
            Ok(at.ok_or_else(|| fault("value is not in the list"))?.into())
        }
        _ => pycompat::unknown_method_callback(state, value, method, args),
    }
}
