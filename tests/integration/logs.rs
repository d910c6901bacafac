//! The log's formats and levels, and its guard against a flood.

use std::process::Command;

use serde_json::Value;

use crate::support::backend::{REMOTE_WRITE_IN, relay};
use crate::support::process::{GPUPIPE, Gpupipe, Process, SERVICE, terminal};
use crate::support::{assert_contains, becomes};

/// It draws one warning.
fn config() -> String {
    relay(REMOTE_WRITE_IN, "[exporters.out]\ntype = 'file'\n[processors.relabel]\nrules = []")
}

#[test]
fn every_line_is_json_on_request_even_the_last() {
    let start = |config: &str| {
        let mut command = Command::new(GPUPIPE);
        Process::start(command.args(["run", "-c", "c", "--log-format", "json"]), &[("c", config)])
    };
    let lines = |process: &Process| -> Vec<Value> {
        process.log().lines().map(|line| serde_json::from_str(line).expect(line)).collect()
    };
    let running = start(&format!("{SERVICE}{}", config()));
    running.logged("ready; admin ");
    let said = lines(&running);
    assert_eq!(
        [&said[0]["level"], &said[1]["level"], &said[1]["component"]],
        ["warn", "info", "in"]
    );
    assert!(humantime::parse_rfc3339(said[0]["time"].as_str().unwrap()).is_ok());

    let mut refused = start("[recievers.a]");
    assert_eq!(refused.exit_code(), Some(2));
    assert_contains(lines(&refused)[0]["message"].as_str().unwrap(), &["unknown key `recievers`"]);
}

#[test]
fn a_terminal_gets_short_lines_in_colour_unless_told_otherwise() {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, config()).unwrap();
    let shown = |variables: &[(&str, &str)]| {
        let (screen, shown) = terminal();
        let mut command = Command::new(GPUPIPE);
        command.env_clear().envs(variables.iter().copied()).args(["check", "-c"]).arg(file.path());
        assert!(command.stderr(screen).output().unwrap().status.success());
        drop(command);
        shown.join().unwrap()
    };
    assert_contains(&shown(&[]), &["\x1b[33m WARN\x1b[0m processor `relabel` is in no pipeline"]);
    assert!(shown(&[("NO_COLOR", "1")])[8..].starts_with("Z  WARN processor"));
    assert_eq!(shown(&[("GPUPIPE_LOG_LEVEL", "error")]), "");
}

#[test]
fn an_error_that_repeats_is_logged_a_few_times_and_counted() {
    let gpupipe = Gpupipe::run(&format!("reload_on_change = false\n{}", config()));
    for _ in 0..8 {
        assert!(!gpupipe.reload("[recievers.a]"));
    }
    assert!(!gpupipe.reload("[expoters.a]"));
    becomes(|| gpupipe.process.log().matches("config is refused").count(), 4);
    assert_contains(&gpupipe.process.log(), &["`expoters`", "(5 more like it were left out)"]);
}
