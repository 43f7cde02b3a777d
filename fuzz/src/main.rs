#![no_main]

use std::sync::LazyLock;

use inferry_fuzz::{TARGETS, Target};

static TARGET: LazyLock<Option<Target>> = LazyLock::new(|| {
    let name = std::env::var("FUZZ_TARGET").ok()?;
    TARGETS.iter().find(|(own, _)| *own == name).map(|(_, target)| *target)
});

libfuzzer_sys::fuzz_target!(|input: &[u8]| match *TARGET {
    Some(target) => target(input),
    None => std::process::exit(2),
});
