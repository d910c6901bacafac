//! Tests of `examples/custom.rs`, a program that adds components using only the public API.

use std::process::Command;

use crate::support::process::{Gpupipe, Process};
use crate::support::sample::parse_page;
use crate::support::{assert_contains, becomes, files_in, needs};

#[test]
fn a_program_with_components_of_its_own_has_them_and_all_the_rest() {
    let Some(example) = needs::example() else { return };
    let config = files_in("examples", ".toml").remove(0).1;
    let start = |arguments: &[&str], config: &str| {
        let mut command = Command::new(&example);
        command.envs([("GPUPIPE_ADMIN", "127.0.0.1:0"), ("GPUPIPE_LISTEN", "127.0.0.1:0")]);
        let files = [("c.toml", config), ("coolant.txt", "r1 30\nr2 31\nr3 -127\n")];
        Process::start(command.args(arguments).args(["-c", "c.toml"]), &files)
    };
    let custom = Gpupipe::once_ready(start(&["run"], &config));
    let racks =
        || ["r1", "r2", "r3"].map(|rack| parse_page(&custom.page()).sum(&format!("rack={rack}")));
    becomes(racks, [30.0, 29.5, 0.0]);
    assert!(custom.self_metric("gpupipe_points_dropped_total reason=filtered") >= 1.0);
    custom.process.write("coolant.txt", "r1 warm");
    becomes(racks, [0.0; 3]);
    assert!(custom.self_metric("gpupipe_read_failures_total") >= 1.0);
    assert_contains(&custom.process.log(), &["receiver{component=\"coolant\"}: invalid float"]);
    custom.process.write("coolant.txt", "r1 20");
    becomes(racks, [20.0, 0.0, 0.0]);
    // Simulate a read that hangs: opening a pipe with no writer never returns.
    assert!(Command::new("mkfifo").arg(custom.process.path("pipe")).status().unwrap().success());
    std::fs::rename(custom.process.path("pipe"), custom.process.path("coolant.txt")).unwrap();
    becomes(racks, [0.0; 3]);
    custom.assert_drained();

    let mut explain = start(&["explain", "rack_coolant_celsius{rack=\"r2\"}"], &config);
    assert_eq!(explain.exit_code(), Some(0));
    assert_contains(&explain.read("stdout"), &["its plan is -1.5"]);
    for (from, to, error) in [
        ("offsets", "ofsets", "did you mean `offsets`?"),
        ("seconds = 1", "seconds = 0", "out of range"),
    ] {
        let mut check = start(&["check"], &config.replace(from, to));
        assert_eq!(check.exit_code(), Some(2));
        assert_contains(&check.log(), &[error]);
    }
}
