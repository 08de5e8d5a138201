//! Protobuf, with a limit on what a message can cost once it is decoded.

use bytes::Buf;
use prost::Message;
use prost::encoding::{DecodeContext, decode_key, skip_field};
use tonic::Status;
use tonic::codec::{DecodeBuf, Decoder};
use tonic_prost::{ProstCodec, ProstEncoder};

/// Room for the largest atomic batch.
pub const MESSAGE_BYTES_MAX: usize = 160 << 20;
/// Room for the largest log entry, and others before it.
pub const PEER_MESSAGE_BYTES_MAX: usize = 1100 << 20;
/// Two bytes on the wire make an operation of some hundred bytes in memory.
const FIELDS_MAX: usize = (1 << 20) + 8;

pub struct Codec<T, U>(ProstCodec<T, U>);

impl<T, U> Default for Codec<T, U> {
    fn default() -> Self {
        Self(ProstCodec::new())
    }
}

impl<T: Message + 'static, U: Message + Default + 'static> tonic::codec::Codec for Codec<T, U> {
    type Encode = T;
    type Decode = U;
    type Encoder = ProstEncoder<T>;
    type Decoder = Self;

    fn encoder(&mut self) -> Self::Encoder {
        self.0.encoder()
    }

    fn decoder(&mut self) -> Self {
        Self::default()
    }
}

impl<T, U: Message + Default> Decoder for Codec<T, U> {
    type Item = U;
    type Error = Status;

    fn decode(&mut self, buffer: &mut DecodeBuf) -> Result<Option<U>, Status> {
        let message = buffer.copy_to_bytes(buffer.remaining());
        if message.len() > 2 * FIELDS_MAX && fields(&message).nth(FIELDS_MAX).is_some() {
            return Err(Status::invalid_argument("a request has at most 1,048,576 operations"));
        }
        U::decode(message).map(Some).map_err(|error| Status::invalid_argument(error.to_string()))
    }
}

fn fields(mut message: &[u8]) -> impl Iterator<Item = ()> {
    std::iter::from_fn(move || {
        let (tag, wire_type) = decode_key(&mut message).ok()?;
        skip_field(wire_type, tag, &mut message, DecodeContext::default()).ok()
    })
}
