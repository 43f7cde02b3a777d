/// The markers around a model's reasoning.
pub(crate) struct ReasoningFormat {
    pub name: &'static str,
    /// A template that holds any of these uses the format.
    pub signs: &'static [&'static str],
    pub open: &'static str,
    pub close: &'static str,
}

macro_rules! between {
    ($name:literal, $open:literal, $close:literal) => {
        ReasoningFormat { name: $name, signs: &[$open, $close], open: $open, close: $close }
    };
}

/// Detection takes the first row that fits.
pub(super) static FORMATS: &[ReasoningFormat] = &[
    ReasoningFormat {
        name: harmony::NAME,
        signs: harmony::SIGNS,
        open: "<|channel|>analysis<|message|>",
        close: harmony::END,
    },
    between!("mistral", "[THINK]", "[/THINK]"),
    between!("gemma", "<|channel>thought", "<channel|>"),
    between!("kimi", "◁think▷", "◁/think▷"),
    between!("seed", "<seed:think>", "</seed:think>"),
    between!("think", "<think>", "</think>"),
];

/// gpt-oss writes a turn as messages. Each has a header, which says what its body is for.
pub(crate) mod harmony {
    pub const NAME: &str = "harmony";
    pub const SIGNS: &[&str] = &["<|channel|>final", "<|channel|>analysis"];

    pub const START: &str = "<|start|>";
    pub const CHANNEL: &str = "<|channel|>";
    pub const MESSAGE: &str = "<|message|>";
    pub const END: &str = "<|end|>";
    pub const TURN_ENDS: [&str; 2] = ["<|call|>", "<|return|>"];

    pub const NEXT_MESSAGE: &str = "<|start|>assistant";
    pub const COMMENTARY: &str = "<|channel|>commentary";
    pub const FINAL: &str = "<|channel|>final<|message|>";
}
