//! Tests how the `prometheus` and `remote_write` exporters translate OTLP, and the served page.

use std::process::Command;

use crate::support::backend::{OTLP_IN, REMOTE_WRITE_IN, relay};
use crate::support::otlp::{JSON, every_type_json};
use crate::support::peers::Prometheus;
use crate::support::process::Gpupipe;
use crate::support::sample::{STALE, Sample};
use crate::support::{assert_contains, becomes, needs, now_millis, post, prompb};

const PAGE_OUT: &str = "[exporters.out]\ntype = 'prometheus'\nlisten = '127.0.0.1:0'\n";

const EVERY_TYPE: &str = r#"# HELP hw_energy_joules_total Energy.
# TYPE hw_energy_joules_total counter
hw_energy_joules_total{host_name="n1",job="trainer"} 9007199254740992
# HELP hw_power_watts Power.
# TYPE hw_power_watts gauge
hw_power_watts{gpu="3",host_name="n1",job="trainer",mig="false",raw="aGk=",tags="[0.5]"} 409.692
# HELP load_duration_seconds Loads.
# TYPE load_duration_seconds summary
load_duration_seconds{host_name="n1",job="trainer",quantile="0.5"} 2
load_duration_seconds{host_name="n1",job="trainer",quantile="1"} 5
load_duration_seconds_sum{host_name="n1",job="trainer"} 10
load_duration_seconds_count{host_name="n1",job="trainer"} 4
# HELP step_duration_seconds Steps.
# TYPE step_duration_seconds histogram
step_duration_seconds_bucket{host_name="n1",job="trainer",le="0.5"} 1
step_duration_seconds_bucket{host_name="n1",job="trainer",le="10"} 4
step_duration_seconds_bucket{host_name="n1",job="trainer",le="+Inf"} 6
step_duration_seconds_sum{host_name="n1",job="trainer"} 21.5
step_duration_seconds_count{host_name="n1",job="trainer"} 6
"#;

/// Starts a gpupipe with `exporter`, and sends it one OTLP metric of each type.
fn fed_with_every_type(exporter: &str) -> Gpupipe {
    let gpupipe = Gpupipe::run(&relay(OTLP_IN, exporter));
    assert_eq!(
        post(&gpupipe.otlp_http_url(), &JSON, every_type_json(now_millis()).as_bytes()).0,
        200
    );
    gpupipe.assert_drained();
    assert_eq!(gpupipe.self_metric("gpupipe_points_dropped_total reason=unsupported"), 1.0);
    gpupipe
}

#[test]
fn the_page_translates_otlp_and_passes_promtools_lint() {
    let gpupipe = fed_with_every_type(PAGE_OUT);
    assert_eq!(gpupipe.page(), EVERY_TYPE);

    let Some(promtool) = needs::program("promtool") else { return };
    for page in [gpupipe.page(), crate::support::get(&format!("{}/metrics", gpupipe.admin)).1] {
        std::fs::write(gpupipe.process.path("page"), page).unwrap();
        let page = std::fs::File::open(gpupipe.process.path("page")).unwrap();
        let lint = Command::new(&promtool).args(["check", "metrics"]).stdin(page).output().unwrap();
        assert!(lint.status.success(), "{}", String::from_utf8_lossy(&lint.stderr));
    }
}

#[test]
fn remote_write_stores_the_same_series_in_prometheus() {
    let Some(prometheus) = Prometheus::start("") else { return };
    fed_with_every_type(&format!(
        "[exporters.out]\ntype = 'remote_write'\nurl = '{}/api/v1/write'",
        prometheus.url
    ));
    assert_eq!(
        prometheus.query("{job='trainer'}"),
        crate::support::sample::parse_page(EVERY_TYPE).current("")
    );
}

#[test]
fn translation_follows_the_options() {
    let options = "suffixes = false\nscope_labels = true\nresource_attributes = 'target_info'";
    let page = fed_with_every_type(&format!("{PAGE_OUT}{options}")).page();
    assert_contains(
        &page,
        &[
            "\nhw_energy{job=\"trainer\",otel_scope_name=\"probe\",otel_scope_version=\"2\"} 9",
            "\ntarget_info{host_name=\"n1\",job=\"trainer\"} 1\n",
        ],
    );
}

#[test]
fn the_page_has_each_live_series_newest_value() {
    let gpupipe = Gpupipe::run(&relay(REMOTE_WRITE_IN, &format!("{PAGE_OUT}expire_after = '5s'")));
    let samples = [("a", 2, 2.0), ("a", 1, 1.0), ("b", 1, 1.0), ("b", 2, STALE)];
    let samples = samples.map(|(series, millis, value)| Sample::new(series, millis, value));
    assert_eq!(prompb::write(&gpupipe.remote_write_url(), &samples), 204);
    assert_eq!(gpupipe.page(), "# TYPE a untyped\na 2\n");
    becomes(|| gpupipe.page(), "");
}
