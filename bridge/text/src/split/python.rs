//! Keyword arguments and literals, as in Python, rewritten as JSON while they are read.

use super::json::{escape, escaped};
use super::{Keys, MAX_HELD_BYTES, MAX_NAME_BYTES, MAX_PADDING_BYTES, Types};

#[derive(Default)]
pub(super) struct Python<'a> {
    json: String,
    keys: Option<&'a Keys>,
    /// Those of the argument that is being read.
    types: Option<Types>,
    /// Where in `json` a string starts whose argument can't be one. Some templates quote all values.
    misquoted: Option<usize>,
    in_raw_string: bool,
    depth: usize,
    in_call: bool,
    /// A name or a number so far.
    word: String,
    /// A comma waits for the next value, since JSON has no trailing one.
    owes_comma: bool,
    string: Option<Quoted>,
}

struct Quoted {
    quote: char,
    /// 1, or 3 for a long string.
    quote_count: usize,
    is_empty: bool,
    /// Quotes and whitespace that end the string if punctuation follows. Some templates escape no
    /// quotes, and their models follow suit.
    ending: String,
    /// What has followed a backslash so far.
    escape: Option<String>,
}

impl<'a> Python<'a> {
    /// Starts after a call's opening bracket.
    pub fn in_call(keys: Option<&'a Keys>) -> Self {
        Self { json: "{".to_owned(), keys, depth: 1, in_call: true, ..Self::default() }
    }

    /// What is ready to be sent.
    pub fn take(&mut self) -> String {
        self.misquoted.take_if(|_| self.json.len() > MAX_HELD_BYTES);
        let ready = self.misquoted.as_mut().map_or(self.json.len(), std::mem::take);
        self.json.drain(..ready).collect()
    }

    /// At a marker that stands for a quote. Returns whether it opens a string.
    pub fn toggle_raw_string(&mut self) -> bool {
        self.in_raw_string = !self.in_raw_string;
        if self.in_raw_string {
            self.start_string();
        } else {
            self.close_string();
        }
        self.in_raw_string
    }

    /// A whole literal, such as `{'a': True}`. The result may not be valid JSON.
    pub fn literal(text: &str) -> String {
        let mut python = Self::default();
        text.chars().for_each(|character| _ = python.push(character));
        python.finish()
    }

    pub fn quotes(&self, next: char) -> bool {
        self.string.as_ref().is_some_and(|string| !string.is_ended_by(next))
    }

    /// Returns whether the character closes the call.
    pub fn push(&mut self, character: char) -> bool {
        if self.in_raw_string {
            escape(character, &mut self.json);
            return false;
        }
        if let Some(string) = &mut self.string {
            if !string.is_ended_by(character) {
                string.push(character, &mut self.json);
                return false;
            }
            self.end_string();
        }
        if !character.is_whitespace() && !"'\"()[]{},:=".contains(character) {
            if self.word.len() >= MAX_NAME_BYTES {
                self.end_word(false);
            }
            self.word.push(character);
            return false;
        }
        if !character.is_whitespace() {
            self.end_word(matches!(character, '=' | ':'));
        } else if !self.word.is_empty() && !self.word.ends_with(' ') {
            self.word.push(' ');
        }
        match character {
            '\'' | '"' => {
                self.start_string();
                let (ending, escape) = (String::new(), None);
                self.string = Some(Quoted {
                    quote: character,
                    quote_count: 1,
                    is_empty: true,
                    ending,
                    escape,
                });
            }
            '(' | '[' | '{' => {
                self.start_value(if character == '{' { "{" } else { "[" });
                self.depth += 1;
            }
            ')' | ']' | '}' => {
                self.depth = self.depth.saturating_sub(1);
                let ends_call = self.in_call && self.depth == 0;
                self.json.push(if ends_call || character == '}' { '}' } else { ']' });
                self.owes_comma = false;
                return ends_call;
            }
            ',' => (self.owes_comma, self.types) = (true, None),
            ':' | '=' => self.json.push_str(": "),
            _ => {}
        }
        false
    }

    pub fn finish(&mut self) -> String {
        if self.string.as_ref().is_some_and(|string| string.is_ended_by(',')) {
            self.end_string();
        }
        self.end_word(false);
        std::mem::take(&mut self.json)
    }

    fn start_value(&mut self, json: &str) {
        if std::mem::take(&mut self.owes_comma) {
            self.json.push_str(", ");
        }
        self.json.push_str(json);
    }

    fn end_string(&mut self) {
        if let Some(Quoted { ending, quote_count, .. }) = self.string.take() {
            let ending = ending.trim_end();
            self.json.push_str(&escaped(&ending[..ending.len() - quote_count]));
            self.close_string();
        }
    }

    fn start_string(&mut self) {
        self.start_value("\"");
        let is_misquoted = self.depth == 1 && self.types.is_some_and(|it| !it.allows("string"));
        self.misquoted = is_misquoted.then(|| self.json.len() - 1);
    }

    fn close_string(&mut self) {
        self.json.push('"');
        if let Some((start, types)) = self.misquoted.take().zip(self.types)
            && let Ok(text) = serde_json::from_str::<String>(&self.json[start..])
            && let Some(value) = types.as_json(&text)
        {
            self.json.replace_range(start.., &value);
        }
    }

    fn end_word(&mut self, is_key: bool) {
        let word = std::mem::take(&mut self.word);
        let word = word.trim_end();
        if is_key && self.depth == 1 {
            self.types = self.keys.and_then(|keys| keys.get(word)).copied();
        }
        let number = || match serde_json::from_str::<serde_json::Number>(word) {
            Ok(_) => Some(word.to_owned()),
            Err(_) if word.starts_with(['0', '_']) => None,
            Err(_) => {
                let number: f64 = word.replace('_', "").parse().ok()?;
                number.is_finite().then(|| number.to_string())
            }
        };
        let json = match word {
            "" => return,
            _ if is_key => None,
            "True" | "true" => Some("true".to_owned()),
            "False" | "false" => Some("false".to_owned()),
            "None" | "null" => Some("null".to_owned()),
            _ => number(),
        };
        self.start_value(&json.unwrap_or_else(|| format!("\"{}\"", escaped(word))));
    }
}

impl Quoted {
    fn is_ended_by(&self, next: char) -> bool {
        let quotes = || self.ending.trim_end().chars().rev().take_while(|&last| last == self.quote);
        matches!(next, ',' | ':' | ')' | ']' | '}') && quotes().count() >= self.quote_count
    }

    fn push(&mut self, character: char, json: &mut String) {
        if let Some(mut sequence) = self.escape.take() {
            if sequence.is_empty() || character.is_ascii_hexdigit() {
                sequence.push(character);
                self.escape = (!unescape(&sequence, json)).then_some(sequence);
                return;
            }
            json.extend(["\\\\", &sequence]);
        }
        let may_end =
            character == self.quote || (character.is_whitespace() && !self.ending.is_empty());
        if may_end && self.ending.len() < MAX_PADDING_BYTES {
            self.ending.push(character);
            if self.is_empty && self.ending.chars().eq([self.quote; 2]) {
                (self.quote_count, self.is_empty) = (3, false);
                self.ending.clear();
            }
            return;
        }
        self.is_empty = false;
        self.ending.drain(..).for_each(|held| escape(held, json));
        match character {
            '\\' => self.escape = Some(String::new()),
            _ if character == self.quote => self.ending.push(character),
            _ => escape(character, json),
        }
    }
}

/// Writes what follows a backslash, or returns false if it needs more digits.
fn unescape(sequence: &str, json: &mut String) -> bool {
    let mut characters = sequence.chars();
    let (kind, digits) = (characters.next().unwrap_or_default(), characters.as_str());
    match (kind, digits.len()) {
        ('x', ..2) | ('u', ..4) | ('U', ..8) => return false,
        ('x' | 'U', _) => {
            let code = u32::from_str_radix(digits, 16).ok().and_then(char::from_u32);
            escape(code.unwrap_or(char::REPLACEMENT_CHARACTER), json);
        }
        ('u' | 'n' | 'r' | 't' | 'b' | 'f' | '"' | '\\' | '/', _) => json.extend(["\\", sequence]),
        ('\'', _) => json.push('\''),
        ('\n', _) => {}
        _ => json.extend(["\\\\", &escaped(sequence)]),
    }
    true
}
