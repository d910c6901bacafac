//! Checks the manual's examples and links, and generates its reference pages from the code.

mod keys;
#[cfg(feature = "kafka")]
mod metrics;

use std::process::Command;

use serde_json::Value;

use crate::support::process::{GPUPIPE, Process};
use crate::support::{files_in, in_repository};

/// The README and every page of `docs/`, each with its path.
fn pages() -> Vec<(String, String)> {
    let docs =
        files_in("docs", ".md").into_iter().map(|(name, text)| (format!("docs/{name}"), text));
    docs.chain(files_in(".", "README.md")).collect()
}

/// Every TOML code block in the manual.
fn examples() -> Vec<String> {
    let blocks = |(_, page): &(String, String)| -> Vec<String> {
        page.split("```toml\n")
            .skip(1)
            .map(|rest| rest.split("```").next().unwrap().into())
            .collect()
    };
    let examples: Vec<_> = pages().iter().flat_map(blocks).collect();
    assert!(examples.len() > 20);
    examples
}

fn schema() -> Value {
    serde_json::from_slice(&Command::new(GPUPIPE).arg("schema").output().unwrap().stdout).unwrap()
}

/// Asserts that the page in `docs/` equals the generated text. With `GPUPIPE_BLESS` set, rewrites
/// the page first.
#[track_caller]
fn assert_is_current(name: &str, title: &str, body: &str) {
    let command = "GPUPIPE_BLESS=1 scripts/test manual::";
    let text = format!("# {title}\n\n<!-- Generated from the code, by: {command} -->\n\n{body}");
    let path = in_repository("docs").join(name);
    if std::env::var_os("GPUPIPE_BLESS").is_some() {
        std::fs::write(&path, &text).unwrap();
    }
    let stored = std::fs::read_to_string(path).unwrap_or_default();
    let difference = stored.lines().zip(text.lines()).find(|(a, b)| a != b);
    assert!(stored == text, "docs/{name} is out of date; run `{command}`: {difference:#?}");
}

fn row(cells: &[&str]) -> String {
    cells.iter().map(|cell| format!("| {} ", cell.replace('|', "\\|"))).collect::<String>() + "|\n"
}

fn head(headings: &[&str]) -> String {
    row(headings) + &"|---".repeat(headings.len()) + "|\n"
}

#[test]
fn every_example_passes_check() {
    const PIPELINE: &str = "[receivers.simulator]\n[exporters.file]\n\
                            [pipelines.main]\nreceivers = ['simulator']\nexporters = ['file']";
    for example in examples() {
        let config =
            [&*example, if example.contains("[pipelines") { "" } else { PIPELINE }].concat();
        let mut command = Command::new(GPUPIPE);
        let mut check = Process::start(command.args(["check", "-c", "c"]), &[("c", &config)]);
        assert_eq!(check.exit_code(), Some(0));
    }
}

#[test]
fn the_schema_takes_every_example_and_config_and_refuses_mistakes() {
    let mut schemas = boon::Schemas::new();
    let mut compiler = boon::Compiler::new();
    compiler.add_resource("file:///schema.json", schema()).unwrap();
    let compiled = compiler.compile("file:///schema.json", &mut schemas).unwrap();
    let validate = |text: &str| {
        let config: Value = toml::from_str(text).unwrap();
        schemas.validate(&config, compiled).map_err(|error| format!("{text}\n{error:#}"))
    };
    for config in files_in("configs", ".toml").into_iter().map(|(_, text)| text).chain(examples()) {
        validate(&config).unwrap_or_else(|error| panic!("{error}"));
    }
    validate("processors.budget = { max_series = 1, overflow = '${MODE}' }").unwrap();
    for mistake in [
        "recievers.nvml = {}",
        "receivers.nvlm = {}",
        "receivers.nvml.intervall = '1s'",
        "receivers.nvml.interval = 10",
        "receivers.nvml = { type = 'otlp', interval = '1s' }",
        "processors.budget.overflow = 'flod'",
        "exporters.mimir.type = 'remote_write'",
        "pipelines.main.receivers = ['a']",
    ] {
        assert!(validate(mistake).is_err(), "{mistake}");
    }
}

#[test]
fn every_link_leads_somewhere() {
    let anchor = |heading: &str| -> String {
        let kept = heading
            .trim_start_matches('#')
            .trim()
            .chars()
            .filter(|&c| c.is_alphanumeric() || " _-".contains(c));
        kept.collect::<String>().to_lowercase().replace(' ', "-")
    };
    let mut broken = Vec::new();
    for (name, page) in pages() {
        let prose: String = page.split("```").step_by(2).collect();
        for link in prose.split("](").skip(1).map(|rest| rest.split(')').next().unwrap()) {
            let (file, part) = link.split_once('#').unwrap_or((link, ""));
            let page_path = in_repository(&name);
            let path = if file.is_empty() { page_path } else { page_path.with_file_name(file) };
            let text = std::fs::read_to_string(&path).unwrap_or_default();
            let has_part = text.lines().any(|line| line.starts_with('#') && anchor(line) == part);
            if !link.starts_with("http") && !(path.exists() && (part.is_empty() || has_part)) {
                broken.push(format!("{name}: {link}"));
            }
        }
    }
    assert_eq!(broken, [""; 0]);
}
