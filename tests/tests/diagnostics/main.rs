//! The compile errors and lints of the macros.
//!
//! Each test builds one target and compares its diagnostics with the comments in its source. A
//! comment `//~ SPAN => TEXT => TEXT` expects a diagnostic that underlines `SPAN` on the preceding
//! line of code, and whose code, message, label or notes contain each `TEXT`. A `TEXT` is this
//! project's wording, or the code of the compiler's own diagnostic. No other diagnostic may occur.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde::Deserialize;

#[derive(Deserialize)]
struct CargoMessage {
    target: Target,
    message: Diagnostic,
}

#[derive(Deserialize)]
struct Target {
    name: String,
}

#[derive(Deserialize)]
struct Diagnostic {
    message: String,
    code: Option<Code>,
    spans: Vec<Span>,
    children: Vec<Diagnostic>,
    rendered: Option<String>,
}

#[derive(Deserialize)]
struct Code {
    code: String,
}

#[derive(Deserialize)]
struct Span {
    file_name: PathBuf,
    line_start: usize,
    byte_start: usize,
    byte_end: usize,
    is_primary: bool,
    label: Option<String>,
}

#[derive(Debug)]
struct Expectation {
    file: PathBuf,
    line: usize,
    span_text: String,
    fragments: Vec<String>,
}

impl Diagnostic {
    fn contains_text(&self, fragment: &str) -> bool {
        let labels = self.spans.iter().filter_map(|span| span.label.as_ref());
        let notes = self.children.iter().map(|child| &child.message);
        self.code.as_ref().is_some_and(|code| code.code == fragment)
            || labels.chain(notes).chain([&self.message]).any(|text| text.contains(fragment))
    }
}

impl Expectation {
    fn is_met_by(&self, diagnostic: &Diagnostic) -> bool {
        let is_expected_span = |span: &Span| {
            span.is_primary
                && span.line_start == self.line
                && self.file.ends_with(&span.file_name)
                && fs::read(&self.file).unwrap()[span.byte_start..span.byte_end]
                    == *self.span_text.as_bytes()
        };
        diagnostic.spans.iter().any(is_expected_span)
            && self.fragments.iter().all(|fragment| diagnostic.contains_text(fragment))
    }
}

fn read_expectations(target: &str) -> Vec<Expectation> {
    let directory = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/diagnostics").join(target);
    let mut expectations = Vec::new();
    for entry in fs::read_dir(directory).unwrap() {
        let (file, mut code_line) = (entry.unwrap().path(), 0);
        for (line, text) in (1..).zip(fs::read_to_string(&file).unwrap().lines()) {
            let Some(comment) = text.trim_start().strip_prefix("//~ ") else {
                code_line = line;
                continue;
            };
            let (span_text, fragments) = comment.split_once(" => ").expect("`SPAN => TEXT`");
            expectations.push(Expectation {
                file: file.clone(),
                line: code_line,
                span_text: span_text.to_owned(),
                fragments: fragments.split(" => ").map(str::to_owned).collect(),
            });
        }
    }
    assert!(!expectations.is_empty(), "{target} has no expectation");
    expectations
}

/// Builds `target` with the flags of `scripts/test`, so that no dependency is compiled again.
fn assert_diagnostics(target: &str) {
    let mut cargo = Command::new(env!("CARGO"));
    // Cargo sets these for a test, and build scripts run again if they change.
    for (name, _) in std::env::vars_os() {
        let text = name.to_string_lossy();
        if text.starts_with("CARGO_PKG_") || text.starts_with("CARGO_MANIFEST_") {
            cargo.env_remove(name);
        }
    }
    let output = cargo
        .args(["build", "--workspace", "--all-features", "--offline", "--message-format=json"])
        .args(["--test", target])
        .current_dir(env!("CARGO_MANIFEST_DIR"))
        .output()
        .unwrap();
    let mut unmet = read_expectations(target);
    let mut unexpected = String::new();
    for line in String::from_utf8(output.stdout).unwrap().lines() {
        let Ok(CargoMessage { target: source, message }) = serde_json::from_str(line) else {
            continue;
        };
        // A diagnostic without a span is a summary.
        if source.name != target || message.spans.is_empty() {
            continue;
        }
        match unmet.iter().position(|expectation| expectation.is_met_by(&message)) {
            Some(index) => drop(unmet.remove(index)),
            None => unexpected.extend(message.rendered),
        }
    }
    let unmet: String = unmet.iter().map(|expectation| format!("{expectation:?}\n")).collect();
    assert!(
        unmet.is_empty() && unexpected.is_empty(),
        "missing diagnostics:\n{unmet}\nunexpected diagnostics:\n{unexpected}\ncargo:\n{}",
        String::from_utf8_lossy(&output.stderr)
    );
}

#[test]
fn each_misuse_is_rejected_at_its_token_with_the_fix() {
    assert_diagnostics("misuse");
}

#[test]
fn valid_functions_get_the_same_lints_as_without_the_attribute() {
    assert_diagnostics("lints");
}
