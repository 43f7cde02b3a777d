//! The `merges` of a `tokenizer.json`, read into one string. A list of strings would take several
//! times the memory of the table that is made of them.

use std::borrow::Cow;
use std::fmt;

use serde::de::{Error, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer};

#[derive(Default)]
pub(super) struct Pairs {
    text: String,
    /// Of each pair's two spellings, which follow one another in the text.
    lengths: Vec<(u32, u32)>,
}

#[derive(Deserialize)]
#[serde(untagged)]
enum Merge<'a> {
    Line(#[serde(borrow)] Cow<'a, str>),
    Pair(#[serde(borrow)] Cow<'a, str>, #[serde(borrow)] Cow<'a, str>),
}

impl Pairs {
    pub fn count(&self) -> usize {
        self.lengths.len()
    }

    /// What each pair spells together, and where its second half starts.
    pub fn iter(&self) -> impl Iterator<Item = (&str, usize)> {
        let mut rest = self.text.as_str();
        self.lengths.iter().map(move |&(left, right)| {
            let both;
            (both, rest) = rest.split_at(left as usize + right as usize);
            (both, left as usize)
        })
    }

    fn push(&mut self, merge: &Merge) -> Option<()> {
        let (left, right) = match merge {
            Merge::Pair(left, right) => (&**left, &**right),
            Merge::Line(line) if line.starts_with("#version") => return Some(()),
            Merge::Line(line) => line.split_once(' ').filter(|(_, it)| !it.contains(' '))?,
        };
        self.lengths.push((left.len().try_into().ok()?, right.len().try_into().ok()?));
        self.text.extend([left, right]);
        Some(())
    }
}

impl<'de> Deserialize<'de> for Pairs {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_seq(Self::default())
    }
}

impl<'de> Visitor<'de> for Pairs {
    type Value = Self;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("a list of merges")
    }

    fn visit_seq<A: SeqAccess<'de>>(mut self, mut merges: A) -> Result<Self, A::Error> {
        while let Some(merge) = merges.next_element()? {
            self.push(&merge).ok_or_else(|| A::Error::custom("a merge is not of two tokens"))?;
        }
        Ok(self)
    }
}
