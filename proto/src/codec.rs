use std::marker::PhantomData;

use prost::Message;
use prost::bytes::BufMut;
use tonic::Status;
use tonic::codec::{BufferSettings, EncodeBuf, Encoder};
use tonic_prost::{ProstCodec, ProstDecoder};

/// Room for a token with a few logprobs. It grows for a larger message.
const READ_BUFFER_BYTES: usize = 128;

/// prost's codec, but for the 8 KiB that it gives each call to read into. Tokens would creep through
/// all of that, each to memory that has left the CPU's cache.
pub(crate) struct Codec<T, U>(PhantomData<(T, U)>);

impl<T, U> Default for Codec<T, U> {
    fn default() -> Self {
        Self(PhantomData)
    }
}

impl<T: Message + 'static, U: Message + Default + 'static> tonic::codec::Codec for Codec<T, U> {
    type Encode = T;
    type Decode = U;
    type Encoder = Self;
    type Decoder = ProstDecoder<U>;

    fn encoder(&mut self) -> Self::Encoder {
        Self::default()
    }

    fn decoder(&mut self) -> Self::Decoder {
        ProstCodec::<T, U>::raw_decoder(BufferSettings::new(READ_BUFFER_BYTES, READ_BUFFER_BYTES))
    }
}

impl<T: Message, U> Encoder for Codec<T, U> {
    type Item = T;
    type Error = Status;

    /// By way of a `Vec`: tonic's buffer would take a call to `memcpy` for each byte of a prompt's ids.
    fn encode(&mut self, message: T, buffer: &mut EncodeBuf) -> Result<(), Status> {
        buffer.put_slice(&message.encode_to_vec());
        Ok(())
    }
}
