use std::fmt::Write as _;

/// A pattern that matches exactly these strings, for a protocol with no choice constraint.
pub(super) fn choice_regex(choices: &[String]) -> String {
    let mut pattern = String::from("(");
    for (at, choice) in choices.iter().enumerate() {
        if at > 0 {
            pattern.push('|');
        }
        for character in choice.chars() {
            if character.is_control() {
                let _ = write!(pattern, "\\u{:04x}", u32::from(character));
            } else {
                pattern.extend(r"\.^$*+?()[]{}|".contains(character).then_some('\\'));
                pattern.push(character);
            }
        }
    }
    pattern + ")"
}
