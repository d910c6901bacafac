//! Tests the log's formats and levels, and its guard against a flood of lines.

use std::net::TcpStream;
use std::process::Command;

use prost::Message;
use serde_json::{Value, json};

use crate::support::backend::{Backend, REMOTE_WRITE_IN, TEXT, relay};
use crate::support::process::{GPUPIPE, Gpupipe, Process, SERVICE, terminal};
use crate::support::prompb::{self, WriteRequest};
use crate::support::sample::Sample;
use crate::support::{assert_contains, becomes, eventually, free_address, get, now_millis, post};

/// A config that causes one warning, for a processor that is in no pipeline.
fn config() -> String {
    relay(REMOTE_WRITE_IN, "[exporters.out]\ntype = 'file'\n[processors.relabel]\nrules = []")
}

/// Starts `gpupipe run` with a JSON log at `level`.
fn start_with_json_log(config: &str, level: &str) -> Process {
    let mut command = Command::new(GPUPIPE);
    command.args(["run", "-c", "c", "--log-format", "json", "--log-level", level]);
    Process::start(&mut command, &[("c", config)])
}

/// Parses every complete line of a JSON log.
fn json_lines(process: &Process) -> Vec<Value> {
    let log = process.log();
    let lines = log.split_inclusive('\n').filter(|line| line.ends_with('\n'));
    lines.map(|line| serde_json::from_str(line).expect(line)).collect()
}

/// Waits for a JSON line that has all of the keys and values of `expected`, and returns the line.
#[track_caller]
fn wait_for_line(process: &Process, expected: Value) -> Value {
    let expected = expected.as_object().unwrap();
    let matches = |line: &Value| expected.iter().all(|(key, value)| line[key] == *value);
    eventually(|| json_lines(process).into_iter().find(matches).ok_or(expected))
}

#[test]
fn every_line_is_json_on_request_even_the_last() {
    let running = start_with_json_log(&format!("{SERVICE}{}", config()), "info");
    running.logged("ready; admin ");
    let lines = json_lines(&running);
    assert_eq!([&lines[0]["level"], &lines[0]["component"]], [&json!("warn"), &Value::Null]);
    assert!(humantime::parse_rfc3339(lines[0]["time"].as_str().unwrap()).is_ok());

    let mut refused = start_with_json_log("[recievers.a]", "info");
    assert_eq!(refused.exit_code(), Some(2));
    let lines = json_lines(&refused);
    assert_contains(lines[0]["message"].as_str().unwrap(), &["unknown key `recievers`"]);
}

#[test]
fn a_json_line_takes_its_component_and_kind_from_the_span() {
    let process = start_with_json_log(&format!("{SERVICE}{}", config()), "info");
    let line = wait_for_line(&process, json!({ "kind": "receiver", "component": "in" }));
    assert_eq!(line["level"], "info");
    assert!(line["message"].as_str().unwrap().starts_with("remote write on "), "{line}");
}

#[test]
fn the_debug_level_shows_each_step_and_no_secret() {
    const SECRET: &str = "S3CR3T";
    // `me:S3CR3T` in base64, as it is in an `Authorization` header.
    const BASIC: &str = "bWU6UzNDUjNU";
    let backend = Backend::start();
    backend.serve(&format!("/metrics?key={SECRET}"), TEXT, "scraped 1\n");
    let host = backend.url.trim_start_matches("http://");
    let listen = free_address();
    let config = format!(
        "{SERVICE}\
         [receivers.in]\ntype = 'remote_write'\nlisten = '{listen}'\n\
         auth.bearer_token = '{SECRET}-token'\n\
         [receivers.scrape]\ninterval = '200ms'\n\
         targets = ['http://me:{SECRET}@{host}/metrics?key={SECRET}']\n\
         [receivers.simulator]\nnodes = 1\ninterval = '1s'\n\
         [exporters.out]\ntype = 'remote_write'\nurl = 'http://{host}/write'\n\
         auth = {{ username = 'me', password = '{SECRET}' }}\nheaders.x-key = '{SECRET}-header'\n\
         [pipelines.main]\nreceivers = ['in', 'scrape', 'simulator']\nexporters = ['out']\n"
    );
    let process = start_with_json_log(&config, "debug");
    process.logged("ready; admin ");
    let body =
        prompb::snappy(&WriteRequest::of(&[Sample::new("a", now_millis(), 1.0)]).encode_to_vec());
    for (suffix, status) in [("token", 204), ("wrong", 401)] {
        let authorization = format!("Bearer {SECRET}-{suffix}");
        let headers = [
            ("authorization", authorization.as_str()),
            ("content-encoding", "snappy"),
            ("content-type", "application/x-protobuf"),
            ("x-key", SECRET),
        ];
        let url = format!("http://{listen}/api/v1/write?key={SECRET}");
        assert_eq!(post(&url, &headers, &body).0, status);
    }

    for receiver in ["in", "scrape", "simulator"] {
        let step = json!({ "level": "debug", "component": receiver, "pipeline": "main" });
        assert!(wait_for_line(&process, step)["points_in"].is_u64());
    }
    wait_for_line(&process, json!({ "level": "debug", "component": "simulator", "gpus": 8 }));
    // The request, the scrape and the send each log their HTTP status.
    for (component, status) in [("in", 204), ("scrape", 200), ("out", 200)] {
        wait_for_line(
            &process,
            json!({ "level": "debug", "component": component, "status": status }),
        );
    }
    let log = process.log();
    assert!(!log.contains(SECRET) && !log.contains(BASIC));
}

#[test]
fn the_status_page_shows_a_warning_that_the_log_level_hides() {
    let backend = Backend::start();
    backend.refuse_with(Some(401));
    let admin = free_address();
    let pipeline = relay("type = 'telemetry'\ninterval = '100ms'", &backend.remote_write());
    let process =
        start_with_json_log(&format!("[service]\nadmin = '{admin}'\n{pipeline}"), "error");
    eventually(|| TcpStream::connect(&admin));
    let message = eventually(|| {
        let view = get(&format!("http://{admin}/api/v1/pipeline")).1;
        let view: Value = serde_json::from_str(&view).unwrap();
        let message = &view["pipelines"][0]["exporters"][0]["last_error"]["message"];
        message.as_str().map(String::from).ok_or("no last error")
    });
    assert_contains(&message, &["401"]);
    assert!(json_lines(&process).iter().all(|line| line["level"] == "error"));
}

#[test]
fn a_name_in_the_config_cannot_forge_a_line_or_steer_the_terminal() {
    let name = r#""a\u001b[2J\nFORGED""#;
    let gpupipe = Gpupipe::run(&format!(
        "[receivers.{name}]\n{REMOTE_WRITE_IN}\n[exporters.out]\ntype = 'file'\n\
         [processors.{name}]\ntype = 'relabel'\nrules = []\n\
         [pipelines.main]\nreceivers = [{name}]\nexporters = ['out']"
    ));
    let log = gpupipe.process.log();
    assert!(log.matches("FORGED").count() >= 2, "{log}");
    assert!(!log.contains('\x1b') && !log.contains("\nFORGED"), "{log}");
}

#[test]
fn a_terminal_gets_colour_unless_told_otherwise() {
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
    let plain = shown(&[("NO_COLOR", "1")]);
    assert!(plain.contains("Z  WARN processor") && !plain.contains('\x1b'), "{plain}");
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
