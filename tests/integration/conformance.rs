//! Runs the public conformance files of OpenMetrics and OTLP through gpupipe.

use std::collections::BTreeMap;

use crate::support::backend::{Backend, OTLP_IN, relay};
use crate::support::otlp::{JSON, flatten};
use crate::support::peers::{Collector, Prometheus};
use crate::support::process::Gpupipe;
use crate::support::sample::Labels;
use crate::support::{becomes, needs, post};

const OPENMETRICS: &[(&str, &str)] =
    &[("content-type", "application/openmetrics-text; version=1.0.0; charset=utf-8")];

/// Serves the OpenMetrics parser cases that are valid, or those that are invalid. Returns each
/// case's name and input.
fn serve_cases(server: &Backend, valid: bool) -> Option<BTreeMap<String, String>> {
    let text =
        std::fs::read_to_string(needs::data("conformance/openmetrics-parser.jsonl")?).unwrap();
    let cases = text.lines().map(|line| serde_json::from_str::<serde_json::Value>(line).unwrap());
    let serve = |case: serde_json::Value| {
        let [name, input] = ["name", "input"].map(|key| case[key].as_str().unwrap().to_owned());
        server.serve(&format!("/{name}"), OPENMETRICS, &input);
        (name, input)
    };
    let cases: BTreeMap<_, _> =
        cases.filter(|case| case["should_parse"] == valid).map(serve).collect();
    assert!(cases.len() > 30);
    Some(cases)
}

/// Starts a gpupipe that scrapes each case once, and waits until the results are delivered.
fn scrape(server: &Backend, cases: &BTreeMap<String, String>) -> Gpupipe {
    let targets: Vec<_> = cases.keys().map(|name| format!("{}/{name}", server.url)).collect();
    let receiver = format!("type = 'scrape'\ninterval = '1h'\ntargets = {targets:?}");
    let gpupipe = Gpupipe::run(&relay(&receiver, &server.remote_write()));
    becomes(|| server.samples().select("up").count(), cases.len());
    gpupipe.assert_drained();
    gpupipe
}

fn sample_lines(input: &str) -> impl Iterator<Item = &str> {
    input.lines().filter(|line| !line.starts_with('#'))
}

/// Whether a sample line has an explicit timestamp.
fn has_time(line: &str) -> bool {
    let has_labels = line.split(' ').next().unwrap().contains('{');
    let (_, reading) = line.split_once(if has_labels { "} " } else { " " }).unwrap();
    reading.split(" # ").next().unwrap().contains(' ')
}

#[test]
fn every_valid_openmetrics_case_parses() {
    let server = Backend::start();
    let Some(cases) = serve_cases(&server, true) else { return };
    let gpupipe = scrape(&server, &cases);

    assert_eq!(server.samples().history("up"), "1");
    assert_eq!(gpupipe.self_metric("gpupipe_points_dropped_total reason=malformed"), 0.0);
    let lines = cases.values().flat_map(|input| sample_lines(input)).count();
    assert_eq!(
        gpupipe.self_metric("gpupipe_points_received_total") as usize,
        lines + 5 * cases.len()
    );
}

#[test]
fn valid_openmetrics_cases_give_the_samples_that_prometheus_stores() {
    let server = Backend::start();
    let Some(mut cases) = serve_cases(&server, true) else { return };
    // Leave out the cases with timestamps: those are from 1970, which Prometheus refuses to store.
    cases.retain(|_, input| !sample_lines(input).any(has_time));
    let address = &server.url["http://".len()..];
    let target = |name| {
        format!(
            "{{targets: ['{address}'], labels: {{__metrics_path__: /{name}, instance: '{address}/{name}'}}}}"
        )
    };
    let targets = cases.keys().map(target).collect::<Vec<_>>().join(", ");
    let config = format!(
        "scrape_configs: [{{job_name: in, scrape_interval: 1s, static_configs: [{targets}]}}]"
    );
    let Some(oracle) = Prometheus::start(&config) else { return };
    let _gpupipe = scrape(&server, &cases);
    becomes(|| oracle.values("sum(up)"), [cases.len() as f64]);

    let comparable = |series: BTreeMap<Labels, f64>| -> Vec<_> {
        let from_page =
            series.into_iter().filter(|(labels, _)| !labels["__name__"].starts_with("scrape_"));
        from_page.map(|(labels, value)| (labels, value.to_string())).collect()
    };
    let expected = comparable(oracle.query("{job='in'}"));
    assert!(expected.len() > 2 * cases.len() && cases.len() > 20);
    assert_eq!(comparable(server.samples().current("")), expected);
}

#[test]
fn invalid_openmetrics_cases_are_survived_and_accounted_for() {
    let server = Backend::start();
    let Some(cases) = serve_cases(&server, false) else { return };
    assert!(
        scrape(&server, &cases).self_metric("gpupipe_points_dropped_total reason=malformed") > 0.0
    );
}

#[test]
fn the_otlp_json_example_reads_as_it_does_in_the_collector() {
    let ours = Backend::start();
    let theirs = Backend::start();
    let Some(example) = needs::data("conformance/otlp-metrics-example.json") else { return };
    let example = std::fs::read(example).unwrap();
    let gpupipe = Gpupipe::run(&relay(OTLP_IN, &ours.otlp()));
    assert_eq!(post(&gpupipe.otlp_http_url(), &JSON, &example), (200, b"{}".into()));
    becomes(|| flatten(&ours.export()).len(), 4);

    // Send both the example and gpupipe's output through a Collector before comparing, because the
    // Collector writes absent parts of a point as empty ones.
    let Some(collector) = Collector::forwarding_to(&theirs.url) else { return };
    let url = format!("{}/v1/metrics", collector.http);
    assert_eq!(post(&url, &JSON, &example).0, 200);
    let expected = flatten(&theirs.export());
    theirs.clear();
    crate::support::otlp::send_http(&url, &ours.export());
    assert_eq!(flatten(&theirs.export()), expected);
}
