/// Follows JSON just far enough to tell where strings and values end. It checks nothing.
#[derive(Default)]
pub(super) struct Nesting {
    depth: usize,
    in_string: bool,
    escaped: bool,
}

impl Nesting {
    pub fn in_string(&self) -> bool {
        self.in_string
    }

    pub fn is_outside(&self) -> bool {
        self.depth == 0 && !self.in_string
    }

    /// Returns whether the character closes the outermost string, list or object.
    pub fn push(&mut self, character: char) -> bool {
        let was_outside = self.is_outside();
        match character {
            _ if self.escaped => self.escaped = false,
            '\\' if self.in_string => self.escaped = true,
            '"' => self.in_string = !self.in_string,
            _ if self.in_string => {}
            '{' | '[' => self.depth += 1,
            '}' | ']' => self.depth = self.depth.saturating_sub(1),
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
