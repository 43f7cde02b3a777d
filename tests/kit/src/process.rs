use std::process::{ExitStatus, Stdio};

use tokio::io::{AsyncRead, AsyncReadExt};
use tokio::process::{Child, Command};
use tokio::sync::watch;

use crate::in_time;

/// A child process whose output is kept. Dropping it kills the process.
pub struct Process {
    child: Child,
    stdout: watch::Receiver<Vec<u8>>,
    stderr: watch::Receiver<Vec<u8>>,
}

impl Process {
    pub fn spawn(program: &str, arguments: &[&str]) -> Self {
        Self::from_command(Command::new(program).args(arguments))
    }

    pub fn from_command(command: &mut Command) -> Self {
        command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut child = command.kill_on_drop(true).spawn().unwrap();
        let (stdout, stderr) =
            (keep(child.stdout.take().unwrap()), keep(child.stderr.take().unwrap()));
        Self { child, stdout, stderr }
    }

    pub fn id(&self) -> u32 {
        self.child.id().unwrap()
    }

    pub fn stdout(&self) -> String {
        String::from_utf8_lossy(&self.stdout.borrow()).into_owned()
    }

    pub fn stderr(&self) -> String {
        String::from_utf8_lossy(&self.stderr.borrow()).into_owned()
    }

    pub async fn printed(&mut self, text: &str) {
        assert!(appears(&mut self.stdout, text).await, "no {text:?} came: {}", self.stderr());
    }

    pub async fn logged(&mut self, text: &str) {
        assert!(appears(&mut self.stderr, text).await, "no {text:?} came: {}", self.stderr());
    }

    pub async fn logged_times(&mut self, text: &str, times: usize) {
        let is_enough = |log: &Vec<u8>| String::from_utf8_lossy(log).matches(text).count() >= times;
        in_time(text, self.stderr.wait_for(is_enough)).await.unwrap();
    }

    /// The word that follows `before` in the log, once its line is there.
    pub async fn logged_after(&mut self, before: &str) -> String {
        let find = |log: &[u8]| {
            let log = String::from_utf8_lossy(log);
            Some(log.split_once(before)?.1.split_once(['"', ' ', '\n'])?.0.to_owned())
        };
        let _ = in_time(before, self.stderr.wait_for(|log| find(log).is_some())).await;
        find(&self.stderr.borrow()).unwrap_or_else(|| panic!("no {before:?} in {}", self.stderr()))
    }

    /// Sends a signal by its name, such as `INT`.
    pub fn signal(&self, name: &str) {
        signal(self.id(), name);
    }

    /// Waits for the process's end and the last of its output.
    pub async fn exit(&mut self) -> ExitStatus {
        in_time("the process's exit", async {
            while self.stdout.changed().await.is_ok() || self.stderr.changed().await.is_ok() {}
            self.child.wait().await.unwrap()
        })
        .await
    }
}

pub fn signal(process_id: u32, name: &str) {
    let line = format!("kill -{name} {process_id}");
    assert!(std::process::Command::new("sh").args(["-c", &line]).status().unwrap().success());
}

async fn appears(output: &mut watch::Receiver<Vec<u8>>, text: &str) -> bool {
    let has_text = |bytes: &Vec<u8>| String::from_utf8_lossy(bytes).contains(text);
    in_time(text, output.wait_for(has_text)).await.is_ok()
}

fn keep(mut pipe: impl AsyncRead + Send + Unpin + 'static) -> watch::Receiver<Vec<u8>> {
    let (sender, output) = watch::channel(Vec::new());
    tokio::spawn(async move {
        let mut buffer = [0; 4096];
        while let Ok(count @ 1..) = pipe.read(&mut buffer).await {
            sender.send_modify(|kept| kept.extend(&buffer[..count]));
        }
    });
    output
}
