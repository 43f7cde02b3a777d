//! Real agents, as their makers publish them. Each has an empty home, and reaches only the gateway.

use std::path::Path;

use tokio::process::Command;

use crate::*;

const TASK: &str = "Copy the tide table, in capitals.";

/// A program of those that `./dev agents` installs.
fn agent(program: &str, home: &Path, gateway: &str) -> Command {
    let folder = std::env::var("INFERRY_AGENTS").expect("./dev agents sets INFERRY_AGENTS");
    let mut command = Command::new(format!("{folder}/{program}"));
    command
        .current_dir(home)
        .env_clear()
        .env("HOME", home)
        .env("PATH", std::env::var("PATH").unwrap());
    // Whatever else it asks for gets the gateway's 404.
    command.envs([("HTTP_PROXY", gateway), ("HTTPS_PROXY", gateway), ("NO_PROXY", "127.0.0.1")]);
    command
}

fn calling(calls: &[(&str, Value)]) -> String {
    let tagged = |(name, arguments): &(&str, Value)| {
        format!("<tool_call>\n{}\n</tool_call>", json!({"name": name, "arguments": arguments}))
    };
    calls.iter().map(tagged).collect()
}

/// An agent's folder, and a fleet whose engine the test scripts.
struct Site {
    home: tempfile::TempDir,
    fleet: Fleet,
    url: String,
}

impl Site {
    async fn start() -> Self {
        let home = tempfile::tempdir().unwrap();
        std::fs::write(home.path().join("tides.txt"), "brest 06:12\n").unwrap();
        let fleet =
            Fleet::with(engine(&story::tokenizer(), 1 << 20), &[], &["--api-key", "key"]).await;
        Self { home, url: format!("http://{}", fleet.gateway.address), fleet }
    }

    fn path(&self, name: &str) -> String {
        self.home.path().join(name).display().to_string()
    }

    /// The agent's next turn, whose prompt must have all of `expected` after the task.
    async fn turn(&self, agent: &mut Process, expected: &[&str]) -> Call {
        let call = tokio::select! {
            call = self.fleet.engine.next_call() => call,
            _ = agent.exit() => panic!("{}{}", agent.stdout(), agent.stderr()),
        };
        let prompt = prompt_of(&call);
        let (_, history) = prompt.split_once(TASK).unwrap();
        assert!(expected.iter().all(|text| history.contains(text)), "{expected:?} in {history}");
        call
    }

    /// The worker dies in the middle of the last answer.
    async fn finish(&mut self, mut agent: Process, last: Call) {
        let mut frames = faults::tap(&self.fleet, "_INBOX.>").await;
        last.send(chunk(&ids("High tide ")));
        faults::overhear(&mut frames, "High tide ").await;
        drop(frames);
        self.fleet.replace_worker().await;
        send_text(self.turn(&mut agent, &["assistant: High tide "]).await, "is at 06:12.");
        assert!(agent.exit().await.success(), "{}{}", agent.stdout(), agent.stderr());
        assert_eq!(agent.stdout().trim(), "High tide is at 06:12.");
        assert_eq!(std::fs::read_to_string(self.path("copy.txt")).unwrap(), "BREST 06:12\n");
    }

    fn codex(&self, flags: &[&str]) -> Process {
        let config = format!(
            r#"model = "{MODEL}"
            model_provider = "inferry"
            model_providers.inferry = {{ name = "inferry", base_url = "{}/v1", env_key = "INFERRY_API_KEY" }}
            analytics.enabled = false
            check_for_update_on_startup = false
            features.plugins = false"#,
            self.url
        );
        std::fs::create_dir(self.path(".codex")).unwrap();
        std::fs::write(self.path(".codex/config.toml"), config).unwrap();
        let mut codex = agent("node_modules/.bin/codex", self.home.path(), &self.url);
        codex.args(["exec", "--skip-git-repo-check", "--sandbox", "workspace-write"]).args(flags);
        Process::from_command(codex.arg(TASK).env("INFERRY_API_KEY", "key"))
    }
}

#[tokio::test]
#[ignore = "needs Codex: ./dev agents"]
async fn codex_finishes_a_task() {
    let mut site = Site::start().await;
    let mut codex = site.codex(&[]);
    let run = |line| ("exec_command", json!({"cmd": line}));
    let look = calling(&[run("cat tides.txt"), ("goals__get_goal", json!({}))]);
    send_text(site.turn(&mut codex, &[]).await, &format!("<think>Read it.</think>Looking.{look}"));
    let seen =
        ["<think>Read it.</think>Looking.", "goals__get_goal", "brest 06:12", r#""goal":null"#];
    let copy = calling(&[run("tr a-z A-Z < tides.txt | tee copy.txt")]);
    send_text(site.turn(&mut codex, &seen).await, &copy);
    let last = site.turn(&mut codex, &["BREST 06:12"]).await;
    site.finish(codex, last).await;
}

#[tokio::test]
#[ignore = "needs Claude Code: ./dev agents"]
async fn claude_code_finishes_a_task() {
    let mut site = Site::start().await;
    let mut claude = agent("node_modules/.bin/claude", site.home.path(), &site.url);
    claude.args(["--print", TASK, "--allowedTools", "Bash,Read,Write"]).envs([
        ("ANTHROPIC_BASE_URL", site.url.as_str()),
        ("ANTHROPIC_AUTH_TOKEN", "key"),
        ("ANTHROPIC_MODEL", MODEL),
        ("ANTHROPIC_DEFAULT_HAIKU_MODEL", MODEL),
        ("CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC", "1"),
    ]);
    let mut claude = Process::from_command(&mut claude);
    let look = calling(&[
        ("Read", json!({"file_path": site.path("tides.txt")})),
        ("Bash", json!({"command": "tr a-z A-Z < tides.txt"})),
    ]);
    send_text(site.turn(&mut claude, &[]).await, &format!("<think>Read it.</think>Looking.{look}"));
    let seen = ["<think>Read it.</think>Looking.", "brest 06:12", "BREST 06:12"];
    let write = json!({"file_path": site.path("copy.txt"), "content": "BREST 06:12\n"});
    send_text(site.turn(&mut claude, &seen).await, &calling(&[("Write", write)]));
    let last = site.turn(&mut claude, &["created"]).await;
    site.finish(claude, last).await;
}

#[tokio::test]
#[ignore = "needs the Agents SDK: ./dev agents"]
async fn the_agents_sdk_holds_a_chat_with_the_demos_model() {
    let mut demo = Process::spawn(INFERRY, &["demo", "--serve", "--http-port", "0", "Say hi."]);
    demo.printed("ask --nats").await;
    let printed = demo.stdout();
    let curl = printed.lines().find_map(|line| line.strip_prefix("  curl ")).unwrap();
    let (url, _) = curl.split_once("/v1/").unwrap();

    let home = tempfile::tempdir().unwrap();
    let mut python = agent("python/bin/python", home.path(), url);
    python.arg(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/gateway/sdk/agents_chat.py"));
    python.env("OPENAI_BASE_URL", format!("{url}/v1")).env("OPENAI_API_KEY", "none");
    let mut python = Process::from_command(&mut python);
    let status = python.exit().await;
    demo.signal("INT");
    demo.exit().await;
    let said = python.stdout();
    assert!(
        status.success() && said.contains("Paris") && said.contains("Rome"),
        "{said}{}",
        python.stderr()
    );
}
