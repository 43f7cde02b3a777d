use inferry_schemas::{Control, Encoding, Event, Fold, Part};

const ENCODINGS: [Encoding; 2] = [Encoding::Json, Encoding::Bincode];

/// What is read in one encoding can be folded, and comes through both unchanged.
pub fn frame(input: &[u8]) {
    for frame in ENCODINGS.iter().filter_map(|encoding| encoding.decode(input).ok()) {
        let json = Encoding::Json.encode(&frame).unwrap();
        let binary = Encoding::Bincode.encode(&frame).unwrap();
        if frame.event != Event::Unknown
            // JSON has no NaN, and no worker sends one.
            && let Ok(from_json) = Encoding::Json.decode(&json)
        {
            for again in [from_json, Encoding::Bincode.decode(&binary).unwrap()] {
                assert_eq!(Encoding::Json.encode(&again).unwrap(), json);
            }
        }
        Fold::default().push(frame.event);
    }
}

pub fn control(input: &[u8]) {
    if let Some(control) = Control::from_json(input) {
        assert_eq!(Control::from_json(&serde_json::to_vec(&control).unwrap()), Some(control));
    }
    if let Some(part) = str::from_utf8(input).ok().and_then(Part::from_header) {
        assert_eq!(Part::from_header(&part.to_string()), Some(part));
    }
}
