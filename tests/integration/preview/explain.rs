//! Tests `gpupipe explain`, which follows one series through a config.

use super::{Folder, Outcome, squeezed};
use crate::support::assert_contains;

fn explain(config: &str, series: &str) -> Outcome {
    Folder::with(&[("c", config)]).run(&["explain", "-c", "c", series], b"")
}

/// Asserts that `gpupipe explain` succeeds for `series`, and that it prints `parts` in this order.
#[track_caller]
fn assert_explains(config: &str, series: &str, parts: &[&str]) {
    let Outcome { code, out, err } = explain(config, series);
    assert_eq!((code, &*err), (Some(0), ""));
    let text = squeezed(&out);
    let mut rest = text.as_str();
    for part in parts {
        let Some((_, after)) = rest.split_once(part) else {
            panic!("{part:?} is not in its place in:\n{out}");
        };
        rest = after;
    }
}

#[test]
fn what_comes_out_of_one_processor_feeds_the_next() {
    let config = "[processors.gpu_normalize]\n[processors.gpu_accounting]\n[processors.gpu_diagnose]\n\
        [processors.site]\ntype = 'relabel'\nrules = [{ target_label = 'site', replacement = 'eu' }]\n\
        [processors.aggregate]\nrules = [{ match = 'gpu_kernel_active_ratio', by = ['site'], outputs = ['max'] }]\n\
        [processors.gpu_dialect]\nto = 'dcgm'";
    assert_explains(
        config,
        r#"DCGM_FI_DEV_GPU_UTIL{gpu="0",UUID="GPU-1",Hostname="n",namespace="ml",pod="p"} 57 1700000000000"#,
        &[
            "1. gpu_normalize",
            "gpu_kernel_active_ratio, at 0.01 × its value",
            "move to gpu_allocation_ratio",
            r#"becomes gpu_kernel_active_ratio{gpu="0",gpu_uuid="GPU-1",node="n"} 0.57"#,
            "produces gpu_allocation_ratio{",
            "2. gpu_accounting it is read for its card's gpu_usage_* counters",
            "unchanged",
            "3. gpu_diagnose it is read for its device's gpu_verdict",
            "4. site (relabel)",
            r#"node="n",site="eu"} 0.57"#,
            "5. aggregate",
            r#"produces gpu_kernel_active_ratio:max{site="eu"} 0.57"#,
            "6. gpu_dialect it takes the dialect's name",
            "Result: DCGM_FI_DEV_GPU_UTIL{",
            r#"pod="p",site="eu"} 57"#,
        ],
    );
}

#[test]
fn a_drop_has_its_reason_in_each_pipeline() {
    let config = "[processors.gpu_normalize]\n\
        [processors.relabel]\nrules = [{ action = 'drop', source_labels = ['a'], regex = 'b' }]\n\
        [processors.aggregate]\nkeep_input = false\nrules = [{ match = 'x', outputs = ['max'] }]\n\
        [pipelines.one]\nprocessors = ['relabel', 'gpu_normalize']\n\
        [pipelines.two]\nprocessors = ['gpu_normalize', 'aggregate']";
    assert_explains(
        config,
        r#"x{a="b"}"#,
        &[
            "Pipeline `one`",
            "dropped reason: ",
            "2. gpu_normalize The series does not get this far.",
            "Result: the series does not go out.",
            "Pipeline `two`",
            "not a line of dcgm-exporter",
            "dropped reason: aggregated",
            "goes into x:max 1",
            "Result: x:max 1",
        ],
    );
    let blank = r#"DCGM_FI_DEV_GPU_TEMP{gpu="0",UUID="GPU-1"} 2147483634"#;
    assert_explains(
        "[processors.gpu_normalize]",
        blank,
        &["dropped reason: blank", "does not go out"],
    );
}

#[test]
fn a_series_is_written_as_in_a_query_or_on_a_page() {
    for (series, shown) in [
        ("up", "up 1"),
        (" up 0.5 ", "up 0.5"),
        (r#"x{ b = "2", a="}\" 1.5=", } -3"#, r#"x{a="}\" 1.5=",b="2"} -3"#),
        (r#"{__name__="x"}"#, "x 1"),
        (r#"hw.power{host.name="a.b"}"#, r#"hw.power{host.name="a.b"} 1"#),
        ("hw.power 2.5", "hw.power 2.5"),
        ("x{a=\"\x1b[2J\"}", r#"x{a="\u001b[2J"} 1"#),
    ] {
        assert_explains("", series, &[&format!("Result: {shown}")]);
    }
}

#[test]
fn a_bad_series_is_bad_usage() {
    for (series, cause) in [
        ("x{a=b}", "a label's value has no quotes"),
        (r#"x{a=~"b"}"#, "it is a selector"),
        (r#"{a="b"}"#, "the metric has no name"),
        (r#"x{a="b""#, "a brace is not closed"),
        ("", "it is empty"),
        ("a 1\nb 2", "it has several lines"),
    ] {
        let outcome = explain("", series);
        assert_eq!((outcome.code, &*outcome.out), (Some(2), ""), "{series}");
        assert_contains(&outcome.err, &[cause, r#"write it as 'name{label="value""#]);
    }
}
