//! Reads a `prompt` as it comes. serde's untagged enums would first copy it, at 32 bytes an id.

use std::fmt;

use serde::de::{Error, SeqAccess, Unexpected, Visitor};
use serde::{Deserialize, Deserializer};

use crate::{Prompt, PromptItem};

const SHAPES: &str = "a string, a list of token ids, or a list of either";

/// A prompt, or an element of one.
enum Node {
    Id(u32),
    Prompt(Prompt),
}

impl<'de> Deserialize<'de> for Prompt {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        match Node::deserialize(deserializer)? {
            Node::Prompt(prompt) => Ok(prompt),
            Node::Id(_) => Err(wrong_shape()),
        }
    }
}

impl<'de> Deserialize<'de> for Node {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(ReadNode)
    }
}

struct ReadNode;

impl<'de> Visitor<'de> for ReadNode {
    type Value = Node;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(SHAPES)
    }

    fn visit_u64<E: Error>(self, id: u64) -> Result<Node, E> {
        id.try_into().map(Node::Id).map_err(|_| E::invalid_value(Unexpected::Unsigned(id), &self))
    }

    fn visit_i64<E: Error>(self, id: i64) -> Result<Node, E> {
        id.try_into().map(Node::Id).map_err(|_| E::invalid_value(Unexpected::Signed(id), &self))
    }

    fn visit_str<E: Error>(self, text: &str) -> Result<Node, E> {
        Ok(Node::Prompt(text.into()))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut list: A) -> Result<Node, A::Error> {
        let (mut ids, mut items) = (Vec::new(), Vec::<PromptItem>::new());
        while let Some(node) = list.next_element()? {
            match node {
                Node::Id(id) if items.is_empty() => ids.push(id),
                Node::Prompt(Prompt::One(item)) if ids.is_empty() => items.push(item),
                _ => return Err(wrong_shape()),
            }
        }
        Ok(Node::Prompt(if items.is_empty() { ids.into() } else { Prompt::Many(items) }))
    }
}

fn wrong_shape<E: Error>() -> E {
    E::custom(format_args!("expected {SHAPES}"))
}
