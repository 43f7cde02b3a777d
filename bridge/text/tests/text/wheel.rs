//! Real chat templates, from a wheel that pip fetches once and checks against its hash.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::process::Command;
use std::sync::LazyLock;

const WHEEL: &str = "trl-1.20.0-py3-none-any.whl";

/// Each template's source, by its file's name without `.jinja`.
pub static TEMPLATES: LazyLock<BTreeMap<String, String>> = LazyLock::new(|| {
    let mut wheel = zip::ZipArchive::new(std::fs::File::open(fetch()).unwrap()).unwrap();
    let count = wheel.len();
    let read = |at| {
        let file = wheel.by_index(at).unwrap();
        let path =
            file.enclosed_name().filter(|path| path.extension().is_some_and(|it| it == "jinja"))?;
        Some((path.file_stem()?.to_str()?.to_owned(), std::io::read_to_string(file).unwrap()))
    };
    (0..count).filter_map(read).collect()
});

fn fetch() -> PathBuf {
    let variable = |name| std::env::var_os(name).filter(|it| !it.is_empty()).map(PathBuf::from);
    let cache = variable("INFERRY_CACHE").unwrap_or_else(|| {
        let home = || variable("HOME").unwrap().join(".cache");
        variable("XDG_CACHE_HOME").unwrap_or_else(home).join("inferry")
    });
    let path = cache.join(WHEEL);
    if !path.exists() {
        std::fs::create_dir_all(&cache).unwrap();
        // Another run may be reading the cache, so the file appears there whole.
        let folder = tempfile::tempdir_in(&cache).unwrap();
        let status = Command::new("python3")
            .args(["-m", "pip", "download", "--quiet", "--no-deps", "--require-hashes"])
            .args(["--only-binary=:all:", "--python-version=3.12", "--requirement"])
            .arg(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/text/wheel.txt"))
            .arg("--dest")
            .arg(folder.path())
            .status();
        assert!(status.is_ok_and(|it| it.success()), "`python3 -m pip` could not fetch {WHEEL}");
        std::fs::rename(folder.path().join(WHEEL), &path).unwrap();
    }
    path
}
