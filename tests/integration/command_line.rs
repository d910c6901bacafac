//! `check`, `demo`, and the errors that a user meets first.

use std::net::TcpListener;
use std::path::Path;
use std::process::Command;

use crate::support::backend::relay;
use crate::support::process::{GPUPIPE, Gpupipe, Process};
use crate::support::sample::parse_page;
use crate::support::{assert_contains, eventually, get};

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

/// The exit status, standard output and standard error, with no variable set.
fn gpupipe(arguments: &str, config: &str) -> (Option<i32>, String, String) {
    let mut command = Command::new(GPUPIPE);
    command.env_clear().args(arguments.split(' '));
    let mut process = Process::start(&mut command, &[("c.toml", config)]);
    (process.exit_code(), process.read("stdout"), process.log())
}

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
        ("[\"mimir\"]", "[]", "14:13", "has no exporter", "name at least one"),
    ] {
        let config = VALID.replacen(from, to, 1);
        let outcome = gpupipe("check -c c.toml", &config);
        assert_contains(&outcome.2, &[&format!("c.toml:{place}\n"), cause, fix]);
        assert_eq!((outcome.0, &*outcome.1), (Some(2), ""));
        assert_eq!(gpupipe("run -c c.toml", &as_windows_saves(&config)), outcome);
    }
}

#[test]
fn a_valid_config_passes_however_it_was_saved() {
    for config in [VALID.to_owned(), as_windows_saves(VALID)] {
        let summary = "c.toml is valid: 1 receiver, 1 pipeline, 1 exporter\n";
        assert_eq!(gpupipe("check -c c.toml", &config), (Some(0), summary.into(), String::new()));
    }
}

#[test]
fn shipped_configs_pass_with_no_variable_set() {
    let files = std::fs::read_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("configs")).unwrap();
    let configs: Vec<_> =
        files.map(|file| std::fs::read_to_string(file.unwrap().path()).unwrap()).collect();
    assert!(configs.len() >= 2);
    for config in configs {
        let (status, _, log) = gpupipe("check -c c.toml", &config);
        assert_eq!((status, &*log), (Some(0), ""));
    }
}

#[test]
fn bad_usage_exits_with_2() {
    for (arguments, message) in [
        ("check -c missing.toml", "cannot read missing.toml"),
        ("check -c c.toml", "there is no pipeline"),
        ("demo --nodes 0", "--nodes"),
        ("dmeo", "demo"),
    ] {
        let (status, _, log) = gpupipe(arguments, "");
        assert_eq!(status, Some(2));
        assert_contains(&log, &[message]);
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
fn the_demo_shows_a_fleet_that_is_marked_as_simulated() {
    let mut command = Command::new(GPUPIPE);
    command.args("demo --nodes 2 --admin 127.0.0.1:0 --listen 127.0.0.1:0".split(' '));
    let mut demo = Process::start(&mut command, &[]);
    let url = demo.logged("serving ");
    let page = eventually(|| {
        let page = parse_page(&get(&url).1);
        (page.sum("gpu_power_watts:sum") > 16.0 * 60.0).then_some(page).ok_or("no rollup yet")
    });
    assert_eq!(page.select("gpu_up").count(), 16);
    let own = page.select("gpupipe_aggregate_completeness_ratio").count();
    assert_eq!(page.select("simulated=true").count(), page.0.len() - own);
    let summary =
        || Some(demo.read("stdout")).filter(|text| text.contains("Ctrl-C")).ok_or("no summary");
    assert_contains(&eventually(summary), &["Simulated fleet: 16 GPUs", "research"]);
    demo.signal("INT");
    assert_eq!(demo.exit_code(), Some(0));
}
