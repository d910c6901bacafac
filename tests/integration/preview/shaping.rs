//! Tests what `preview` and `explain` say about folding, merged series and rollups of counters.

use serde_json::json;

use super::{Folder, START, row, squeezed};
use crate::support::assert_contains;

const BUDGET: &str =
    "[processors.budget]\ntenant_label = 'namespace'\nmax_series_per_tenant = 20\n";
const PAGES: &str = "p0 p1 p2";

/// A folder with `config` and three scrapes, `p0` to `p2`. The tenant `loud` has 100 series, half
/// of which are increasing counters, and the tenant `quiet` has one series.
fn flood(config: &str) -> Folder {
    let folder = Folder::with(&[("c", config)]);
    for scrape in 0..3 {
        let lines = |id| {
            let labels = format!("{{namespace=\"loud\",id=\"{id}\"}}");
            format!("depth{labels} {id}\nrequests_total{labels} {}\n", 1000 + scrape * id)
        };
        let page: String = (0..50).map(lines).collect();
        folder.write(&format!("p{scrape}"), page + "depth{namespace=\"quiet\"} 1\n");
    }
    folder
}

#[test]
fn folding_changes_no_total_and_names_the_label_to_blame() {
    let folder = flood(BUDGET);
    for pages in ["p0", PAGES] {
        let report = folder.json(&format!("-c c {pages}"));
        assert_eq!(report["totals"], json!([]));
        assert!(row(&report["tenants"], "name", "loud")["after"].as_u64().unwrap() <= 20);
        assert_eq!(row(&report["overflow"], "tenant", "loud")["label"], "id");
    }
    assert_contains(
        &squeezed(&folder.text("-c c p0")),
        &["Over budget", "budget folded", "not lost"],
    );

    let dropping = flood(&format!("{BUDGET}overflow = 'drop'")).json(&format!("-c c {PAGES}"));
    assert_eq!(row(&dropping["totals"], "metric", "requests_total")["before"], 2450.0);
}

#[test]
fn a_budget_that_only_reports_limits_nothing() {
    let report = flood(&format!("{BUDGET}overflow = 'report'")).json("-c c --fleet 10 p0");
    assert_eq!(report["series"], json!({"before": 101, "after": 101}));
    assert_eq!(report["fleet"]["live_series"]["after"], 1010);
    assert_eq!(row(&report["overflow"], "metric", "depth")["tenant"], "loud");
}

#[test]
fn a_suggested_rollup_of_a_counter_keeps_its_increase() {
    let folder = flood("");
    let suggestion = &folder.json(&format!("-c c {PAGES}"))["suggestions"][0];
    let toml = suggestion["toml"].as_str().unwrap();
    assert_contains(toml, &[r#"match = "requests_total", outputs = ["total"]"#]);
    folder.write("c", toml);
    let report = folder.json(&format!("-c c {PAGES}"));
    assert_eq!(report["series"]["after"], 101 - suggestion["saves"].as_u64().unwrap());
    assert_eq!(report["totals"], json!([]));
}

#[test]
fn merged_series_are_collisions_that_keep_their_total() {
    let folder = flood(
        "[processors.relabel]\non_collision = 'sum'\nrules = [{ action = 'labeldrop', regex = 'id' }]",
    );
    let report = folder.json(&format!("-c c {PAGES}"));
    assert_eq!(row(&report["collisions"], "metric", "depth")["processor"], "relabel");
    assert_eq!(report["totals"], json!([]));
    let explanation = folder.run(&["explain", "-c", "c", "depth{id=\"1\"} 4"], b"").out;
    assert_contains(&squeezed(&explanation), &["rule 1", "→ becomes depth 4", "Result: depth 4"]);
}

#[test]
fn an_overflow_that_is_long_over_is_still_reported() {
    let early = (0..30).map(|id| format!("depth{{namespace=\"loud\",id=\"{id}\"}} 1 {START}\n"));
    let later = (0..30).map(|minute| format!("load 1 {}\n", START + minute * 60_000));
    let page: String = early.chain(later).collect();
    let report = Folder::with(&[("c", &format!("{BUDGET}overflow = 'report'")), ("p", &page)])
        .json("-c c p");
    assert_eq!(row(&report["overflow"], "metric", "depth")["points"], 12);
}

#[test]
fn with_no_processors_no_total_changes_however_a_series_falls_silent() {
    for end in 295..325 {
        let line = |name, second: i64| format!("{name} 1 {}\n", START + second * 1000);
        let times = (0..end).step_by(7).chain([end]);
        let page: String = [line("silent", 0)]
            .into_iter()
            .chain(times.map(|second| line("load", second)))
            .collect();
        assert_eq!(Folder::with(&[("c", ""), ("p", &page)]).json("-c c p")["totals"], json!([]));
    }
}

#[test]
fn a_fleet_multiplies_renamed_metrics_and_has_the_default_health_reserve() {
    let rename =
        "[processors.relabel]\nrules = [{ target_label = '__name__', replacement = 'new' }]";
    let budget = "[processors.budget]\nmax_series = 10";
    let folder = Folder::with(&[("r", rename), ("b", budget), ("p", "up 1\n")]);
    let after = |arguments| folder.json(arguments)["fleet"]["live_series"]["after"].clone();
    assert_eq!([after("-c r --fleet 500 p"), after("-c b --fleet 500000 p")], [500, 100_010]);
}

#[test]
fn an_ha_pair_counts_once_under_the_configs_replica_labels() {
    let rollup = "[processors.aggregate]\nrules = [{ match = 'load', outputs = ['sum'] }]\n";
    let named = format!("[service]\nadmin = '${{UNSET}}'\nreplica_labels = ['twin']\n{rollup}");
    let page = |label| format!("load{{{label}=\"a\"}} 5\nload{{{label}=\"b\"}} 5\n");
    let (usual, twins) = (page("prometheus_replica"), page("twin"));
    let folder =
        Folder::with(&[("c", rollup), ("named", &named), ("usual", &usual), ("twins", &twins)]);
    for arguments in ["-c c usual", "-c named twins"] {
        assert_eq!(folder.printed(arguments), ["load 5", "load:sum 5"]);
        let report = folder.json(arguments);
        assert_eq!(report["processors"], json!(["aggregate"]));
        assert_eq!(row(&report["dropped"], "reason", "replica")["processor"], "intake");
    }
    assert!(folder.printed("-c named usual").contains(&"load:sum 10".into()));

    let explain = |series| squeezed(&folder.run(&["explain", "-c", "named", series], b"").out);
    let merged = "intake (added by gpupipe) loses `twin`, and is merged with other replicas' copies \
                  → becomes load 1 1. aggregate";
    assert_contains(&explain("load{twin=\"a\"}"), &[merged]);
    assert!(!explain("load").contains("intake"));
}
