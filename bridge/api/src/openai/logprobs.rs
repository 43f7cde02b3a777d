//! OpenAI's two shapes of logprobs: a list of entries for a chat, and columns for a completion.

use inferry_schemas::{FinishReason, Logprob, MatchedStop, PromptEcho};
use serde::{Serialize, Serializer};

/// How far a prompt's token is looked for, where the tokenizer has normalized the text.
const SEARCH_BYTES: usize = 64;

#[derive(Serialize)]
#[serde(untagged)]
pub(super) enum Logprobs<'a> {
    Chat { content: Entries<'a>, refusal: () },
    Completion(Columns<'a>),
}

impl<'a> Logprobs<'a> {
    pub fn of_chat(
        entries: &'a [Logprob],
        text: &str,
        finish: Option<FinishReason>,
        matched_stop: Option<&MatchedStop>,
    ) -> Self {
        let content = Entries(without_eos(entries, text, finish, matched_stop));
        Self::Chat { content, refusal: () }
    }
}

/// Leaves out the end-of-sequence token. Frames don't mark it, but it is the only one that stops a
/// choice without being a stop of the job's or a part of the text.
pub(crate) fn without_eos<'a>(
    entries: &'a [Logprob],
    text: &str,
    finish: Option<FinishReason>,
    matched_stop: Option<&MatchedStop>,
) -> &'a [Logprob] {
    if let (Some(FinishReason::Stop | FinishReason::ToolCalls), None) = (finish, matched_stop)
        && let Some((last, before)) = entries.split_last()
        && (last.bytes.is_empty() || !text.as_bytes().ends_with(&last.bytes))
    {
        return before;
    }
    entries
}

pub(crate) struct Entries<'a>(pub &'a [Logprob]);

#[derive(Serialize)]
struct Entry<'a> {
    token: &'a str,
    logprob: Option<f32>,
    bytes: &'a [u8],
    #[serde(skip_serializing_if = "Option::is_none")]
    top_logprobs: Option<Vec<Entry<'a>>>,
}

impl Serialize for Entries<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_seq(self.0.iter().map(|entry| {
            let tops = entry.top_logprobs.iter().map(|top| Entry {
                token: &top.token,
                logprob: Some(top.logprob),
                bytes: &top.bytes,
                top_logprobs: None,
            });
            let Logprob { token, logprob, bytes, .. } = entry;
            Entry { token, logprob: *logprob, bytes, top_logprobs: Some(tops.collect()) }
        }))
    }
}

#[derive(Default, Serialize)]
pub(super) struct Columns<'a> {
    text_offset: Vec<usize>,
    token_logprobs: Vec<Option<f32>>,
    tokens: Vec<&'a str>,
    top_logprobs: Vec<Option<Tops<'a>>>,
}

impl<'a> Columns<'a> {
    /// The piece may have more alternatives than `tops`, for `prompt_logprobs`.
    pub fn add_prompt(&mut self, piece: &'a PromptEcho, tops: usize, offsets: &mut Offsets) {
        offsets.prompt.extend_from_slice(piece.text.as_bytes());
        for entry in &piece.logprobs {
            self.add(entry, tops, offsets.find_in_prompt(&entry.bytes));
        }
        if !piece.more {
            offsets.leave_prompt();
        }
    }

    pub fn add_sampled(&mut self, entries: &'a [Logprob], offsets: &mut Offsets) {
        for entry in entries {
            self.add(entry, usize::MAX, offsets.pass(&entry.bytes));
        }
    }

    fn add(&mut self, entry: &'a Logprob, count: usize, offset: usize) {
        self.text_offset.push(offset);
        self.token_logprobs.push(entry.logprob);
        self.tokens.push(&entry.token);
        self.top_logprobs.push(entry.logprob.map(|own| Tops { entry, count, own }));
    }
}

/// The alternatives and the token itself, by their text. Of two that read alike, as halves of
/// characters do, the likelier one stays.
struct Tops<'a> {
    entry: &'a Logprob,
    count: usize,
    own: f32,
}

impl Serialize for Tops<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let tops = self.entry.top_logprobs.iter().map(|top| (&top.token, top.logprob));
        let all = tops.take(self.count).chain([(&self.entry.token, self.own)]);
        let is_first = |at, token| all.clone().take(at).all(|(earlier, _)| earlier != token);
        let distinct = all.clone().enumerate().filter(|&(at, (token, _))| is_first(at, token));
        serializer.collect_map(distinct.map(|(_, pair)| pair))
    }
}

/// Where each token of one choice starts in its text, in characters.
#[derive(Default)]
pub(super) struct Offsets {
    characters: usize,
    /// The echoed text so far, which has no BOS, and how much of it the tokens have covered.
    prompt: Vec<u8>,
    covered: usize,
    is_astray: bool,
}

impl Offsets {
    /// A token that starts inside a character has that character's offset.
    fn pass(&mut self, bytes: &[u8]) -> usize {
        let is_inside = |byte: &u8| byte & 0xC0 == 0x80;
        let offset = self.characters.saturating_sub(bytes.first().is_some_and(is_inside).into());
        self.characters += bytes.iter().filter(|byte| !is_inside(byte)).count();
        offset
    }

    fn find_in_prompt(&mut self, token: &[u8]) -> usize {
        let prompt = std::mem::take(&mut self.prompt);
        let rest = &prompt[self.covered..];
        // SentencePiece puts a space before the first word.
        let spellings = [token, token.strip_prefix(b" ").unwrap_or(token)];
        let reach = if self.is_astray { SEARCH_BYTES.min(rest.len()) } else { 0 };
        let found = (0..=reach).find_map(|skip| {
            let spelling = spellings.iter().find(|spelling| rest[skip..].starts_with(spelling))?;
            Some((skip, spelling.len()))
        });
        self.is_astray = found.is_none();
        let (skip, length) = found.unwrap_or_default();
        self.pass(&rest[..skip]);
        let offset = self.pass(&rest[skip..skip + length]);
        self.covered += skip + length;
        self.prompt = prompt;
        offset
    }

    fn leave_prompt(&mut self) {
        let (prompt, covered) =
            (std::mem::take(&mut self.prompt), std::mem::take(&mut self.covered));
        self.pass(&prompt[covered..]);
    }
}
