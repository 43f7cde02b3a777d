/// One message of an engine's stream. It may hold no token, or several.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Step {
    /// The prompt with its logprobs. It comes before the first sampled token, or with it.
    pub prompt: Option<Vec<Token>>,
    /// The tokens sampled since the last step.
    pub tokens: Vec<Token>,
    /// A vector for each position that the engine reports in this step.
    pub hidden_states: Vec<Vec<f32>>,
    /// The engine sampled tokens, which a later step will bring.
    pub withholds_tokens: bool,
    /// Prompt tokens found in the engine's cache; 0 where the step doesn't say.
    pub cached_tokens: u32,
    /// Set on the stream's last step.
    pub finish: Option<Finish>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Token {
    pub id: u32,
    pub logprob: Option<f32>,
    /// Candidates in any order, among them the likeliest ones that were asked for.
    pub top: Vec<(u32, f32)>,
}

impl From<u32> for Token {
    fn from(id: u32) -> Self {
        Self { id, ..Self::default() }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Finish {
    Stop,
    Length,
}
