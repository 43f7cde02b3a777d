//! How a tokenizer spells bytes in its vocabulary.

use serde_json::Value;

use super::LoadError;
use super::tokenizer::Entry;

/// The steps of a tokenizer's decoder that act on one token at a time.
#[derive(Default)]
pub(super) struct Spelling {
    /// Each character stands for one byte, as in GPT-2.
    pub byte_level: bool,
    /// `<0x0A>` stands for one byte, as in SentencePiece.
    byte_fallback: bool,
    /// Each token starts a word, unless it has this before it, as WordPiece's `##`.
    continuation: Option<String>,
    replacements: Vec<(String, String)>,
    /// The tokenizer puts a space before a text's first word, and its decoder takes it off.
    pub pads_first_word: bool,
}

impl Spelling {
    pub fn new(decoder: &Value) -> Result<Self, LoadError> {
        let mut spelling = Self::default();
        spelling.add(decoder).ok_or_else(|| {
            let problem = format!(
                "the decoder {decoder} is not supported: use a byte-level BPE, SentencePiece or \
                 WordPiece tokenizer"
            );
            LoadError::new("tokenizer.json", problem)
        })?;
        Ok(spelling)
    }

    fn add(&mut self, step: &Value) -> Option<()> {
        let text = |value: &Value| value.as_str().map(str::to_owned);
        match step["type"].as_str()? {
            "Sequence" => {
                step["decoders"].as_array()?.iter().try_for_each(|step| self.add(step))?
            }
            "ByteLevel" => self.byte_level = true,
            "ByteFallback" => self.byte_fallback = true,
            "Fuse" => {}
            "Replace" => {
                self.replacements
                    .push((text(&step["pattern"]["String"])?, text(&step["content"])?));
            }
            "Metaspace" => {
                self.replacements.push((text(&step["replacement"])?, " ".to_owned()));
                self.pads_first_word = step["prepend_scheme"] != "never";
            }
            "WordPiece" => {
                (self.continuation, self.pads_first_word) = (Some(text(&step["prefix"])?), true);
                let marks = [".", "?", "!", ","].into_iter().filter(|_| step["cleanup"] == true);
                self.replacements.extend(marks.map(|mark| (format!(" {mark}"), mark.to_owned())));
            }
            "Strip" if step["content"] == " " && step["start"] == 1 && step["stop"] == 0 => {
                self.pads_first_word = true;
            }
            _ => return None,
        }
        Some(())
    }

    pub fn bytes(&self, entry: Entry) -> Vec<u8> {
        let text = match self.continuation.as_ref().map(|mark| entry.spelling.strip_prefix(mark)) {
            Some(Some(rest)) => rest.to_owned(),
            Some(None) => format!(" {}", entry.spelling),
            None => entry.spelling.into_owned(),
        };
        let text = self.replacements.iter().fold(text, |text, (from, to)| text.replace(from, to));
        if self.byte_fallback
            && let Some(byte) = fallback_byte(&text)
        {
            return vec![byte];
        }
        if self.byte_level
            && let Some(bytes) = text.chars().map(byte_level_byte).collect::<Option<Vec<u8>>>()
            // An added token such as `café` is plain text, though each character has a byte.
            && (!entry.added || str::from_utf8(&bytes).is_ok())
        {
            return bytes;
        }
        text.into_bytes()
    }
}

fn fallback_byte(text: &str) -> Option<u8> {
    let digits = text.strip_prefix("<0x")?.strip_suffix('>').filter(|digits| digits.len() == 2)?;
    u8::from_str_radix(digits, 16).ok()
}

/// The character that stands for each byte in a byte-level vocabulary.
pub(super) fn byte_level_alphabet() -> [char; 256] {
    let mut alphabet = ['\0'; 256];
    for character in '!'..='\u{143}' {
        if let Some(byte) = byte_level_byte(character) {
            alphabet[usize::from(byte)] = character;
        }
    }
    alphabet
}

/// A printable Latin-1 byte is its own character. The other 68 take U+0100 and up, in order.
fn byte_level_byte(character: char) -> Option<u8> {
    let byte = match u32::from(character) {
        code @ (0x21..=0x7e | 0xa1..=0xac | 0xae..=0xff) => code,
        code @ 0x100..=0x120 => code - 0x100,
        code @ 0x121..=0x142 => code - 0x121 + 0x7f,
        0x143 => 0xad,
        _ => return None,
    };
    u8::try_from(byte).ok()
}
