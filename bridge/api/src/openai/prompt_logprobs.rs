//! vLLM's `prompt_logprobs`: null for the first token, and then the token and the likeliest ones, by id.

use inferry_schemas::Logprob;
use serde::{Serialize, Serializer};

pub(super) struct PromptLogprobs<'a>(pub &'a [Logprob]);

struct Position<'a> {
    entry: &'a Logprob,
    own: f32,
}

#[derive(Serialize)]
struct Candidate<'a> {
    logprob: f32,
    /// Frames don't have it for a token that is not among the likeliest.
    rank: Option<usize>,
    decoded_token: &'a str,
}

impl Serialize for PromptLogprobs<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer
            .collect_seq(self.0.iter().map(|entry| Some(Position { entry, own: entry.logprob? })))
    }
}

impl Serialize for Position<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let Logprob { id, token, top_logprobs, .. } = self.entry;
        let ranked = || (1..).zip(top_logprobs);
        let rank = ranked().find(|(_, top)| top.id == *id).map(|(rank, _)| rank);
        let own = (*id, Candidate { logprob: self.own, rank, decoded_token: token });
        let others = ranked().filter(|(_, top)| top.id != *id).map(|(rank, top)| {
            (
                top.id,
                Candidate { logprob: top.logprob, rank: Some(rank), decoded_token: &top.token },
            )
        });
        serializer.collect_map([own].into_iter().chain(others))
    }
}
