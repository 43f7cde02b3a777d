//! What a row says. Markers are spelt as the template spells them, since a forced call is held to
//! that. The scanner takes any whitespace, or none, where they have some and around their tags.

/// In a marker: the tool's name, or the argument's key, once more.
pub(crate) const NAME: &str = "\u{1}";
/// In a marker: a word that tells nothing, such as the call's id or position.
pub(crate) const WORD: &str = "\u{2}";

/// One way to write tool calls.
#[derive(Clone, Copy)]
pub(crate) struct ToolFormat {
    pub name: &'static str,
    /// Around all the calls of a turn.
    pub section: [&'static str; 2],
    /// Around each call.
    pub call: [&'static str; 2],
    pub separator: &'static str,
    pub body: Body,
    /// Prose can open the same way, so only the name of one of the job's tools makes a call.
    pub listed_only: bool,
    /// The family's templates take back only ids of nine letters and digits.
    pub short_ids: bool,
}

/// How a call gives its name and arguments.
#[derive(Clone, Copy)]
pub(crate) enum Body {
    /// `{"name": "f", "arguments": {"a": 1}}`
    Object(Object),
    /// The name, a marker, then `{"a": 1}`.
    Json { name_end: &'static str },
    /// `f(a=1)`, or `f{a:1}`
    Literal(Literal),
    /// The name, then each argument between tags, where a string has no quotes.
    Tags(Tags),
}

#[derive(Clone, Copy)]
pub(crate) struct Object {
    /// The keys of the name and of the arguments, in their quotes.
    pub keys: [&'static str; 2],
    /// All of the object that is before the arguments, and all that is after.
    pub frame: [&'static str; 2],
}

#[derive(Clone, Copy)]
pub(crate) struct Literal {
    pub brackets: [&'static str; 2],
    pub assign: &'static str,
    pub comma: &'static str,
    /// A marker on both sides of a string, in which nothing is escaped. Empty for Python's quotes.
    pub quote: &'static str,
    pub sorts_keys: bool,
}

#[derive(Clone, Copy)]
pub(crate) struct Tags {
    pub name_end: &'static str,
    pub key_open: &'static str,
    /// Between a key and its value. Its last whitespace is no part of the value.
    pub value_open: &'static str,
    /// If set, it opens a value that is JSON, and `value_open` opens a string.
    pub json_open: &'static str,
    /// Its first whitespace is no part of the value.
    pub value_close: &'static str,
    /// What some strings have around them besides, such as a CDATA section.
    pub wrapper: [&'static str; 2],
}

/// The markers around a model's reasoning.
#[derive(Clone, Copy)]
pub(crate) struct ReasoningFormat {
    pub name: &'static str,
    pub open: &'static str,
    pub close: &'static str,
}

/// For a model that marks its text too.
#[derive(Clone, Copy, Default)]
pub(crate) struct Framing {
    /// Each part of a turn starts with this, and the prompt has the first part's.
    pub lead: &'static str,
    /// Around the answer.
    pub text: [&'static str; 2],
    /// Those two and their like, which are dropped wherever they stand.
    pub markers: &'static [&'static str],
}

impl ToolFormat {
    /// The row as a call, for a person to read.
    pub fn example(&self) -> String {
        let body = match self.body {
            Body::Object(Object { frame: [head, tail], .. }) => [head, "{…}", tail].concat(),
            Body::Json { name_end } => [NAME, name_end, "{…}"].concat(),
            Body::Literal(Literal { brackets: [open, close], assign, quote, .. }) => {
                let quote = if quote.is_empty() { "\"" } else { quote };
                [NAME, open, "KEY", assign, quote, "VALUE", quote, close].concat()
            }
            Body::Tags(Tags { name_end, key_open, value_open, value_close, .. }) => {
                [NAME, name_end, key_open, "KEY", value_open, "VALUE", value_close].concat()
            }
        };
        let call = [self.section[0], self.call[0], &body, self.call[1], self.section[1]].concat();
        call.replace(NAME, "NAME").replace(WORD, "…")
    }

    /// The same with its outer tags, or its list's bracket, left out, as models often leave them.
    pub fn shortened(self) -> impl Iterator<Item = Self> {
        let inner = pieces(self.call[0]).skip(1).last().filter(|piece| piece.starts_with('<'));
        let inner = inner.filter(|piece| !piece.ends_with('>')).map(|inner| Self {
            call: [inner, self.call[1]],
            listed_only: true,
            ..self
        });
        let bare = self.section[0].trim_end().strip_suffix('[').filter(|marker| has_tag(marker));
        let bare = bare.map(|marker| Self { section: [marker, self.section[1]], ..self });
        inner.into_iter().chain(bare)
    }
}

/// A marker's tags, and what stands before the first.
pub(crate) fn pieces(marker: &str) -> impl Iterator<Item = &str> {
    let mut rest = marker.trim();
    std::iter::from_fn(move || {
        let first = rest.chars().next()?.len_utf8();
        let end = rest[first..].find(['<', '[']).map_or(rest.len(), |at| first + at);
        let piece;
        (piece, rest) = rest.split_at(end);
        Some(piece.trim_end())
    })
}

/// Whether a marker has something in it that prose seldom has.
pub(crate) fn has_tag(marker: &str) -> bool {
    let is_bracketed = |piece: &str| piece.starts_with(['<', '[']) && piece.len() > 2;
    pieces(marker).any(is_bracketed)
        || marker.starts_with(|it: char| !it.is_ascii() && !it.is_alphanumeric())
}
