use std::io::Write;

use base64::Engine as _;
use base64::engine::general_purpose::STANDARD;
use flate2::write::ZlibEncoder;
use serde_json::{Value, json};

/// A square of one colour, 64 pixels wide whatever its header says.
pub fn png(side: u32, colour: [u8; 3]) -> Vec<u8> {
    let header = [&side.to_be_bytes()[..], &side.to_be_bytes(), &[8, 2, 0, 0, 0]].concat();
    let mut pixels = ZlibEncoder::new(Vec::new(), flate2::Compression::fast());
    pixels.write_all(&[vec![0], colour.repeat(64)].concat().repeat(64)).unwrap();
    let mut file = b"\x89PNG\r\n\x1a\n".to_vec();
    for (kind, data) in [(b"IHDR", header), (b"IDAT", pixels.finish().unwrap()), (b"IEND", vec![])]
    {
        let (body, mut sum) = ([kind, &data[..]].concat(), flate2::Crc::new());
        sum.update(&body);
        file.extend(
            [&(data.len() as u32).to_be_bytes(), &body[..], &sum.sum().to_be_bytes()].concat(),
        );
    }
    file
}

/// The part of a message that shows this file.
pub fn picture(file: &[u8]) -> Value {
    let url = format!("data:image/png;base64,{}", STANDARD.encode(file));
    json!({"type": "image_url", "image_url": {"url": url}})
}
