use std::fs::{read_dir, read_to_string};
use std::path::Path;

use regex::Regex;

/// A heading's anchor, as GitHub makes it.
fn anchor(heading: &str) -> String {
    let kept = heading.trim().chars().filter(|c| c.is_alphanumeric() || " -_".contains(*c));
    String::from_iter(kept).to_lowercase().replace(' ', "-")
}

#[test]
fn every_link_in_the_manual_resolves() {
    let root = Path::new(crate::ROOT);
    let mut pages =
        Vec::from_iter(read_dir(root.join("docs")).unwrap().map(|it| it.unwrap().path()));
    pages.retain(|path| path.extension().is_some_and(|it| it == "md"));
    let folders = ["", "clients/python", "clients/typescript", "clients/go"];
    pages.extend(folders.map(|folder| root.join(folder).join("README.md")));

    let link = Regex::new(r"\]\(([^)#: ]*)(?:#([^)]*))?\)").unwrap();
    let (mut count, mut broken) = (0, Vec::new());
    for page in pages {
        for found in link.captures_iter(&read_to_string(&page).unwrap()) {
            let target =
                if found[1].is_empty() { page.clone() } else { page.with_file_name(&found[1]) };
            let has = |wanted: &str| {
                let text = read_to_string(&target).unwrap();
                let mut headings = text.lines().filter(|line| line.starts_with('#'));
                headings.any(|line| anchor(line.trim_start_matches('#')) == wanted)
            };
            if !target.exists() || found.get(2).is_some_and(|wanted| !has(wanted.as_str())) {
                broken.push(format!("{}: {}", page.display(), &found[0]));
            }
            count += 1;
        }
    }
    assert!(count > 0 && broken.is_empty(), "{broken:#?}");
}
