//! Tests what happens at the limits of memory, of request size and of a series budget.

use opentelemetry_proto::tonic::metrics::v1 as otlp;
use prost::Message;

use crate::support::backend::{Backend, OTLP_IN, REMOTE_WRITE_IN, TEXT, relay};
use crate::support::otlp::{Export, PROTOBUF};
use crate::support::process::Gpupipe;
use crate::support::prompb::{HEADERS, Label, Point, TimeSeries, snappy, write};
use crate::support::sample::{Sample, parse_page};
use crate::support::{becomes, now_millis, post};

const PAGE: &str = "[exporters.out]\ntype = 'prometheus'\nlisten = '127.0.0.1:0'";

#[test]
fn a_flood_that_fills_the_store_costs_no_established_series_and_no_alarm() {
    let backend = Backend::start();
    let gpupipe = Gpupipe::run(&format!(
        "memory_limit = '1MiB'\n{}processors = ['relabel', 'aggregate', 'budget']\n[processors]\n\
         relabel.rules = [{{ action = 'labeldrop', regex = 'extra' }}]\n\
         aggregate.rules = [{{ match = 'm', outputs = ['max'] }}]\n\
         budget = {{ tenant_label = 't', max_series_per_tenant = 10 }}",
        relay(REMOTE_WRITE_IN, &backend.remote_write())
    ));
    let (url, now) = (gpupipe.remote_write_url(), now_millis());
    for step in 0..10 {
        let flood = (0..1000).map(|n| Sample::new(&format!("m t=bad n={step}.{n}"), now, 0.0));
        assert_eq!(write(&url, &[Sample::new("m t=good extra=1", now + step, 1.0)]), 204);
        assert_eq!(write(&url, &flood.collect::<Vec<_>>()), 204);
    }
    write(&url, &[Sample::new("gpu_xid_errors_total xid=79", now, 1.0)]);
    gpupipe.assert_drained();
    assert_eq!(["t=good", "xid=79"].map(|series| backend.samples().sum(series)), [10.0, 1.0]);
    assert!(gpupipe.self_metric("gpupipe_aggregate_samples_total fate=store_full") > 0.0);
    assert!(gpupipe.self_metric("gpupipe_store_bytes") < 1e6);
}

#[test]
fn a_pod_takes_over_the_slot_of_the_one_that_it_replaces() {
    let backend = Backend::start();
    backend.serve("/metrics", TEXT, "m{pod=\"old\"} 1\n");
    let receiver = format!(
        "type = 'scrape'\ninterval = '100ms'\ntimeout = '30s'\ntargets = ['{}']",
        backend.url
    );
    let gpupipe = Gpupipe::run(&format!(
        "{}processors = ['budget']\n[processors.budget]\nmax_series = 6",
        relay(&receiver, &backend.remote_write())
    ));
    becomes(|| backend.samples().history("m"), "1");
    backend.serve("/metrics", TEXT, "m{pod=\"new\"} 2\n");
    becomes(|| backend.samples().history("m"), "1 stale 2");
    assert_eq!(gpupipe.self_metric("gpupipe_points_dropped_total"), 0.0);
}

#[test]
fn a_small_request_that_would_expand_hugely_is_refused() {
    let gpupipe = Gpupipe::run(&relay(REMOTE_WRITE_IN, PAGE));
    let label = |name: &str, value| Label { name: name.into(), value };
    let samples = (1..20_000).map(|millis| Point { value: None, millis }).collect();
    let head = TimeSeries { labels: vec![label("__name__", "m".into())], samples };
    let tail = TimeSeries { labels: vec![label("big", "x".repeat(100_000))], samples: vec![] };
    let mut body = Vec::new();
    prost::encoding::bytes::encode(
        1,
        &[head.encode_to_vec(), tail.encode_to_vec()].concat(),
        &mut body,
    );
    assert_eq!(post(&gpupipe.remote_write_url(), &HEADERS, &snappy(&body)).0, 413);

    let gpupipe = Gpupipe::run(&relay(OTLP_IN, PAGE));
    let buckets = otlp::exponential_histogram_data_point::Buckets {
        offset: 0,
        bucket_counts: vec![0; 100_000],
    };
    let point =
        otlp::ExponentialHistogramDataPoint { positive: Some(buckets), ..Default::default() };
    let histogram = otlp::ExponentialHistogram { data_points: vec![point], ..Default::default() };
    let data = Some(otlp::metric::Data::ExponentialHistogram(histogram));
    let metrics = vec![otlp::Metric { name: "h".into(), data, ..Default::default() }];
    let scope_metrics = vec![otlp::ScopeMetrics { metrics, ..Default::default() }];
    let resource_metrics = vec![otlp::ResourceMetrics { scope_metrics, ..Default::default() }];
    let body = Export { resource_metrics }.encode_to_vec();
    assert_eq!(post(&gpupipe.otlp_http_url(), &PROTOBUF, &body).0, 413);
}

#[test]
fn the_page_has_a_size_and_is_not_frozen_by_a_sample_from_the_future() {
    let gpupipe = Gpupipe::run(&format!("memory_limit = '1MiB'\n{}", relay(REMOTE_WRITE_IN, PAGE)));
    let (url, now, big) = (gpupipe.remote_write_url(), now_millis(), "x".repeat(50_000));
    write(&url, &[Sample::new("first", now + 86_400_000, 1.0)]);
    let wide: Vec<_> = (0..40).map(|n| Sample::new(&format!("m{n} big={big}"), now, 1.0)).collect();
    write(&url, &wide);
    write(&url, &[Sample::new("first", now, 2.0)]);
    assert!(gpupipe.page().len() < 600_000);
    assert_eq!(parse_page(&gpupipe.page()).sum("first"), 2.0);
    assert_eq!(gpupipe.self_metric("gpupipe_points_dropped_total reason=store_full"), 29.0);
    gpupipe.assert_drained();
}
