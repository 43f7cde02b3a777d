//! English that never repeats: phrases of the licence, with a made-up word after each. Such a word
//! is no token and is in no cache, so the tokenizer has to merge it.

use std::sync::LazyLock;

use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};

static WORDS: LazyLock<Vec<&str>> =
    LazyLock::new(|| include_str!("../../LICENSE").split_whitespace().collect());

pub struct Prose {
    pub random: SmallRng,
}

impl Prose {
    pub fn new(seed: u64) -> Self {
        Self { random: SmallRng::seed_from_u64(seed) }
    }

    pub fn text(&mut self, bytes: usize) -> String {
        let mut text = String::with_capacity(bytes + 256);
        while text.len() < bytes {
            let length = self.random.random_range(4..16);
            let start = self.random.random_range(..WORDS.len() - length);
            text.extend(WORDS[start..start + length].iter().flat_map(|word| [word, " "]));
            for letters in ["bcdfglmnprstv", "aeiou"].repeat(3) {
                text.push(letters.as_bytes()[self.random.random_range(..letters.len())].into());
            }
            text.push_str(if self.random.random_ratio(1, 8) { ".\n\n" } else { " " });
        }
        text.truncate(bytes);
        text
    }
}
