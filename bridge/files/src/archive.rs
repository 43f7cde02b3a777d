use std::io::{Cursor, Read};

use zip::ZipArchive;
use zip::result::ZipError;

use crate::{Files, FilesError};

/// The largest `tokenizer.json` in use has about 35 MB.
const MAX_FILE_BYTES: u64 = 256 << 20;

/// Reads the named files from a zip, in memory: no name in it ever becomes a path.
pub fn from_archive(zip: &[u8], names: &[&str]) -> Result<Files, FilesError> {
    read(zip, names).map_err(|error| FilesError::Archive(error.to_string()))
}

fn read(zip: &[u8], names: &[&str]) -> Result<Files, Box<dyn std::error::Error>> {
    let mut archive = ZipArchive::new(Cursor::new(zip))?;
    let mut files = Files::new();
    for &name in names {
        let file = match archive.by_name(name) {
            Err(ZipError::FileNotFound) => continue,
            file => file?,
        };
        let mut bytes = Vec::new();
        if file.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes)? as u64 > MAX_FILE_BYTES {
            return Err(format!("{name} is over {MAX_FILE_BYTES} bytes").into());
        }
        files.insert(name.to_owned(), bytes);
    }
    Ok(files)
}
