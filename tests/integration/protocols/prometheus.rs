//! Tests of remote write with a real Prometheus, as the backend and as the sender.

use std::collections::BTreeSet;

use opentelemetry_proto::tonic::metrics::v1::Metric;
use opentelemetry_proto::tonic::metrics::v1::metric::Data;
use serde_json::json;

use super::exporter;
use crate::support::backend::{Backend, OTLP_IN, REMOTE_WRITE_IN, relay};
use crate::support::otlp::{JSON, every_type_json, metrics};
use crate::support::peers::{Collector, Prometheus};
use crate::support::process::Gpupipe;
use crate::support::{assert_contains, becomes, now_millis, post};

const FEATURES: &str = "--enable-feature=native-histograms,exemplar-storage,metadata-wal-records";

/// Starts a gpupipe that writes to `prometheus`, sends it these OTLP/JSON requests, and waits for
/// their delivery.
fn start_and_send(prometheus: &Prometheus, keys: &str, requests: &[String]) -> Gpupipe {
    let out = exporter(&format!("{}/api/v1/write", prometheus.url), keys);
    let gpupipe = Gpupipe::run(&relay(OTLP_IN, &out));
    for request in requests {
        assert_eq!(post(&gpupipe.otlp_http_url(), &JSON, request.as_bytes()).0, 200);
    }
    gpupipe.assert_drained();
    gpupipe
}

#[test]
fn prometheus_stores_native_histograms_and_exemplars_in_either_version() {
    let only_v1 = "--web.remote-write-receiver.accepted-protobuf-messages=prometheus.WriteRequest";
    for (flags, keys) in [
        (&[FEATURES][..], "version = '2.0'"),
        (&[FEATURES, only_v1], "version = '2.0'"),
        (&[FEATURES], "metadata = true\nexemplars = true\nnative_histograms = true"),
    ] {
        let Some(prometheus) = Prometheus::start_with("", flags) else { return };
        let now = now_millis();
        let gpupipe =
            start_and_send(&prometheus, keys, &[now - 2000, now - 1000].map(every_type_json));
        assert_eq!(gpupipe.self_metric("gpupipe_points_dropped_total"), 0.0);
        assert_eq!(gpupipe.process.log().contains("1.0 is sent"), flags.len() == 2);
        assert_eq!(prometheus.values("count_over_time(hw_power_watts[1m])"), [2.0]);
        let stored = prometheus.api("query?query=token_duration_seconds");
        let buckets = json!([
            [1, "-16", "-4", "2"],
            [3, "-0.001", "0.001", "1"],
            [0, "0.0625", "0.25", "300"],
            [0, "1", "4", "1"]
        ]);
        let expected = json!({"count": "304", "sum": "5", "buckets": buckets});
        assert_eq!(stored["result"][0]["histogram"][1], expected);
        let exemplars = prometheus.api("query_exemplars?query=hw_energy_joules_total");
        let trace = &exemplars[0]["exemplars"][0]["labels"]["trace_id"];
        assert_eq!(trace, "4bf92f3577b34da6a3ce929d0e0e4736");
    }
}

#[test]
fn native_histograms_hold_up_no_sample_where_they_are_switched_off() {
    let Some(prometheus) = Prometheus::start("") else { return };
    let now = now_millis();
    let gpupipe = start_and_send(&prometheus, "version = '2.0'", &[every_type_json(now - 2000)]);
    post(&gpupipe.otlp_http_url(), &JSON, every_type_json(now - 1000).as_bytes());
    gpupipe.assert_drained();
    assert_eq!(prometheus.values("count_over_time(hw_power_watts[1m])"), [2.0]);
    assert_eq!(gpupipe.self_metric("gpupipe_points_dropped_total"), 2.0);
    assert_eq!(gpupipe.self_metric("gpupipe_send_retries_total"), 3.0);
    assert_contains(&gpupipe.process.log(), &["native_histograms = false"]);
}

#[test]
fn deltas_add_up_in_prometheus_and_on_the_page() {
    let now = now_millis() - 20_000;
    let delta = |(start, time, value): (i64, i64, u32)| {
        let [start, time] = [start, time].map(|second| (now + second * 1000) * 1_000_000);
        let times = format!(r#""startTimeUnixNano": "{start}", "timeUnixNano": "{time}""#);
        format!(
            r#"{{"resourceMetrics": [{{"scopeMetrics": [{{"metrics": [
            {{"name": "tokens", "sum": {{"aggregationTemporality": 1, "isMonotonic": true,
              "dataPoints": [{{{times}, "asInt": {value}}}]}}}},
            {{"name": "step", "histogram": {{"aggregationTemporality": 1, "dataPoints": [{{{times},
              "count": {value}, "sum": 1, "explicitBounds": [1], "bucketCounts": [{value}, 0]}}]}}}}]}}]}}]}}"#
        )
    };
    let deltas = [(0, 1, 1), (1, 2, 2), (1, 2, 2), (5, 6, 4), (6, 7, 8)].map(delta);

    let page = Gpupipe::run(&relay(
        OTLP_IN,
        "[exporters.out]\ntype = 'prometheus'\nlisten = '127.0.0.1:0'",
    ));
    for (request, total) in deltas.iter().zip([1, 3, 3, 7, 15]) {
        post(&page.otlp_http_url(), &JSON, request.as_bytes());
        let lines = [format!("\ntokens_total {total}\n"), format!("le=\"1\"}} {total}\n")];
        assert_contains(&page.page(), &[&lines[0], &lines[1]]);
    }
    assert_eq!(page.self_metric("gpupipe_points_dropped_total reason=repeated"), 2.0);

    let Some(prometheus) = Prometheus::start("") else { return };
    let gpupipe = start_and_send(&prometheus, "", &deltas);
    assert_eq!(gpupipe.self_metric("gpupipe_points_dropped_total"), 2.0);
    for name in ["tokens_total", "step_count"] {
        assert_eq!(prometheus.values(name), [12.0]);
        assert_eq!(prometheus.values(&format!("resets({name}[1m])")), [1.0]);
    }
}

/// Tests that what a Prometheus sends by remote write 2.0 passes through gpupipe to a second
/// Prometheus and a Collector. To have native histograms to send, the first Prometheus scrapes the
/// second one's own metrics.
#[test]
fn what_prometheus_sends_in_v2_reaches_another_and_the_collector() {
    let Some(stored) = Prometheus::start_with("", &[FEATURES]) else { return };
    let sink = Backend::start();
    let Some(collector) = Collector::forwarding_to(&sink.url) else { return };
    let gpupipe = Gpupipe::run(&format!(
        "[receivers.in]\n{REMOTE_WRITE_IN}\n{}\
         [exporters.otlp]\nendpoint = '{}'\ntranslate_prometheus = true\n\
         [pipelines.main]\nreceivers = ['in']\nexporters = ['out', 'otlp']",
        exporter(&format!("{}/api/v1/write", stored.url), "version = '2.0'"),
        collector.grpc
    ));
    let page = "# TYPE wait histogram\n# HELP wait Waits.\n\
                wait_bucket{le=\"1\"} 1 # {trace_id=\"4bf92f3577b34da6a3ce929d0e0e4736\"} 0.5\n\
                wait_bucket{le=\"+Inf\"} 3\nwait_count 3\nwait_sum 9\n# EOF\n";
    sink.serve(
        "/metrics",
        &[("content-type", "application/openmetrics-text; version=1.0.0")],
        page,
    );
    let job = |name: &str, url: &str, more: &str| {
        let target = &url["http://".len()..];
        format!(
            "- {{job_name: {name}, scrape_interval: 1s, static_configs: [{{targets: ['{target}']}}], {more}}}\n"
        )
    };
    let native = "prometheus_http_request_duration_seconds";
    let keep = format!(
        "metric_relabel_configs: [{{action: keep, source_labels: [__name__], regex: {native}}}]"
    );
    let config = format!(
        "scrape_configs:\n{}{}{}\
         remote_write: [{{url: '{}', protobuf_message: io.prometheus.write.v2.Request, send_exemplars: true, \
         send_native_histograms: true, \
         queue_config: {{batch_send_deadline: 200ms}}}}]",
        job("classic", &sink.url, ""),
        job("custom", &sink.url, "convert_classic_histograms_to_nhcb: true"),
        job("native", &stored.url, &keep),
        gpupipe.remote_write_url()
    );
    let _sender = Prometheus::start_with(&config, &[FEATURES]).unwrap();

    becomes(|| stored.values("histogram_fraction(-Inf, 1, wait{job='custom'}) * 3"), [1.0]);
    becomes(
        || stored.values(&format!("histogram_count({native}{{handler='/metrics'}}) > bool 0")),
        [1.0],
    );
    becomes(
        || stored.api("query_exemplars?query=wait_bucket")[0]["exemplars"][0]["value"].take(),
        "0.5",
    );
    let histograms = || {
        let export = sink.export();
        let line = |metric: &Metric| match &metric.data {
            Some(Data::Histogram(histogram)) => Some(format!(
                "{} {} {:?}",
                metric.name, metric.description, histogram.data_points[0].bucket_counts
            )),
            Some(Data::ExponentialHistogram(_)) => Some(metric.name.clone()),
            _ => None,
        };
        metrics(&export).filter_map(line).collect::<BTreeSet<_>>()
    };
    becomes(|| [native, "wait Waits. [1, 2]"].map(|line| histograms().contains(line)), [true; 2]);
    assert_eq!(gpupipe.self_metric("gpupipe_points_dropped_total"), 0.0);
}
