//! Checks that each guarantee names existing tests in an HTML comment, or is marked as untested.

use anyhow::{Result, ensure};
use xshell::Shell;

const PAGE: &str = "docs/guarantees.md";

/// The test `file::name` is in `file.rs` of one of these folders.
const FOLDERS: [&str; 4] =
    ["dev/conformance/suite", "dev/conformance/tests", "hipfile/cli/tests", "hipfile-core/src"];

/// Marks a guarantee that has no test.
const UNTESTED: char = '†';

/// The page's list items and table rows, each joined into one line.
fn guarantees(page: &str) -> Vec<String> {
    let mut found: Vec<String> = Vec::new();
    for line in page.lines() {
        if line.starts_with("|-") {
            // The row before this rule was a table's heading.
            found.pop();
        } else if line.starts_with("- ") || line.starts_with('|') {
            found.push(line.into());
        } else if line.starts_with("  ")
            && let Some(item) = found.last_mut()
        {
            item.push_str(line);
        }
    }
    found
}

struct Test<'a> {
    file: &'a str,
    name: &'a str,
}

/// The tests that the comments in `text` name, as in `<!-- file::name other::name -->`.
fn named_tests(text: &str) -> impl Iterator<Item = Test<'_>> {
    let comments = text.split("<!--").skip(1).filter_map(|rest| rest.split_once("-->"));
    comments
        .flat_map(|(comment, _)| comment.split_whitespace())
        .filter_map(|word| word.split_once("::"))
        .map(|(file, name)| Test { file, name })
}

/// Whether `source` runs `name`, as a `#[test]` or as a case of the conformance suite.
fn runs(source: &str, name: &str) -> bool {
    let source: String = source.split_whitespace().collect();
    source.contains(&format!("#[test]fn{name}("))
        || source.contains(&format!("pubfn{name}(fx:&Fixture"))
}

fn exists(shell: &Shell, Test { file, name }: &Test<'_>) -> bool {
    let read = |folder| shell.read_file(format!("{folder}/{file}.rs")).ok();
    FOLDERS.into_iter().filter_map(read).any(|source| runs(&source, name))
}

pub(crate) fn run(shell: &Shell) -> Result<()> {
    let page = shell.read_file(PAGE)?;
    let mut faults = Vec::new();
    for guarantee in guarantees(&page) {
        if named_tests(&guarantee).next().is_none() && !guarantee.contains(UNTESTED) {
            faults.push(format!("name a test in a comment, or add {UNTESTED}: {guarantee}"));
        }
    }
    for test in named_tests(&page) {
        if !exists(shell, &test) {
            faults.push(format!("there is no test {}::{}", test.file, test.name));
        }
    }
    ensure!(faults.is_empty(), "in {PAGE}:\n{}", faults.join("\n"));
    Ok(())
}
