//! A reader's machine: a checkout with stand-ins, ports of its own, and terminals.

use std::collections::BTreeMap;
use std::os::unix::fs::symlink;
use std::process::Stdio;
use std::time::Duration;

use inferry_testkit::spare_port;
use regex::{Captures, Regex};
use tempfile::TempDir;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader, Lines};
use tokio::process::{Child, ChildStdout, Command};

use crate::{INFERRY, ROOT};

const PORTS: [&str; 5] = ["4222", "8000", "8080", "9464", "9465"];
const LONGEST_SILENCE: Duration = Duration::from_secs(120);
const DONE: &str = "[done]";
const FAILED: &str = "[failed]";

pub struct Machine {
    checkout: TempDir,
    ports: BTreeMap<&'static str, String>,
}

impl Machine {
    pub fn new() -> Self {
        let checkout = tempfile::tempdir().unwrap();
        let link = |target: &str, name: &str| {
            symlink(format!("{ROOT}/{target}"), checkout.path().join(name)).unwrap();
        };
        std::fs::create_dir(checkout.path().join("bin")).unwrap();
        for name in ["dev", "bin/cargo", "bin/nats-server", "bin/vllm"] {
            link("tests/examples/stand-ins.sh", name);
        }
        link("dev", "dev.real");
        link("Cargo.toml", "Cargo.toml");
        link("examples", "examples");
        Self { checkout, ports: PORTS.map(|port| (port, spare_port().to_string())).into() }
    }

    /// The text with this machine's ports in place of the manual's.
    pub fn localize(&self, text: &str) -> String {
        let port = Regex::new(r"(127\.0\.0\.1:|localhost:|port[ =])(\d+)").unwrap();
        let swap = |found: &Captures| match self.ports.get(&found[2]) {
            Some(free) => format!("{}{free}", &found[1]),
            None => panic!("add the port of {:?} to PORTS", &found[0]),
        };
        port.replace_all(text, swap).into_owned()
    }

    pub fn terminal(&self) -> Terminal {
        let folder = self.checkout.path().to_str().unwrap();
        let nats = std::env::var("INFERRY_NATS_SERVER").ok().filter(|path| !path.is_empty());
        let mut bash = Command::new("bash");
        bash.current_dir(folder).process_group(0).stdin(Stdio::piped()).stdout(Stdio::piped());
        bash.env_remove("CARGO_TARGET_DIR").env_remove("INFERRY_NATS_SERVER").envs([
            ("PATH", format!("{folder}/bin:{}", std::env::var("PATH").unwrap())),
            ("TMPDIR", folder.to_owned()),
            ("no_proxy", format!("127.0.0.1,{}", std::env::var("no_proxy").unwrap_or_default())),
            // The addresses that a command takes when it names none.
            ("INFERRY_NATS", self.localize("nats://127.0.0.1:4222")),
            ("INFERRY_LISTEN", self.localize("127.0.0.1:8080")),
            ("INFERRY_HTTP_PORT", self.ports["8080"].clone()),
            // For stand-ins.sh.
            ("CHECKOUT", folder.to_owned()),
            ("REAL_CARGO", env!("CARGO").to_owned()),
            ("REAL_INFERRY", INFERRY.to_owned()),
            ("REAL_NATS", nats.unwrap_or_else(|| "nats-server".to_owned())),
            ("TEST_PROGRAM", std::env::current_exe().unwrap().display().to_string()),
        ]);
        let mut bash = bash.spawn().unwrap();
        let output = BufReader::new(bash.stdout.take().unwrap()).lines();
        Terminal { bash, output }
    }
}

/// A shell. Everything that it has started is killed when it is dropped, or the test program dies.
pub struct Terminal {
    bash: Child,
    output: Lines<BufReader<ChildStdout>>,
}

impl Terminal {
    /// Returns what the commands print. Each of them must succeed.
    pub async fn run(&mut self, commands: &str) -> String {
        self.enter(&format!("{{ {commands}\n}} </dev/null; echo '{DONE}'")).await;
        let printed = self.read(commands, |printed| printed.ends_with(&format!("{DONE}\n"))).await;
        printed.replace(&format!("{DONE}\n"), "")
    }

    /// Runs `probe` until it succeeds, or the test program is gone.
    pub async fn wait_until(&mut self, probe: &str) {
        let is_over = format!("{{ {probe} || ! kill -0 $PPID; }} &>/dev/null");
        self.run(&format!("until {is_over}; do sleep 0.1; done")).await;
    }

    /// Leaves the commands running, once they have printed enough.
    pub async fn start(&mut self, commands: &str, is_enough: impl Fn(&str) -> bool) -> String {
        self.enter(&format!("({commands}\necho '{FAILED} it has ended') </dev/null &")).await;
        self.read(commands, is_enough).await
    }

    async fn enter(&mut self, commands: &str) {
        let traps =
            format!("set -E; trap 'echo \"{FAILED} $BASH_COMMAND\"' ERR; trap 'kill -9 0' EXIT");
        let input = format!("exec 2>&1; {traps}\n{commands}\n");
        self.bash.stdin.as_mut().unwrap().write_all(input.as_bytes()).await.unwrap();
    }

    async fn read(&mut self, commands: &str, is_enough: impl Fn(&str) -> bool) -> String {
        // The shell reports a killed job at a moment of its own.
        let obituary = Regex::new(r"^bash: .*\d+ +Killed").unwrap();
        let mut printed = String::new();
        while !is_enough(&printed) {
            let line = tokio::time::timeout(LONGEST_SILENCE, self.output.next_line()).await;
            let Ok(Ok(Some(line))) = line else { panic!("{commands}\nprinted only:\n{printed}") };
            assert!(!line.contains(FAILED), "{commands}\nprinted:\n{printed}{line}");
            if !obituary.is_match(&line) {
                printed += &(line + "\n");
            }
        }
        printed
    }
}

impl Drop for Terminal {
    fn drop(&mut self) {
        let group = format!("kill -9 -- -{}", self.bash.id().unwrap());
        let _ = std::process::Command::new("bash").args(["-c", &group]).status();
    }
}
