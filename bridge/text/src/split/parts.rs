/// A stretch of a model's output, by what it is for.
pub(crate) enum Part {
    Reasoning(String),
    Text(String),
    /// A new call, with its name.
    Call(String),
    /// More of the last call's JSON.
    Arguments(String),
    EndOfTurn,
}

/// Parts in their order, with neighbours of one kind joined.
#[derive(Default)]
pub(super) struct Parts {
    pub list: Vec<Part>,
    /// Whether the last call has any arguments yet.
    pub has_arguments: bool,
    /// All the text so far.
    pub text_bytes: usize,
}

impl Parts {
    pub fn prose(&mut self, text: &str, is_reasoning: bool) {
        self.text_bytes += if is_reasoning { 0 } else { text.len() };
        match (self.list.last_mut(), is_reasoning) {
            _ if text.is_empty() => {}
            (Some(Part::Reasoning(last)), true) | (Some(Part::Text(last)), false) => {
                last.push_str(text);
            }
            (_, true) => self.list.push(Part::Reasoning(text.to_owned())),
            (_, false) => self.list.push(Part::Text(text.to_owned())),
        }
    }

    pub fn call(&mut self, name: &str) {
        self.list.push(Part::Call(name.to_owned()));
        self.has_arguments = false;
    }

    pub fn arguments(&mut self, json: &str) {
        self.has_arguments |= !json.is_empty();
        match self.list.last_mut() {
            _ if json.is_empty() => {}
            Some(Part::Arguments(last)) => last.push_str(json),
            _ => self.list.push(Part::Arguments(json.to_owned())),
        }
    }
}
