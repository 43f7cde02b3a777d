/// One message of an engine's stream. It may hold no token, or several.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Step {
    /// The prompt with its logprobs. It comes before the first sampled token, or with it.
    pub prompt: Option<Vec<Token>>,
    /// The tokens sampled since the last step.
    pub tokens: Vec<Token>,
    /// A vector for each position that the engine reports in this step.
    pub hidden_states: Vec<Vec<f32>>,
    /// The whole prompt's vector, which is all that an engine that embeds sends.
    pub embedding: Option<Box<[f32]>>,
    /// The engine sampled so many tokens, which a later step will bring.
    pub withheld_tokens: usize,
    /// Prompt tokens found in the engine's cache; 0 where the step doesn't say.
    pub cached_tokens: u32,
    /// What the engine has added to the prompt for its images; 0 where the step doesn't say.
    pub image_tokens: u32,
    /// The address of the server that answers, on the stream's first step.
    pub server: Option<Box<str>>,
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

impl Step {
    /// Makes one step of this and the next.
    pub fn append(&mut self, next: Self) {
        let Self {
            prompt,
            tokens,
            hidden_states,
            embedding,
            withheld_tokens,
            cached_tokens,
            image_tokens,
            server,
            finish,
        } = next;
        self.server = self.server.take().or(server);
        self.prompt = self.prompt.take().or(prompt);
        self.tokens.extend(tokens);
        self.hidden_states.extend(hidden_states);
        self.embedding = self.embedding.take().or(embedding);
        self.withheld_tokens += withheld_tokens;
        self.cached_tokens = self.cached_tokens.max(cached_tokens);
        self.image_tokens = self.image_tokens.max(image_tokens);
        self.finish = self.finish.or(finish);
    }

    /// Whether the engine has begun its answer, or ended it.
    pub fn has_begun(&self) -> bool {
        !self.tokens.is_empty() || self.withheld_tokens > 0 || self.finish.is_some()
    }
}
