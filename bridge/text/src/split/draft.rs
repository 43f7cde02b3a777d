//! A call within reasoning is only a draft if more reasoning follows it. Its parts wait until that
//! shows.

use super::MAX_HELD_BYTES;
use super::parts::Parts;
use super::scanner::{Phase, Scanner};

/// A model that has forgotten to close its reasoning says little more after its call.
const MAX_REMARK_BYTES: usize = 256;

pub(super) struct Draft {
    /// All that has been read since the reasoning's last word.
    text: String,
    /// The parts as they were then.
    earlier: usize,
    text_bytes: usize,
}

impl Draft {
    pub fn new(text: String, parts: &Parts) -> Self {
        Self { text, earlier: parts.list.len(), text_bytes: parts.text_bytes }
    }
}

impl Scanner<'_> {
    pub(super) fn extend_draft(&mut self, read: &str) {
        let Some(draft) = &mut self.draft else { return };
        draft.text.push_str(read);
        if self.parts.text_bytes - draft.text_bytes > MAX_REMARK_BYTES {
            self.take_back_draft();
        } else if draft.text.len() > MAX_HELD_BYTES {
            self.draft = None;
        }
    }

    /// Makes reasoning of the held calls, if words have followed them.
    pub(super) fn take_back_draft(&mut self) -> bool {
        let text_bytes = self.parts.text_bytes;
        let Some(draft) = self.draft.take_if(|it| text_bytes > it.text_bytes) else { return false };
        self.parts.list.truncate(draft.earlier);
        self.owed.clear();
        self.padding.clear();
        self.after_marker = false;
        self.enter(Phase::Reasoning);
        draft.text.chars().for_each(|character| self.prose(character));
        true
    }
}
