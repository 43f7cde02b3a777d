use inferry_schemas::{ErrorKind, JobError};

use super::LoadError;
use super::spelling::Spelling;
use super::tokenizer::Listing;

/// Models pad their output layer past the tokenizer's last id, by at most this many.
const MAX_PADDING: usize = 2048;
const MAX_IDS: usize = 1 << 24;

#[derive(Default)]
pub(crate) struct Piece {
    pub bytes: Box<[u8]>,
    pub special: bool,
}

/// Ids to bytes, in one look-up.
pub(crate) struct Vocabulary {
    pieces: Vec<Option<Piece>>,
    /// Every id below this has a piece, and the engine has it too.
    gapless_size: u32,
    padding: Piece,
    engine_size: Option<u32>,
    /// A byte-level vocabulary may lack some bytes, and its tokenizer then skips them in silence.
    lacks_byte: [bool; 256],
    pub pads_first_word: bool,
}

impl Vocabulary {
    pub(super) fn new(listing: Listing, engine_size: Option<u32>) -> Result<Self, LoadError> {
        let spelling = Spelling::new(&listing.decoder)?;
        let mut pieces = Vec::with_capacity(listing.entries.len());
        let mut lacks_byte = [spelling.byte_level; 256];
        for entry in listing.entries {
            let (id, special) = (entry.id as usize, entry.special);
            if id >= MAX_IDS {
                let problem = format!("it has the id {id}, and ids must be below {MAX_IDS}");
                return Err(LoadError::new("tokenizer.json", problem));
            }
            let bytes = spelling.bytes(entry).into_boxed_slice();
            if let [byte] = *bytes {
                lacks_byte[usize::from(byte)] = false;
            }
            pieces.resize_with(id, || None);
            pieces.push(Some(Piece { bytes, special }));
        }
        let pads_first_word = spelling.pads_first_word;
        let gapless = pieces.iter().take_while(|piece| piece.is_some()).count() as u32;
        let gapless_size = gapless.min(engine_size.unwrap_or(u32::MAX));
        Ok(Self {
            pieces,
            gapless_size,
            padding: Piece::default(),
            engine_size,
            lacks_byte,
            pads_first_word,
        })
    }

    /// The piece of an id that came from the engine. Padding has no bytes.
    pub fn sampled(&self, id: u32) -> Result<&Piece, JobError> {
        match self.pieces.get(id as usize) {
            Some(Some(piece)) => Ok(piece),
            _ if self.is_engine_id(id) && (id as usize) < self.pieces.len() + MAX_PADDING => {
                Ok(&self.padding)
            }
            _ => {
                let message = format!(
                    "the engine sent the token id {id}, which the tokenizer can't decode: it has \
                     {} ids",
                    self.pieces.len()
                );
                Err(JobError::new(ErrorKind::UndecodableToken, message))
            }
        }
    }

    /// Checks ids that are bound for the engine: a foreign one can kill it.
    pub fn check_given(&self, ids: &[u32]) -> Result<(), String> {
        let is_known = |id: u32| matches!(self.pieces.get(id as usize), Some(Some(_)));
        let mut doubtful = ids.iter().filter(|&&id| id >= self.gapless_size);
        let Some(id) = doubtful.find(|&&id| !is_known(id) || !self.is_engine_id(id)) else {
            return Ok(());
        };
        let size = self.pieces.len().min(self.engine_size.map_or(usize::MAX, |size| size as usize));
        Err(format!(
            "the token id {id} is not in the vocabulary, whose ids run from 0 to {}",
            size.saturating_sub(1)
        ))
    }

    /// Checks ids that an engine sampled before. They may be padding, if the engine's size is known.
    pub fn check_resumed(&self, ids: &[u32]) -> Result<(), String> {
        let is_safe = |id: u32| self.engine_size.is_some_and(|size| id < size);
        (ids.iter().filter(|&&id| !is_safe(id) || self.sampled(id).is_err()))
            .try_for_each(|&id| self.check_given(&[id]))
    }

    /// The first character of `text` that no token can spell.
    pub fn unspellable(&self, text: &str) -> Option<char> {
        let at = text.bytes().position(|byte| self.lacks_byte[usize::from(byte)])?;
        text[text.floor_char_boundary(at)..].chars().next()
    }

    /// Those that the engine has too.
    pub fn pieces(&self) -> impl Iterator<Item = (u32, &Piece)> {
        let all = (0..).zip(&self.pieces).filter_map(|(id, piece)| Some((id, piece.as_ref()?)));
        all.take_while(|(id, _)| self.is_engine_id(*id))
    }

    /// One more than the tokenizer's last id.
    pub fn size(&self) -> u32 {
        self.pieces.len() as u32
    }

    pub(super) fn is_engine_id(&self, id: u32) -> bool {
        self.engine_size.is_none_or(|size| id < size)
    }
}
