//! Each target takes any bytes, and panics if a parser does or if it breaks a rule.

#![allow(clippy::expect_used, clippy::panic, clippy::unwrap_used)]

mod batch;
mod text;
mod wire;

pub type Target = fn(&[u8]);

/// Each has a folder of the same name in `seeds`.
pub const TARGETS: [(&str, Target); 6] = [
    ("batch", batch::file),
    ("control", wire::control),
    ("frame", wire::frame),
    ("job", text::job),
    ("scanner", text::scanner),
    ("template", text::template),
];

#[test]
fn every_seed_and_past_finding_passes() {
    for (name, target) in TARGETS {
        let seeds = std::fs::read_dir(format!("{}/seeds/{name}", env!("CARGO_MANIFEST_DIR")));
        let run = seeds.unwrap().map(|seed| target(&std::fs::read(seed.unwrap().path()).unwrap()));
        assert!(run.count() > 0, "{name}");
    }
}
