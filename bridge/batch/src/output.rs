//! The output file, which appears only when it is whole.

use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use inferry_store::line::{self, Identity};

use crate::Error;
use crate::lines::{lines, text};

/// Enough for several slips in a row, and a job that runs each night does not fill the disk.
const PREVIOUS_KEPT: u8 = 5;
/// More than any result.
const MAX_LINE_BYTES: usize = 1 << 30;

pub struct Output {
    pub(crate) path: PathBuf,
    /// False for standard output, a pipe or a device, which must be written and not replaced.
    is_file: bool,
}

impl Output {
    /// `-` is standard output.
    pub fn new(path: &Path) -> Result<Self, Error> {
        let failed = Error::file("write", path);
        let (is_file, path) = match path.metadata() {
            _ if path == "-" => (false, path.to_owned()),
            Ok(found) if found.is_dir() => return Err(Error::OutputIsFolder(path.to_owned())),
            Ok(found) if !found.is_file() => (false, path.to_owned()),
            Ok(_) => (true, path.canonicalize().map_err(failed)?),
            Err(_) => {
                let whole = std::path::absolute(path).map_err(&failed)?;
                let is_named = !whole.as_os_str().as_encoded_bytes().ends_with(b"/");
                let (Some(folder), Some(name), true) =
                    (whole.parent(), whole.file_name(), is_named)
                else {
                    return Err(Error::OutputIsFolder(path.to_owned()));
                };
                (true, folder.canonicalize().map_err(failed)?.join(name))
            }
        };
        Ok(Self { path, is_file })
    }

    pub fn path(&self) -> Option<&Path> {
        self.is_file.then_some(&self.path)
    }

    pub(crate) fn folder(&self) -> Option<&Path> {
        self.path()?.parent()
    }

    pub(crate) fn beside(&self, ending: &str) -> Option<PathBuf> {
        Some(self.path()?.with_added_extension(ending))
    }

    /// Links and redirections are seen through.
    pub(crate) fn check_is_not(&self, input: &File) -> Result<(), Error> {
        let identity = |found: std::fs::Metadata| (found.dev(), found.ino());
        match (self.path().map(Path::metadata), input.metadata().map(identity)) {
            (Some(Ok(output)), Ok(input)) if identity(output.clone()) == input => {
                Err(Error::OutputIsInput(self.path.clone()))
            }
            _ => Ok(()),
        }
    }

    /// The file's lines as they are now, for as long as they are lines of a batch's output.
    pub(crate) fn lines(&self) -> impl Iterator<Item = (Identity, Vec<u8>)> + use<> {
        let text = self.path().and_then(|path| text(File::open(path).ok()?).ok());
        text.into_iter().flat_map(|text| lines(text, MAX_LINE_BYTES)).map_while(|line| {
            let (_, line) = line.ok()?;
            Some((line::identify(&line)?, line))
        })
    }

    pub(crate) fn good_lines(&self) -> impl Iterator<Item = (Identity, Vec<u8>)> + use<> {
        self.lines().filter(|(identity, _)| !identity.outcome.is_failure())
    }

    pub(crate) fn writer(&self) -> Result<Writer<'_>, Error> {
        let draft = self.beside("inferry-draft");
        let file = match &draft {
            Some(draft) => File::create(draft),
            None if self.path == Path::new("-") => {
                io::stdout().as_fd().try_clone_to_owned().map(File::from)
            }
            None => File::options().write(true).open(&self.path),
        };
        let file = file.map_err(Error::file("write", &self.path))?;
        // Whoever could not read the old results must not read the new ones.
        if let Some(Ok(old)) = self.path().map(Path::metadata) {
            let _ = file.set_permissions(old.permissions());
        }
        Ok(Writer { output: self, file: BufWriter::new(file), draft })
    }
}

/// Dropping it before [`Self::finish`] leaves the output as it was.
pub(crate) struct Writer<'a> {
    output: &'a Output,
    file: BufWriter<File>,
    draft: Option<PathBuf>,
}

impl Writer<'_> {
    pub fn write(&mut self, line: &[u8]) -> Result<(), Error> {
        let written = self.file.write_all(line).and_then(|()| self.file.write_all(b"\n"));
        written.map_err(Error::file("write", &self.output.path))
    }

    /// What the output held is copied to `previous`, if that is given.
    pub fn finish(mut self, previous: Option<&Path>) -> Result<(), Error> {
        let failed = Error::file("write", &self.output.path);
        self.file.flush().map_err(&failed)?;
        if let Some(draft) = &self.draft {
            self.file.get_ref().sync_all().map_err(&failed)?;
            if let Some(previous) = previous {
                let older = |age: u8| previous.with_added_extension(age.to_string());
                for age in (2..PREVIOUS_KEPT).rev() {
                    let _ = std::fs::rename(older(age), older(age + 1));
                }
                let _ = std::fs::rename(previous, older(2));
                std::fs::copy(&self.output.path, previous)
                    .map_err(Error::file("write", previous))?;
            }
            std::fs::rename(draft, &self.output.path).map_err(&failed)?;
            self.draft = None;
        }
        Ok(())
    }
}

impl Drop for Writer<'_> {
    fn drop(&mut self) {
        if let Some(draft) = &self.draft {
            let _ = std::fs::remove_file(draft);
        }
    }
}
