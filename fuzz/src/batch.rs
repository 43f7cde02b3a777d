use inferry_batch::{Input, Reading, Shape};
use inferry_store::line;

/// A file is refused, or each of its rows is counted. An id that goes into the output is JSON.
pub fn file(bytes: &[u8]) {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, bytes).unwrap();
    for model in [None, Some("m".to_owned())] {
        let reading = Reading { shape: Shape { model, ..Shape::default() }, ..Reading::default() };
        if let Ok(input) = Input::read(file.path(), None, &reading) {
            assert!(input.rows > 0 && input.bad_rows <= input.rows);
            assert_eq!(input.models.is_empty(), input.bad_rows == input.rows);
        }
    }
    if let Some(id) = line::custom_id(bytes) {
        serde_json::from_str::<serde::de::IgnoredAny>(id).unwrap();
    }
}
