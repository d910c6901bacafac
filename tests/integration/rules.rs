//! Tests the Prometheus alert rules against the cases in `tests/rules`.

use std::process::Command;

use crate::support::{assert_contains, files_in, in_repository, needs};

#[test]
fn the_rules_fire_and_stay_silent_when_they_should() {
    let Some(promtool) = needs::program("promtool") else { return };
    for (name, rules) in files_in("deploy/prometheus", ".yml") {
        let cases = in_repository("tests/rules").join(name);
        let ran = Command::new(&promtool).args(["test", "rules"]).arg(&cases).output().unwrap();
        assert!(ran.status.success(), "{}", String::from_utf8_lossy(&ran.stderr));
        let cases = std::fs::read_to_string(cases).unwrap();
        for alert in rules.lines().filter_map(|line| line.trim().strip_prefix("- alert: ")) {
            assert_contains(&cases, &[&format!("alertname=\"{alert}\"")]);
        }
    }
}
