//! Tests of `check`, `completions`, and the errors that a new user meets first.

use std::net::TcpListener;
use std::process::Command;

use crate::support::backend::{REMOTE_WRITE_IN, relay};
use crate::support::process::{GPUPIPE, Gpupipe, Process, STATE_HOME};
use crate::support::{assert_contains, files_in};

const VALID: &str = r#"[receivers.nvml]
interval = "10s"
[processors.rollup]
type = "aggregate"
rules = [{ match = "m", outputs = ["sum"] }]
[processors.relabel]
rules = [{ regex = "(.*)", target_label = "a", replacement = "${1}" }]
[exporters.mimir]
type = "remote_write"
url = "${URL:-http://127.0.0.1:1/}"
[pipelines.main]
receivers = ["nvml"]
processors = ["rollup", "relabel"]
exporters = ["mimir"]
"#;

/// The result of a finished command.
#[derive(Debug, PartialEq)]
struct Output {
    status: Option<i32>,
    stdout: String,
    stderr: String,
}

/// Runs gpupipe to its end with an empty environment, and with `config` saved as `c.toml`.
fn gpupipe(arguments: &str, config: &str) -> Output {
    let mut command = Command::new(GPUPIPE);
    command.env_clear().args(arguments.split(' '));
    let mut process = Process::start(&mut command, &[("c.toml", config)]);
    let status = process.exit_code();
    Output { status, stdout: process.read("stdout"), stderr: process.log() }
}

/// Adds a byte order mark and CRLF line endings, as Windows editors do.
fn as_windows_saves(text: &str) -> String {
    format!("\u{feff}{}", text.replace('\n', "\r\n"))
}

#[test]
fn a_config_error_has_its_place_its_cause_and_a_fix() {
    for (from, to, place, cause, fix) in [
        ("interval", "intervall", "2:1", "unknown key `intervall`", "did you mean `interval`?"),
        ("\"10s\"", "10", "2:12", "integer `10`", "such as \"10s\""),
        ("\"10s\"", "\"soon\"", "2:12", "not a duration", "a number and a unit"),
        ("\"10s\"", "10s", "2:12", "error: ", "text in quotes"),
        ("[receivers.nvml]", "[receivers.nvlm]", "1:12", "unknown receiver type `nvlm`", "`nvml`?"),
        ("[receivers.nvml]", "[recievers.nvml]", "1:2", "unknown key `recievers`", "`receivers`?"),
        ("\"aggregate\"", "\"agregate\"", "4:8", "unknown processor type", "`aggregate`?"),
        ("\"sum\"", "\"sun\"", "5:36", "unknown value `sun`", "`sum`?"),
        ("\"m\"", "\"m{\"", "5:20", "bad selector", "as in PromQL"),
        ("(.*)", "(.*", "7:20", "not a regular expression", "RE2"),
        ("target_label = \"a\", ", "", "7:10", "needs `target_label`", "add it"),
        (":-http://127.0.0.1:1/", "", "10:7", "URL is not set", "${URL:-value}"),
        ("http://", "", "10:7", "does not begin with http://", "write a URL such as"),
        ("url = ", "# ", "8:12", "missing key `url`", "add `url`"),
        ("[\"nvml\"]", "[\"gpu\"]", "12:14", "no receiver named `gpu`", "[receivers.gpu]"),
        ("\"rollup\",", "\"rolup\",", "13:15", "no processor named `rolup`", "`rollup`?"),
        ("[\"mimir\"]", "[\"mimr\"]", "14:14", "no exporter named `mimr`", "`mimir`?"),
        (
            "[receivers.nvml]",
            "status.prices = { T4 = -1 }\n[receivers.nvml]",
            "1:17",
            "not a price",
            "an hour",
        ),
        ("[\"mimir\"]", "[]", "14:13", "has no exporter", "name at least one"),
    ] {
        let config = VALID.replacen(from, to, 1);
        let outcome = gpupipe("check -c c.toml", &config);
        assert_contains(&outcome.stderr, &[&format!("c.toml:{place}\n"), cause, fix]);
        assert_eq!((outcome.status, &*outcome.stdout), (Some(2), ""));
        assert_eq!(gpupipe("run -c c.toml", &as_windows_saves(&config)), outcome);
    }
}

#[test]
fn a_valid_config_passes_however_it_was_saved() {
    for config in [VALID.to_owned(), as_windows_saves(VALID)] {
        let summary = "c.toml is valid: 1 receiver, 1 pipeline, 1 exporter\n";
        let expected = Output { status: Some(0), stdout: summary.into(), stderr: String::new() };
        assert_eq!(gpupipe("check -c c.toml", &config), expected);
    }
}

#[test]
fn shipped_configs_pass_with_no_variable_set() {
    for (_, config) in files_in("configs", ".toml") {
        let Output { status, stderr, .. } = gpupipe("check -c c.toml", &config);
        assert_eq!((status, &*stderr), (Some(0), ""));
    }
}

#[test]
fn a_queue_goes_to_the_default_folder_unless_state_dir_is_false() {
    let pipeline = relay(REMOTE_WRITE_IN, "[exporters.out]\ntype = 'file'");
    for (key, folders) in
        [("", 1), ("state_dir = ''", 1), ("state_dir = false", 0), ("state_dir = '${X:-false}'", 0)]
    {
        let gpupipe = Gpupipe::run(&format!("{key}\n{pipeline}"));
        let entries = std::fs::read_dir(gpupipe.process.path(STATE_HOME).join("gpupipe"));
        assert_eq!(entries.map_or(0, Iterator::count), folders, "{key}");
    }
    let Output { status, stderr, .. } =
        gpupipe("check -c c.toml", &format!("[service]\nstate_dir = true\n{pipeline}"));
    assert_eq!(status, Some(2));
    assert_contains(&stderr, &["a folder in quotes, or false"]);
}

#[test]
fn check_makes_no_state_folder() {
    let mut command = Command::new(GPUPIPE);
    let mut check = Process::start(command.args(["check", "-c", "c"]), &[("c", VALID)]);
    assert_eq!(check.exit_code(), Some(0));
    assert!(!check.path(STATE_HOME).exists());
}

#[test]
fn bad_usage_exits_with_2() {
    for (arguments, message) in [
        ("check -c missing.toml", "cannot read missing.toml"),
        ("check -c c.toml", "there is no pipeline"),
        ("demo --nodes 0", "--nodes"),
        ("demo --header A:b", "needs --remote-write"),
        ("demo --otlp nowhere", "does not begin with http://"),
        ("dmeo", "demo"),
    ] {
        let Output { status, stderr, .. } = gpupipe(arguments, "");
        assert_eq!(status, Some(2));
        assert_contains(&stderr, &[message]);
    }
}

#[test]
fn a_port_in_use_says_which_setting_to_change() {
    let holder = TcpListener::bind("127.0.0.1:0").unwrap();
    let taken = holder.local_addr().unwrap().to_string();
    let config =
        relay(&format!("type = 'otlp'\nhttp = '{taken}'"), "[exporters.out]\ntype = 'file'");
    let mut process = Gpupipe::start(&config, &[]);
    assert_eq!(process.exit_code(), Some(1));
    assert_contains(
        &process.log(),
        &["receiver `in`", &taken, "already in use", "choose another with `http`"],
    );
}

#[test]
fn completions_offer_the_commands() {
    for shell in ["bash", "zsh", "fish"] {
        let Output { status, stdout: script, .. } = gpupipe(&format!("completions {shell}"), "");
        assert_eq!(status, Some(0));
        assert_contains(&script, &["doctor", "remote-write"]);
    }
    let script = gpupipe("completions bash", "").stdout
        + "\nCOMP_WORDS=(gpupipe dem); COMP_CWORD=1; _gpupipe gpupipe dem gpupipe; echo ${COMPREPLY[*]}";
    assert_eq!(Command::new("bash").args(["-c", &script]).output().unwrap().stdout, b"demo\n");
}
