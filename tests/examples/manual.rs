//! The commands of the README and the tutorial, typed into bash as they are written.

use Step::{Ends, Serves, Starts};

use crate::ROOT;
use crate::machine::Machine;
use crate::page::{blocks, inline_commands, shows};

/// What a reader does with a block.
enum Step {
    /// Waits for the prompt.
    Ends,
    /// Waits for the prompt, and then until this command succeeds.
    Starts(&'static str),
    /// Leaves it running in a terminal of its own, once it has printed a line with this.
    Serves(&'static str),
}

/// Each of a page's blocks, by its first words.
const README: &[(&str, Step)] = &[
    ("./dev demo", Ends),
    ("./dev test", Ends),
    ("cargo install", Starts("inferry status | grep -w ready")),
    ("inferry ask", Serves("127.0.0.1:8080")),
];

const TUTORIAL: &[(&str, Step)] = &[
    ("./dev demo", Serves("Waiting for your workers")),
    ("PATH=", Ends),
    ("export INFERRY_ENGINE", Starts("[ $(inferry status | grep -cw ready) = 2 ]")),
    ("inferry status", Ends),
    ("inferry ask", Ends),
    ("curl", Ends),
    ("inferry batch run", Ends),
    ("inferry key", Ends),
    ("cat >policy.toml", Starts("grep reloaded a.log b.log && curl -f 127.0.0.1:8080/ready")),
    ("for tenant in", Ends),
    ("kill", Ends),
];

/// Follows a page, then runs `check` on what it has left running.
async fn follow(path: &str, steps: &[(&str, Step)], check: &str) {
    let machine = Machine::new();
    let page = machine.localize(&std::fs::read_to_string(format!("{ROOT}/{path}")).unwrap());
    let blocks = blocks(&page).unwrap();
    assert_eq!(blocks.len(), steps.len(), "each block of {path} needs a step");
    for (block, (start, _)) in blocks.iter().zip(steps) {
        assert!(block.commands.starts_with(start), "{start:?} is no step for {}", block.commands);
    }
    for command in inline_commands(&page) {
        let is_run = blocks.iter().any(|block| block.commands.contains(command));
        assert!(is_run, "no block of {path} runs `{command}`");
    }

    let (mut terminal, mut servers) = (machine.terminal(), Vec::new());
    for (block, (_, step)) in blocks.iter().zip(steps) {
        let printed = if let Serves(sign) = step {
            let (server, sign) = (servers.push_mut(machine.terminal()), machine.localize(sign));
            server.start(&block.commands, |printed| printed.contains(&sign)).await
        } else {
            terminal.run(&block.commands).await
        };
        if let Some(shown) = &block.shown {
            assert!(shows(shown, &printed), "{path} shows:\n{shown}\nbut it printed:\n{printed}");
        }
        if let Starts(probe) = step {
            terminal.wait_until(&machine.localize(probe)).await;
        }
    }
    terminal.run(&machine.localize(check)).await;
}

#[tokio::test]
async fn the_readme_runs_the_demo_and_serves_a_model() {
    // A gateway listens before it has reached NATS, and answers 503 until then.
    follow("README.md", README, "curl -fsS --retry 5 127.0.0.1:8080/v1/models | grep story").await;
}

#[tokio::test]
async fn the_tutorial_prints_what_it_shows_and_leaves_no_worker() {
    follow("docs/tutorial.md", TUTORIAL, "inferry status | grep 'No worker answers'").await;
}
