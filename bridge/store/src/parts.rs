//! A line too large for one message goes in parts. They are stored first, and then an empty
//! message that names them stands for the line, so no reader meets half of one.

use async_nats::{HeaderMap, Message};
use bytes::Bytes;
use sha2::{Digest, Sha256};

use crate::record::header;
use crate::{Batch, Error, hex};

const PARTS: &str = "Inferry-Parts";
const SIZE: &str = "Inferry-Size";
/// JetStream does badly with larger messages, whatever `max_payload` allows.
const MAX_MESSAGE_BYTES: usize = 1 << 20;
/// For our headers, and those that the server adds to a message that is read.
const HEADER_ROOM: usize = 4096;

impl Batch {
    pub(crate) fn part_bytes(&self) -> usize {
        let limit = self.store.nats.max_payload().min(MAX_MESSAGE_BYTES);
        limit - HEADER_ROOM.min(limit / 2)
    }

    /// Returns the payload that stands for `line`, with these `headers`.
    pub(crate) async fn pack(&self, line: Bytes, headers: &mut HeaderMap) -> Result<Bytes, Error> {
        let part_bytes = self.part_bytes();
        if line.len() <= part_bytes {
            return Ok(line);
        }
        // Named by content, so a second attempt finds the parts of the first and adds no more.
        let name = format!("{:.32}-{part_bytes}", hex(&Sha256::digest(&line)));
        for (index, part) in line.chunks(part_bytes).enumerate() {
            let subject = self.part_subject(&name, index);
            self.put_after(0, &subject, HeaderMap::new(), line.slice_ref(part)).await?;
        }
        headers.insert(PARTS, name);
        headers.insert(SIZE, line.len().to_string());
        Ok(Bytes::new())
    }

    /// `None` if a part is not found.
    pub(crate) async fn unpack(&self, message: &Message) -> Result<Option<Bytes>, Error> {
        let Some(name) = header::<String>(message, PARTS) else {
            return Ok(Some(message.payload.clone()));
        };
        // It goes into a subject, and any program may have written it.
        if name.len() > 128 || !name.bytes().all(|c| c.is_ascii_alphanumeric() || c == b'-') {
            return Ok(None);
        }
        let (size, mut line) = (size(message), Vec::new());
        for index in 0.. {
            if line.len() >= size {
                break;
            }
            let Some(part) = self.last(&self.part_subject(&name, index)).await? else {
                return Ok(None);
            };
            line.extend_from_slice(&part.payload);
        }
        Ok(Some(line.into()))
    }
}

/// The size of the line that a message stands for, even if only its headers were sent.
pub(crate) fn size(message: &Message) -> usize {
    header(message, SIZE).or(header(message, "Nats-Msg-Size")).unwrap_or(message.payload.len())
}
