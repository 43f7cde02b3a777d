//! Text from models, engines and servers must not steer the user's terminal.

use std::io::{IsTerminal, Write};

use unicode_width::UnicodeWidthStr;

/// Writes to standard output at once. A pipe or a file gets the text unchanged.
pub fn print(text: &str) -> std::io::Result<()> {
    let mut stdout = std::io::stdout().lock();
    if stdout.is_terminal() {
        stdout.write_all(escape_controls(text).as_bytes())?;
    } else {
        stdout.write_all(text.as_bytes())?;
    }
    stdout.flush()
}

/// Writes a line to standard error.
pub fn note(text: &str) {
    let _ = writeln!(std::io::stderr(), "{}", escape_controls(text));
}

/// For a line or a table's cell, whose layout the text must not break.
pub fn one_line(text: &str) -> String {
    escape_controls(text).replace('\n', "\\n").replace('\t', "\\t")
}

/// A column in which no row has anything is left out, and so is a table with no row.
pub fn table<const N: usize>(heads: &str, rows: impl Iterator<Item = [String; N]>) -> String {
    let rows = Vec::from_iter(rows.map(|row| row.map(|cell| one_line(&cell))));
    let mut lines = vec![String::new(); rows.len() + 1];
    for (at, head) in heads.split(' ').enumerate() {
        if rows.iter().any(|row| !row[at].is_empty()) {
            let cells = rows.iter().map(|row| if row[at].is_empty() { "-" } else { &row[at] });
            let cells = Vec::from_iter([head].into_iter().chain(cells));
            let width = cells.iter().map(|cell| cell.width()).max().unwrap_or(0) + 2;
            for (line, cell) in lines.iter_mut().zip(cells) {
                line.extend([cell, &" ".repeat(width - cell.width())]);
            }
        }
    }
    lines.retain(|line| !line.is_empty());
    lines.iter().flat_map(|line| [line.trim_end(), "\n"]).collect()
}

fn escape_controls(text: &str) -> String {
    let mut escaped = String::with_capacity(text.len());
    for character in text.chars() {
        if character.is_control() && !matches!(character, '\n' | '\t') {
            escaped.extend(character.escape_default());
        } else {
            escaped.push(character);
        }
    }
    escaped
}

#[cfg(test)]
mod tests {
    #[test]
    fn escape_sequences_become_visible_and_layout_stays() {
        assert_eq!(super::escape_controls("é\x1b[2J\r\u{9b}\n\t"), "é\\u{1b}[2J\\r\\u{9b}\n\t");
    }
}
