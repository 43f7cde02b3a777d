//! The bounds on a job that hold for every engine.

/// `n`.
pub const MAX_SAMPLES: u32 = 128;
pub const MAX_PROMPTS: usize = 4096;
/// Of an embedding job.
pub const MAX_INPUTS: usize = 2048;
/// Of one text, where only the `tokenizers` crate can read it. That takes over a hundred times its size.
pub const MAX_LIBRARY_BYTES: usize = 4 << 20;
/// Prompts times `n`.
pub const MAX_CHOICES: usize = 16_384;
pub const MAX_STOPS: usize = 256;
pub const MAX_STOP_BYTES: usize = 4096;
pub const MAX_STOP_TOKEN_IDS: usize = 1024;
/// Past these three, vLLM's GPU runner raises an exception inside the engine's own loop.
pub const MAX_ALLOWED_TOKEN_IDS: usize = 1024;
pub const MAX_BAD_WORDS: usize = 128;
pub const MAX_BAD_WORD_TOKENS: usize = 1024;
pub const MAX_BAD_WORD_BYTES: usize = 256;
pub const MAX_CACHE_SALT_BYTES: usize = 1024;
pub const MAX_IMAGES: usize = 256;
pub const MAX_IMAGE_BYTES: usize = 20 << 20;
pub const MAX_IMAGE_PIXELS: usize = 8192 * 8192;
/// Of all of a job's images: as many as the most that it may have, in full HD.
pub const MAX_PIXELS: usize = 1 << 29;
pub const MAX_TOOLS: usize = 1024;
/// More are counted and not listed.
pub const MAX_WARNINGS: usize = 32;
/// Of a schema, a pattern, a grammar or a list of choices, which an engine must compile.
pub const MAX_CONSTRAINT_BYTES: usize = 1 << 20;
/// In levels of JSON.
pub const MAX_SCHEMA_DEPTH: usize = 64;
pub const MAX_STRICT_OBJECTS: usize = 5000;
