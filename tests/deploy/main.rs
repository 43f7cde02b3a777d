//! The deployment files name only what the binary has, and the binary describes itself.

#![cfg(test)]

use std::process::Command;

use regex::Regex;

fn inferry(arguments: &[&str]) -> String {
    let output = Command::new(env!("CARGO_BIN_EXE_inferry")).args(arguments).output().unwrap();
    assert!(output.status.success(), "{arguments:?}");
    String::from_utf8(output.stdout).unwrap()
}

/// The matches' first groups, in all files that start inferry.
fn in_deploy_files(pattern: &str) -> Vec<String> {
    let root = concat!(env!("CARGO_MANIFEST_DIR"), "/deploy");
    let folders = ["compose", "kubernetes", "systemd"].map(|name| format!("{root}/{name}"));
    let files = folders.iter().flat_map(|folder| std::fs::read_dir(folder).unwrap());
    let paths = files.map(|file| file.unwrap().path()).chain([format!("{root}/Dockerfile").into()]);
    let text: String = paths.map(|path| std::fs::read_to_string(path).unwrap()).collect();
    let found = Vec::from_iter(
        Regex::new(pattern).unwrap().captures_iter(&text).map(|it| it[1].to_owned()),
    );
    assert!(!found.is_empty(), "{pattern}");
    found
}

#[test]
#[cfg(feature = "demo")]
fn every_flag_and_variable_exists() {
    for line in in_deploy_files(r#"\[("?(?:worker|gateway|demo)"?, .*)\]"#) {
        let words = Vec::from_iter(line.split(", ").map(|word| word.trim_matches('"')));
        let help = inferry(&[words[0], "--help"]);
        for flag in words.iter().filter(|word| word.starts_with("--")) {
            assert!(help.split_whitespace().any(|word| word == *flag), "{line}: {flag}");
        }
    }
    let help = ["worker", "gateway", "demo"].map(|command| inferry(&[command, "--help"])).concat();
    for variable in in_deploy_files(r"\b(INFERRY_[A-Z_]+)") {
        assert!(
            help.contains(&format!("{variable}=")) || help.contains(&format!("{variable}]")),
            "{variable}"
        );
    }
}

#[test]
fn the_binary_has_a_version_and_completions() {
    assert_eq!(inferry(&["--version"]), format!("inferry {}\n", env!("CARGO_PKG_VERSION")));
    assert_eq!(in_deploy_files(r"newTag: ([^ ]+)"), [env!("CARGO_PKG_VERSION")]);
    assert_eq!(in_deploy_files(r"FROM rust:([^-]+)"), [env!("CARGO_PKG_RUST_VERSION")]);
    for shell in ["bash", "zsh", "fish"] {
        assert!(inferry(&["completions", shell]).contains("max-concurrency"), "{shell}");
    }
}
