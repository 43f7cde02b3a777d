//! A page's commands, and the output that it shows for them.

use regex::Regex;

/// An `sh` block, with the `text` block that follows it.
pub struct Block {
    pub commands: String,
    pub shown: Option<String>,
}

pub fn blocks(page: &str) -> Result<Vec<Block>, String> {
    let mut blocks = Vec::<Block>::new();
    for (index, part) in page.split("```").enumerate() {
        let is_prose = index % 2 == 0;
        match (part.split_once('\n'), blocks.last_mut()) {
            _ if is_prose && ["~~~", "\n\n    ", "<pre"].iter().any(|it| part.contains(it)) => {
                return Err(format!("code outside a fence of backticks: {part}"));
            }
            _ if is_prose => {}
            (Some(("sh", commands)), _) => {
                blocks.push(Block { commands: commands.to_owned(), shown: None });
            }
            (Some(("text", text)), Some(Block { shown: shown @ None, .. })) => {
                *shown = Some(text.to_owned());
            }
            _ => return Err(format!("no test runs this block: {part}")),
        }
    }
    Ok(blocks)
}

/// The commands that stand in a page's sentences.
pub fn inline_commands(page: &str) -> impl Iterator<Item = &str> {
    let spans = page.split("```").step_by(2).flat_map(|prose| prose.split('`').skip(1).step_by(2));
    spans.filter(|span| span.contains(' '))
}

/// A `…` stands for any part of a line, and alone on a line for any lines. Spaces only align.
pub fn shows(shown: &str, printed: &str) -> bool {
    let lines = shown.lines().map(|line| match line {
        "…" => r"(.*\n)*".to_owned(),
        _ => {
            let words = Vec::from_iter(line.split_whitespace().map(regex::escape));
            words.join(" +").replace('…', ".*") + r"\n"
        }
    });
    Regex::new(&format!("^{}$", String::from_iter(lines))).unwrap().is_match(printed)
}

#[test]
fn shown_output_may_leave_out_only_what_it_marks() {
    for (shown, printed, expected) in [
        ("a  b\n", "a b\n", true),
        ("a … d\n", "a b c d\n", true),
        ("a\n…\nd\n", "a\nb\nc\nd\n", true),
        ("a\n…\nd\n", "a\nd\n", true),
        ("a … d\n", "a b\nc d\n", false),
        ("a\nb\n", "a\na\nb\n", false),
        ("a\n", "a\nerror\n", false),
        ("a.\n", "ab\n", false),
    ] {
        assert_eq!(shows(shown, printed), expected, "{shown:?} for {printed:?}");
    }
}

#[test]
fn a_block_that_nothing_would_run_is_refused() {
    for page in [
        "```python\nprint()\n```",
        "```\nls\n```",
        "```text\noutput of nothing\n```",
        "```sh\nls\n```\n```text\none\n```\n```text\ntwo\n```",
        "Run this:\n\n    ls\n",
    ] {
        assert!(blocks(page).is_err(), "{page}");
    }
}
