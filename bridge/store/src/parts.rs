//! How a payload is stored. One of several lines is compressed. One too large for one message goes in parts. They are stored first, and then an empty
//! message that names them stands for it, so no reader meets half of one.

use async_nats::{HeaderMap, Message};
use bytes::Bytes;
use sha2::{Digest, Sha256};

use crate::record::header;
use crate::{Batch, Error, hex};

const PARTS: &str = "Inferry-Parts";
const ZSTD: &str = "Inferry-Zstd";
const SIZE: &str = "Inferry-Size";
/// JetStream does badly with larger messages, whatever `max_payload` allows.
const MAX_MESSAGE_BYTES: usize = 1 << 20;
/// More than a block of results, and than the snapshot of the largest batch.
const MAX_PLAIN_BYTES: usize = 256 << 20;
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

    /// `None` if a part is not found, or it can't be decompressed.
    pub(crate) async fn unpack(&self, message: &Message) -> Result<Option<Bytes>, Error> {
        let stored = self.join_parts(message).await?;
        let Some(bytes) = header::<usize>(message, ZSTD) else { return Ok(stored) };
        let plain = stored.map(|it| zstd::bulk::decompress(&it, bytes.min(MAX_PLAIN_BYTES)));
        Ok(plain.and_then(Result::ok).map(Bytes::from))
    }

    async fn join_parts(&self, message: &Message) -> Result<Option<Bytes>, Error> {
        let Some(name) = header::<String>(message, PARTS) else {
            return Ok(Some(message.payload.clone()));
        };
        // It goes into a subject, and any program may have written it.
        if name.len() > 128 || !name.bytes().all(|c| c.is_ascii_alphanumeric() || c == b'-') {
            return Ok(None);
        }
        let (size, mut line) = (header(message, SIZE).unwrap_or(0), Vec::new());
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

/// Lines of one batch are much alike, and the server keeps what was lately written or read in memory.
pub(crate) fn compress(plain: Vec<u8>, headers: &mut HeaderMap) -> Bytes {
    let Ok(compressed) = zstd::bulk::compress(&plain, 1) else { return plain.into() };
    headers.insert(ZSTD, plain.len().to_string());
    compressed.into()
}

/// The size of the payload that a message stands for, even if only its headers were sent.
pub(crate) fn size(message: &Message) -> usize {
    let sizes = [ZSTD, SIZE, "Nats-Msg-Size"].into_iter().find_map(|name| header(message, name));
    sizes.unwrap_or(message.payload.len())
}
