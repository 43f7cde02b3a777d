use super::MAX_PADDING_BYTES;
use super::python::Python;

/// Arguments that are meant to be JSON. They pass as they are, but for slips that have one reading:
/// a raw line break, an unknown escape, a last comma, Python's words and quotes, a missing bracket.
#[derive(Default)]
pub(super) struct Json {
    /// What is ready to be sent.
    pub ready: String,
    nesting: Nesting,
    /// A comma with its whitespace, a word or a backslash, whose meaning the next character tells.
    held: String,
    /// The first and the last character that is not whitespace.
    ends: Option<(char, char)>,
    python: Option<Box<Python<'static>>>,
}

impl Json {
    pub fn quotes(&self, next: char) -> bool {
        self.python.as_ref().map_or(self.nesting.in_string, |python| python.quotes(next))
    }

    /// Returns whether the character closes the arguments.
    pub fn push(&mut self, character: char) -> bool {
        let is_first_key =
            self.ends == Some(('{', '{')) && self.nesting.closers == "}" && !self.nesting.in_string;
        if character == '\'' && is_first_key {
            self.python.get_or_insert_with(|| {
                let mut python = Python::in_call(None);
                python.take();
                python.into()
            });
        }
        if let Some(python) = &mut self.python {
            let is_over = python.push(character);
            self.ready.push_str(&python.take());
            return is_over;
        }
        if !character.is_whitespace() {
            self.ends = Some((self.ends.map_or(character, |(first, _)| first), character));
        }
        match self.ends {
            None => return false,
            Some(('{', _)) if self.nesting.in_string => self.push_quoted(character),
            Some(('{', _)) => self.push_bare(character),
            _ => self.ready.push(character),
        }
        self.nesting.push(character)
    }

    pub fn finish(mut self, is_cut: bool) -> String {
        if let Some(mut python) = self.python.take() {
            return if is_cut { self.ready } else { self.ready + &python.finish() };
        }
        let has_value = ["true", "false", "null"].contains(&self.word())
            || self.ends.is_some_and(|(_, last)| "\"}]0123456789".contains(last));
        self.release();
        if has_value && !is_cut && !self.nesting.in_string && matches!(self.ends, Some(('{', _))) {
            self.ready.extend(self.nesting.closers.chars().rev());
        }
        self.ready
    }

    fn push_quoted(&mut self, character: char) {
        match (std::mem::take(&mut self.held).as_str(), character) {
            ("", '\\') => self.held.push(character),
            ("", '"') | ("\\", '\'') => self.ready.push(character),
            ("", _) => escape(character, &mut self.ready),
            (_, '"' | '\\' | '/' | 'b' | 'f' | 'n' | 'r' | 't' | 'u') => {
                self.ready.extend(['\\', character]);
            }
            _ => ['\\', character].into_iter().for_each(|it| escape(it, &mut self.ready)),
        }
    }

    fn push_bare(&mut self, character: char) {
        let has_comma = self.held.starts_with(',');
        let goes_on = if has_comma { character.is_whitespace() } else { character.is_alphabetic() };
        if has_comma && matches!(character, '}' | ']') {
            self.held.remove(0);
        }
        if !goes_on || self.held.len() >= MAX_PADDING_BYTES {
            self.release();
        }
        let waits = goes_on || character == ',' || character.is_alphabetic();
        if waits { &mut self.held } else { &mut self.ready }.push(character);
    }

    fn word(&self) -> &str {
        match self.held.as_str() {
            "True" => "true",
            "False" => "false",
            "None" => "null",
            held => held,
        }
    }

    fn release(&mut self) {
        let word = self.word().to_owned();
        self.ready.push_str(&word);
        self.held.clear();
    }
}

/// Follows JSON just far enough to tell where strings and values end. It checks nothing.
#[derive(Default)]
pub(super) struct Nesting {
    /// The brackets that are owed, the innermost last.
    closers: String,
    in_string: bool,
    escaped: bool,
}

impl Nesting {
    pub fn in_string(&self) -> bool {
        self.in_string
    }

    pub fn is_outside(&self) -> bool {
        self.closers.is_empty() && !self.in_string
    }

    /// Returns whether the character closes the outermost string, list or object.
    pub fn push(&mut self, character: char) -> bool {
        let was_outside = self.is_outside();
        match character {
            _ if self.escaped => self.escaped = false,
            '\\' if self.in_string => self.escaped = true,
            '"' => self.in_string = !self.in_string,
            _ if self.in_string => {}
            '{' => self.closers.push('}'),
            '[' => self.closers.push(']'),
            '}' | ']' => _ = self.closers.pop(),
            _ => {}
        }
        !was_outside && self.is_outside()
    }
}

/// Appends a character as it is written within a JSON string.
pub(super) fn escape(character: char, json: &mut String) {
    match character {
        '"' => json.push_str("\\\""),
        '\\' => json.push_str("\\\\"),
        '\n' => json.push_str("\\n"),
        '\r' => json.push_str("\\r"),
        '\t' => json.push_str("\\t"),
        ..' ' => json.push_str(&format!("\\u{:04x}", u32::from(character))),
        _ => json.push(character),
    }
}

pub(super) fn escaped(text: &str) -> String {
    let mut json = String::with_capacity(text.len());
    text.chars().for_each(|character| escape(character, &mut json));
    json
}
