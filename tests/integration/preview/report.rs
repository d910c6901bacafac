//! Tests the contents of the report that `gpupipe preview` prints.

use serde_json::{Value, json};

use super::{Folder, START, node, row, squeezed, wrapped};
use crate::support::{assert_contains, needs};

const NORMALIZE: &str = "[processors.gpu_normalize]\n";

/// The config of a `relabel` processor that drops each series whose `label` matches `pattern`.
fn dropping(label: &str, pattern: &str) -> String {
    format!(
        "[processors.relabel]\nrules = [{{ action = 'drop', source_labels = ['{label}'], regex = '{pattern}' }}]\n"
    )
}

#[test]
fn it_shows_series_tenants_labels_and_double_counting() {
    let folder = Folder::with(&[("page", &node("n1", 0, 5)), ("none", "")]);
    let after = folder.printed("page").len();
    assert_contains(
        &squeezed(&folder.text("page")),
        &[
            "1 page of 1 node with 8 cards",
            &format!("55 before, {after} after"),
            "power sums to 4,250 W; the cards draw 3,050 W",
            "repeated for each pod",
            "DCGM_FI_DEV_POWER_USAGE 4,250 W 3,050 W now counted once",
            "DCGM_FI_DEV_POWER_USAGE → gpu_power_watts 11 8 -27%",
            "research 35 7 -80%",
            "serving 20 4 -80%",
            "pod 11 55 15",
            "UUID, gpu 8 55 0",
        ],
    );
    let report = folder.json("-c none page");
    assert_eq!(report["totals"], json!([]));
    let power = &report["double_counting"][0];
    assert_eq!((&power["sum"], &power["actual"]), (&json!(4250.0), &json!(3050.0)));
    assert_contains(&folder.text("-c none page"), &["Put gpu_normalize first"]);
}

#[test]
fn it_finds_the_copies_on_a_real_mig_page() {
    let Some(pages) = needs::data("data/dcgm-exporter") else { return };
    let report = |name: &str| {
        let page = std::fs::read(pages.join(name)).unwrap();
        Folder::with(&[]).run(&["preview", "-"], &page).out
    };
    let mig = report("a100-mig-4-instances-r520.prom");
    assert_contains(&mig, &["power sums to 437.4 W; the cards draw 112.3 W", "each MIG instance"]);
    assert!(!mig.contains("memory used sums"), "each instance has memory of its own:\n{mig}");
    for name in ["h100x8-pod-labels-r580-excerpt.prom", "sentinel-2.0-excerpt.prom", "l4-r580.prom"]
    {
        let text = squeezed(&report(name));
        assert!(!text.contains("Double counting") && text.contains("changes None."), "{text}");
    }
}

#[test]
fn a_tenant_is_named_by_the_config_or_by_its_namespace() {
    let page = "a{namespace=\"monitoring\",exported_namespace=\"ml\",team=\"x\"} 1\nb{namespace=\"web\"} 1\n";
    let config = "[processors.budget]\ntenant_label = 'team'\nmax_series_per_tenant = 100";
    let folder = Folder::with(&[("page", page), ("c", config)]);
    let share = |name| json!({"name": name, "before": 1, "after": 1});
    assert_eq!(folder.json("page")["tenants"], json!([share("ml"), share("web")]));
    assert_eq!(folder.json("-c c page")["tenants"], json!([share(""), share("x")]));
}

#[test]
fn totals_are_followed_across_names_and_units() {
    let lose_a_card = NORMALIZE.to_owned() + &dropping("gpu", "7");
    let there_and_back = NORMALIZE.to_owned() + "[processors.gpu_dialect]\nto = 'otel'";
    let folder = Folder::with(&[
        ("c", &lose_a_card),
        ("otel", &there_and_back),
        ("first", &node("n1", 0, 900_000)),
        ("second", &node("n1", 0, 906_000)),
    ]);
    let totals = &folder.json("-c c first second")["totals"];
    assert_eq!(
        *totals,
        json!([
            {"metric": "DCGM_FI_DEV_POWER_USAGE", "becomes": "gpu_power_watts", "unit": "watts",
             "counter": false, "before": 4250.0, "after": 2800.0, "corrected": false},
            {"metric": "DCGM_FI_DEV_TOTAL_ENERGY_CONSUMPTION", "becomes": "gpu_energy_joules_total",
             "unit": "joules", "counter": true, "before": 66_000.0, "after": 42_000.0, "corrected": false},
        ])
    );
    let totals = &folder.json("-c otel first second")["totals"];
    for name in ["hw.power", "hw.energy"] {
        assert_eq!(row(totals, "becomes", name)["corrected"], true);
    }
    assert_eq!(
        folder.json("-c c first")["totals"].as_array().unwrap().len(),
        1,
        "one page has no increase"
    );
}

#[test]
fn a_rollup_keeps_a_total_and_no_nan_spoils_it() {
    let page = "q{a=\"1\"} 2\nq{a=\"2\"} NaN\nq{a=\"3\"} +Inf\nq{a=\"4\"} 5\nq{a=\"5\"} -Inf\n";
    let config =
        "[processors.aggregate]\nkeep_input = false\nrules = [{ match = 'q', outputs = ['sum'] }]";
    let folder = Folder::with(&[("page", page), ("c", config), ("d", &dropping("a", "4"))]);
    assert_eq!(folder.printed("-c c page"), ["q:sum 7"]);
    assert_eq!(folder.json("-c c page")["totals"], json!([]));
    assert_contains(&squeezed(&folder.text("-c d page")), &["q 7 2"]);
}

#[test]
fn collisions_are_shown_by_metric() {
    let config = "[processors.relabel]\nrules = [{ action = 'labeldrop', regex = 'pod' }]";
    let folder = Folder::with(&[
        ("c", config),
        ("page", "a{pod=\"1\"} 1\na{pod=\"2\"} 2\nb{pod=\"1\"} 1\n"),
    ]);
    let collisions = &folder.json("-c c page")["collisions"];
    assert_eq!((collisions.as_array().unwrap().len(), &collisions[0]["metric"]), (1, &json!("a")));
    assert_contains(&folder.text("-c c page"), &["use `aggregate` with `without`"]);
    assert_eq!(folder.json("page")["collisions"], json!([]));
}

#[test]
fn a_small_metric_that_changes_is_among_the_rows() {
    let page: String = (0..200).map(|nth| format!("m{}{{n=\"{nth}\"}} 1\n", nth % 50)).collect();
    let folder =
        Folder::with(&[("page", &(page + "small 0\n")), ("c", &dropping("__name__", "small"))]);
    assert_contains(
        &squeezed(&folder.text("-c c page")),
        &["small 1 0 gone", "… and 31 more 124 124"],
    );
}

#[test]
fn a_histogram_costs_what_prometheus_would_store() {
    let point = json!({"timeUnixNano": (START * 1_000_000).to_string(), "count": "3", "sum": 4,
                       "explicitBounds": [1, 2], "bucketCounts": ["1", "1", "1"]});
    let metric =
        json!({"name": "wait", "histogram": {"aggregationTemporality": 2, "dataPoints": [point]}});
    let folder = Folder::with(&[("h.json", &wrapped(metric).to_string())]);
    assert_eq!(folder.json("h.json")["series"], json!({"before": 5, "after": 5}));
    assert_eq!(folder.printed("h.json").len(), 5);
    assert_eq!(folder.preview("--max-series 5 h.json").code, Some(0));
    for format in ["--json", "--print", "--fleet 2"] {
        let outcome = folder.preview(&format!("{format} --max-series 4 h.json"));
        assert_eq!((outcome.code, outcome.out.is_empty()), (Some(1), false));
        assert_contains(&outcome.err, &["has 5 series, and --max-series allows 4"]);
    }
}

#[test]
fn a_fleet_multiplies_what_belongs_to_a_node() {
    let rollup = "[processors.aggregate]\nrules = [{ match = 'DCGM_FI_DEV_GPU_TEMP', by = ['modelName'], outputs = ['max'] }]";
    let budget = "[processors.budget]\ntenant_label = 'namespace'\nmax_series_per_tenant = 1000\ntenants = { serving = 100 }\n";
    let folder = Folder::with(&[
        ("a", &node("n1", 0, 5)),
        ("b", &node("n2", 0, 5)),
        ("rollup", rollup),
        ("budget", budget),
        ("total", "[processors.budget]\nmax_series = 500\nprotect_health = false"),
    ]);
    let report = folder.json("-c rollup --fleet 100 --churn 0.5 a b");
    let rollups = report["series"]["after"].as_u64().unwrap() - 110;
    assert_eq!(report["fleet"]["live_series"], json!({"before": 5500, "after": 5500 + rollups}));
    assert_eq!(report["fleet"]["new_series_per_hour"]["before"], 2750);
    assert_eq!(report["fleet"]["memory_bytes"]["before"], (5500 + 2 * 2750) * 3000);

    let fleet = &folder.json("--fleet 100 --churn 1 --bytes-per-series 1KiB a")["fleet"];
    assert_eq!(fleet["new_series_per_hour"], json!({"before": 5500, "after": 1100}));
    assert_eq!(fleet["memory_bytes"]["before"], 3 * 5500 * 1024);

    // The 1,100 series of XID errors report GPU health, so the budget keeps them in addition to the
    // tenants' limits.
    let fleet = &folder.json("-c budget --fleet 100 a")["fleet"];
    assert_eq!(
        (&fleet["live_series"]["after"], &fleet["limited"]),
        (&json!(1000 + 100 + 1100), &json!(true))
    );
    assert_eq!(folder.json("-c total --fleet 100 a")["fleet"]["live_series"]["after"], 500);
    assert_contains(
        &squeezed(&folder.text("-c total --fleet 100 a")),
        &[
            "A fleet of 100 nodes",
            "backend memory 16.5 MB 1.5 MB",
            "This is a projection from 1 node",
            "limits are reached",
        ],
    );
}

#[test]
fn suggestions_pass_check_and_save_what_they_claim() {
    let mut page = node("n1", 0, 5);
    for nth in 0..40 {
        page += &format!("queue_depth{{model=\"m{}\",request=\"{nth}\"}} 1\n", nth % 2);
        page += &format!("requests_total{{model=\"m{}\",request=\"{nth}\"}} 1\n", nth % 2);
        page += &format!("gpu_xid_errors_total{{xid=\"{nth}\"}} 0\nup{{job=\"{nth}\"}} 1\n");
    }
    let folder = Folder::with(&[("page", &page)]);
    let health = |config: &str| {
        let is_health =
            |line: &String| line.starts_with("up{") || line.to_lowercase().contains("xid");
        folder.printed(&format!("-c {config} page")).into_iter().filter(is_health).count()
    };
    for config in ["", NORMALIZE] {
        folder.write("c", config);
        let report = folder.json("-c c page");
        let suggestions = report["suggestions"].as_array().unwrap();
        assert_eq!(suggestions.len(), 3);
        assert_eq!(suggestions[0]["text"], "Roll up over `request`");
        let mut text = config.to_owned();
        let mut series = report["series"]["after"].as_u64().unwrap();
        for suggestion in suggestions {
            let toml = suggestion["toml"].as_str().unwrap();
            assert_contains(&squeezed(&folder.text("-c c page")), &[&squeezed(toml)]);
            text += toml;
            series -= suggestion["saves"].as_u64().unwrap();
            folder.write("more", &text);
            let report = folder.json("-c more page");
            assert_eq!(
                (&report["series"]["after"], &report["collisions"]),
                (&json!(series), &json!([])),
                "{text}"
            );
            assert_eq!(health("more"), health("c"));

            let names = &report["processors"];
            let rest = "[receivers.simulator]\n[exporters.file]\n[pipelines.main]\nreceivers = ['simulator']\nexporters = ['file']";
            folder.write("full", format!("{text}{rest}\nprocessors = {names}"));
            let check = folder.run(&["check", "-c", "full"], b"");
            assert_eq!((check.code, &*check.err), (Some(0), ""));
        }
    }
}

#[test]
fn the_report_stays_short_narrow_and_harmless() {
    let line = |nth: u32| {
        let long = "x".repeat(150);
        format!(
            "m{}_{long}{{namespace=\"\x1b[2J\u{9b}{nth}{long}\",k{}=\"{nth}\"}} {nth}\n",
            nth % 300,
            nth % 40
        )
    };
    let page: String = (0..3000).map(line).collect();
    let folder =
        Folder::with(&[("page", &(page + "bad\x1b[2J 1\n")), ("c", &dropping("k1", ".+"))]);
    let outcome = folder.preview("-c c --fleet 4000000000 --churn 3600 page");
    let report = outcome.out.split("Rules that would save most").next().unwrap();
    assert!(report.lines().count() < 100, "{report}");
    assert!(report.lines().all(|line| line.chars().count() <= 100), "{report}");
    assert_contains(report, &["\\u001b[2J", "… and 280 more"]);
    let json = folder.text("--json page");
    for text in [&outcome.out, &outcome.err, &json] {
        assert!(!text.contains(|c: char| c.is_control() && c != '\n'));
    }
    let json: Value = serde_json::from_str(&json).unwrap();
    assert!(json["tenants"][0]["name"].as_str().unwrap().starts_with("\x1b[2J\u{9b}"));
}
