//! Makes batch rows of a table's cells, and of bare bodies.

use std::collections::BTreeSet;

use inferry_schemas::JobKind;
use inferry_store::line::{self, MAX_ROW_BYTES};
use serde::de::IgnoredAny;
use serde_json::{Map, Value, json};

use super::Raw;
use crate::Error;

const DEFAULT_COLUMN: &str = "prompt";
/// The field that makes a body a job of each kind.
const KINDS: [(&str, JobKind); 3] =
    [("messages", JobKind::Chat), ("prompt", JobKind::Completion), ("input", JobKind::Embedding)];
const COLUMNS_SHOWN: usize = 30;
const NAME_CHARS_SHOWN: usize = 60;

/// What the command line adds to an input. A row's own fields win over it.
#[derive(Default)]
pub struct Shape {
    pub model: Option<String>,
    /// The column that holds each row's text.
    pub column: Option<String>,
    pub id_column: Option<String>,
    /// What a table's rows are. By default, chats.
    pub kind: Option<JobKind>,
    pub fields: Map<String, Value>,
}

/// A row of a table.
pub(super) struct Cells<'a> {
    /// From 1, without the header and the empty rows.
    pub number: u64,
    pub line: u64,
    pub text: &'a [u8],
    pub id: Option<&'a [u8]>,
    pub problem: Option<String>,
}

/// The fields of JSON lines that `--column` and `--id-column` mean.
#[derive(Default)]
pub(super) struct JsonColumns {
    text: Option<String>,
    id: Option<String>,
}

impl Shape {
    pub(super) fn text_column(&self) -> &str {
        self.column.as_deref().unwrap_or(DEFAULT_COLUMN)
    }

    /// Where the text's column is among `names`, and the id's.
    pub(super) fn columns(&self, names: &[String]) -> Result<(usize, Option<usize>), Error> {
        let id = self.id_column.as_deref().map(|wanted| find(names, wanted, "--id-column"));
        Ok((find(names, self.text_column(), "--column")?, id.transpose()?))
    }

    /// `names` are the fields of the first lines.
    pub(super) fn json_columns(
        &self,
        names: impl Iterator<Item = String>,
    ) -> Result<JsonColumns, Error> {
        let names = Vec::from_iter(BTreeSet::from_iter(names));
        let has = |wanted: &str| names.iter().any(|name| name == wanted);
        if self.model.is_none() || names.is_empty() || has("body") && self.column.is_none() {
            return Ok(JsonColumns::default());
        }
        let name = |wanted, flag| find(&names, wanted, flag).map(|at| names[at].clone());
        let is_table = self.column.is_some() || !KINDS.iter().any(|(field, _)| has(field));
        Ok(JsonColumns {
            text: is_table.then(|| name(self.text_column(), "--column")).transpose()?,
            id: self.id_column.as_deref().map(|it| name(it, "--id-column")).transpose()?,
        })
    }

    pub(super) fn of_cells(&self, Cells { number, line, text, id, problem }: Cells) -> Raw {
        let number = number.to_string();
        let id = id.unwrap_or(number.as_bytes());
        let custom_id = str::from_utf8(id).ok().map(str::trim).filter(|id| !id.is_empty());
        let empty = |column: &str| format!("the column {column:?} is empty");
        let problem = match (problem, str::from_utf8(text), str::from_utf8(id), custom_id) {
            (Some(problem), ..) => problem,
            (_, Err(_), ..) | (_, _, Err(_), _) => {
                "the row is not UTF-8: save the file as UTF-8".into()
            }
            (.., None) => empty(self.id_column.as_deref().unwrap_or_default()),
            (_, Ok(text), ..) if text.trim().is_empty() => empty(self.text_column()),
            (_, Ok(text), _, Some(id)) => {
                let kind = self.kind.unwrap_or(JobKind::Chat);
                let text = row(json!(id).to_string().as_bytes(), kind, &self.body_of(kind, text));
                return Raw { line, text, has_bad_cells: false };
            }
        };
        let text = json!({"custom_id": custom_id, "problem": problem}).to_string().into();
        Raw { line, text, has_bad_cells: true }
    }

    fn body_of(&self, kind: JobKind, text: &str) -> Vec<u8> {
        let (name, value) = match kind {
            // Messages that `--set` gives, such as a system prompt, come first.
            JobKind::Chat => {
                let first = self.fields.get("messages").and_then(Value::as_array);
                let user = json!({"role": "user", "content": text});
                ("messages", first.into_iter().flatten().cloned().chain([user]).collect())
            }
            JobKind::Completion => ("prompt", json!(text)),
            JobKind::Embedding => ("input", json!(text)),
        };
        self.completed(vec![(name.to_owned(), value.to_string().as_bytes())])
    }

    /// A line that needs nothing, or is beyond help, stays as it is.
    pub(super) fn of_json(
        &self,
        columns: &JsonColumns,
        number: u64,
        line: u64,
        text: Vec<u8>,
    ) -> Raw {
        let is_shaped = (self.model.is_some() || !self.fields.is_empty())
            && text.len() <= MAX_ROW_BYTES
            && text.starts_with(b"{")
            && serde_json::from_slice::<IgnoredAny>(&text).is_ok();
        let shaped = is_shaped.then(|| match (&columns.text, line::field(&text, "body")) {
            (Some(column), _) => {
                let cell = |name| plain(line::field(&text, name).unwrap_or_default());
                let (own, id) = (cell(column), columns.id.as_deref().map(cell));
                let cells = Cells { number, line, text: &own, id: id.as_deref(), problem: None };
                Some(self.of_cells(cells))
            }
            (None, Some(body)) => self.with_fields(&text, body).map(|text| whole(line, text)),
            (None, None) => self.of_body(columns, number, &text).map(|text| whole(line, text)),
        });
        shaped.flatten().unwrap_or(whole(line, text))
    }

    fn with_fields(&self, row: &[u8], body: &[u8]) -> Option<Vec<u8>> {
        let own = Vec::from_iter(line::fields(body));
        (body.starts_with(b"{") && self.lacking(&own).next().is_some()).then(|| {
            let body = self.completed(own);
            let others = line::fields(row).filter(|(name, _)| name != "body");
            object(others.chain([("body".to_owned(), &body[..])]))
        })
    }

    fn of_body(&self, columns: &JsonColumns, number: u64, body: &[u8]) -> Option<Vec<u8>> {
        self.model.as_ref().filter(|_| line::field(body, "url").is_none())?;
        let id_name = columns.id.as_deref().unwrap_or("custom_id");
        let (ids, own): (Vec<_>, Vec<_>) =
            line::fields(body).partition(|(name, _)| name == id_name);
        let number =
            if columns.id.is_some() { json!(null) } else { json!(number.to_string()) }.to_string();
        let id = ids.first().map_or(number.as_bytes(), |(_, id)| id);
        let kind = KINDS.iter().find(|(field, _)| own.iter().any(|(name, _)| name == field));
        Some(row(id, kind.map_or(JobKind::Chat, |(_, kind)| *kind), &self.completed(own)))
    }

    fn lacking(&self, own: &[(String, &[u8])]) -> impl Iterator<Item = (String, String)> {
        let model = self.model.iter().filter(|_| !self.fields.contains_key("model"));
        let model = model.map(|model| ("model".to_owned(), json!(model).to_string()));
        let fields = self.fields.iter().map(|(name, value)| (name.clone(), value.to_string()));
        model.chain(fields).filter(|(name, _)| own.iter().all(|(own, _)| own != name))
    }

    fn completed(&self, own: Vec<(String, &[u8])>) -> Vec<u8> {
        let lacking = Vec::from_iter(self.lacking(&own));
        object(lacking.iter().map(|(name, value)| (name.clone(), value.as_bytes())).chain(own))
    }
}

pub(super) fn is_same_name(name: &str, wanted: &str) -> bool {
    name.trim().to_lowercase() == wanted.trim().to_lowercase()
}

/// The exact name, or else the one that differs only in case or in the spaces around it.
fn find(names: &[String], wanted: &str, flag: &'static str) -> Result<usize, Error> {
    let is_exact = names.iter().any(|name| name == wanted);
    let fits = |name: &str| if is_exact { name == wanted } else { is_same_name(name, wanted) };
    match Vec::from_iter((0..names.len()).filter(|&at| fits(&names[at])))[..] {
        [only] => Ok(only),
        [_, ..] => Err(Error::RepeatedColumn(wanted.to_owned())),
        [] => {
            let shown = names.iter().filter(|name| !name.is_empty()).take(COLUMNS_SHOWN);
            let found = shown.map(|name| name.chars().take(NAME_CHARS_SHOWN).collect()).collect();
            Err(Error::NoColumn { flag, wanted: wanted.to_owned(), found })
        }
    }
}

/// A JSON value as a cell would hold it.
fn plain(value: &[u8]) -> Vec<u8> {
    match serde_json::from_slice::<Option<String>>(value) {
        Ok(text) => text.unwrap_or_default().into(),
        Err(_) => value.to_vec(),
    }
}

fn whole(line: u64, text: Vec<u8>) -> Raw {
    Raw { line, text, has_bad_cells: false }
}

fn row(id: &[u8], kind: JobKind, body: &[u8]) -> Vec<u8> {
    let middle = format!(r#","method":"POST","url":"{}","body":"#, line::url_of(kind));
    [br#"{"custom_id":"#, id, middle.as_bytes(), body, b"}"].concat()
}

fn object<'a>(fields: impl Iterator<Item = (String, &'a [u8])>) -> Vec<u8> {
    let fields =
        fields.map(|(name, value)| [json!(name).to_string().as_bytes(), b":", value].concat());
    [b"{", &Vec::from_iter(fields).join(&b',')[..], b"}"].concat()
}
