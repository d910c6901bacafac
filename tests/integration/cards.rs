//! Tests the `gpu_accounting` and `gpu_diagnose` processors, by running `gpupipe preview` on ten
//! minutes of scrapes of one page.

use std::process::Command;

use crate::support::assert_contains;

/// The standard output and error of `preview` on 41 scrapes of `page`. `accounting` and `diagnose`
/// are the keys of those processors.
fn preview(page: &str, accounting: &str, diagnose: &str, flags: &[&str]) -> (String, String) {
    let folder = tempfile::tempdir().unwrap();
    let config = format!(
        "[processors.gpu_normalize]\n[processors.gpu_accounting]\n{accounting}\n\
         [processors.gpu_diagnose]\n{diagnose}\n"
    );
    std::fs::write(folder.path().join("c.toml"), config).unwrap();
    std::fs::write(folder.path().join("page.prom"), page).unwrap();
    let output = Command::new(env!("CARGO_BIN_EXE_gpupipe"))
        .current_dir(folder.path())
        .args(["preview", "-c", "c.toml"])
        .args(flags)
        .args(["page.prom"; 41])
        .output()
        .unwrap();
    let stderr = String::from_utf8(output.stderr).unwrap();
    assert!(output.status.success(), "{stderr}");
    (String::from_utf8(output.stdout).unwrap(), stderr)
}

#[test]
fn a_threshold_that_one_processor_sets_applies_to_the_bill_and_the_verdict() {
    let page = "DCGM_FI_DEV_GPU_UTIL{gpu=\"0\",Hostname=\"a\",namespace=\"red\",pod=\"p\"} 10\n";
    let high = "idle_below = 0.2";
    let apart = format!(
        "{high}\n[pipelines]\nmain.processors = ['gpu_normalize', 'gpu_accounting']\n\
         other.processors = ['gpu_diagnose']"
    );
    for (accounting, diagnose, is_billed_idle, has_idle_verdict) in [
        ("", "", false, false),
        (high, "", true, true),
        ("", high, true, true),
        (high, "idle_below = 0.05", true, false),
        ("", &apart, false, false),
    ] {
        let (samples, _) = preview(page, accounting, diagnose, &["--print"]);
        let found = ["state=\"idle\"", "verdict=\"idle\""].map(|label| samples.contains(label));
        assert_eq!(found, [is_billed_idle, has_idle_verdict], "{accounting} | {diagnose}");
        assert_eq!(samples.contains("state=\"busy\""), !is_billed_idle);
    }
}

#[test]
fn the_report_and_the_log_say_why_a_series_is_on_no_card() {
    let (report, log) = preview("DCGM_FI_DEV_GPU_UTIL{Hostname=\"a\"} 80\n", "", "", &[]);
    assert_contains(&report, &["cannot be placed on a card", "`UUID`"]);
    assert_contains(&log, &["cannot be placed on a card", "DCGM_FI_DEV_GPU_UTIL"]);
}
