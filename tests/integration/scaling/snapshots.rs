//! Tests of the snapshots and commits that a Kafka takeover starts from, and of doing without them.
//! Most follow one total of deltas, whose values show which messages have counted.

use opentelemetry_proto::tonic::metrics::v1::{
    Metric, NumberDataPoint, ResourceMetrics, ScopeMetrics, Sum, metric, number_data_point,
};
use prost::Message as _;

use super::broker::Topic;
use super::kafka::sender;
use super::*;
use crate::support::otlp::Export;
use crate::support::{becomes, prompb};

/// A snapshot of a gateway whose total is 3, after [`delta`]s 0 and 1 and one message between them.
const SNAPSHOT: &[u8] = include_bytes!("../../samples/kafka-snapshot-v1");
const SNAPSHOT_DIGEST: &str = "e10983c4d85cf7f666a178f73f3d32688e3f68cf377713368e48f8f35d9d0b14";
const START_MILLIS: u64 = 1_790_000_000_000;
const LOST: &str = "gpupipe_kafka_lost_states_total";

/// The message with the `n`th second's delta, whose value is 2 to the power of `n`.
fn delta(n: u64) -> Vec<u8> {
    let nanos = |second: u64| (START_MILLIS + second * 1000) * 1_000_000;
    let point = NumberDataPoint {
        start_time_unix_nano: nanos(n),
        time_unix_nano: nanos(n + 1),
        value: Some(number_data_point::Value::AsInt(1 << n)),
        ..Default::default()
    };
    let sum = Sum { data_points: vec![point], aggregation_temporality: 1, is_monotonic: true };
    let data = Some(metric::Data::Sum(sum));
    let metrics = vec![Metric { name: "tokens".into(), data, ..Default::default() }];
    let scope_metrics = vec![ScopeMetrics { metrics, ..Default::default() }];
    Export { resource_metrics: vec![ResourceMetrics { scope_metrics, ..Default::default() }] }
        .encode_to_vec()
}

fn config(topic: &Topic, backend: &Backend, keys: &str) -> String {
    format!(
        "reload_on_change = false\n[receivers.in]\n{}[processors.delta_to_cumulative]\n{keys}\n{}\
         [pipelines.main]\nreceivers = ['in']\nprocessors = ['delta_to_cumulative']\n\
         exporters = ['out']",
        topic.receiver("10m"),
        backend.remote_write()
    )
}

#[track_caller]
fn assert_totals(backend: &Backend, expected: &str) {
    becomes(|| backend.samples().history("tokens_total"), expected);
}

/// Waits until the commit says that the output of every message is delivered.
fn wait_for_commit(topic: &Topic) {
    becomes(|| topic.committed(), topic.read().len() as i64);
}

#[test]
fn a_total_goes_on_after_a_reload_and_a_crash() {
    let (topic, backend) = (Topic::new(1), Backend::start());
    let first = Gpupipe::run(&config(&topic, &backend, ""));
    topic.write(&[delta(0)]);
    assert_totals(&backend, "0 1");
    topic.write(&[delta(1)]);
    assert_totals(&backend, "0 1 3");
    wait_for_commit(&topic);
    assert!(first.reload(&config(&topic, &backend, "on_gap = 'continue'")));
    topic.write(&[delta(3)]);
    assert_totals(&backend, "0 1 3 11");
    wait_for_commit(&topic);
    drop(first);

    // The successor replays under the stored config, which let the total go on over the gap.
    let second = Gpupipe::run(&config(&topic, &backend, ""));
    topic.write(&[delta(4)]);
    assert_totals(&backend, "0 1 3 11 27");
    assert_eq!(second.self_metric(LOST), 0.0);
    second.assert_drained();
}

/// Fills a topic as the sample's writer left it when it had promised delta 2, and adds delta 3.
fn topic_with_snapshot(snapshot: &[u8]) -> Topic {
    let topic = Topic::mock(1, 1);
    topic.write(&[delta(0), Vec::new(), delta(1)]);
    let (head, tail) = snapshot.split_at(100);
    let write_chunk = |position: usize, chunk| {
        let place = format!("{SNAPSHOT_DIGEST} {position}");
        let place = ("gpupipe-snapshot", place.as_bytes());
        topic.write_headers(&[place, ("gpupipe-snapshot-bytes", chunk)]);
    };
    write_chunk(0, head);
    write_chunk(0, head);
    topic.write(&[delta(2)]);
    write_chunk(100, tail);
    topic.write(&[delta(3)]);
    let (time, size) = (START_MILLIS - 59_000, snapshot.len());
    let stored = format!("3:3:6:{size}:{SNAPSHOT_DIGEST}");
    topic.commit(3, &format!("gpupipe/1 3 3 {time} {} gpupipe/2 7 {stored}", START_MILLIS + 3000));
    topic
}

#[test]
fn the_first_version_of_a_snapshot_is_read_from_among_other_messages() {
    let (topic, backend) = (topic_with_snapshot(SNAPSHOT), Backend::start());
    let gateway = Gpupipe::run(&config(&topic, &backend, ""));
    assert_totals(&backend, "7 15");
    assert_eq!(gateway.self_metric(LOST), 0.0);
}

#[test]
fn a_changed_snapshot_is_not_loaded_and_what_was_promised_does_not_count_again() {
    let mut changed = SNAPSHOT.to_vec();
    changed[150] ^= 1;
    let (topic, backend) = (topic_with_snapshot(&changed), Backend::start());
    let gateway = Gpupipe::run(&config(&topic, &backend, ""));
    assert_totals(&backend, "0 8");
    assert_eq!(gateway.self_metric(LOST), 1.0);
    gateway.process.logged("its snapshot is damaged");
    gateway.assert_drained();
}

#[test]
fn a_commit_of_the_first_version_is_taken_over_without_counting_twice() {
    let (topic, backend) = (Topic::mock(1, 1), Backend::start());
    topic.write(&[delta(0), delta(1), delta(2)]);
    topic.commit(1, &format!("gpupipe/1 0 1 {START_MILLIS} {}", START_MILLIS + 1000));
    let gateway = Gpupipe::run(&config(&topic, &backend, ""));
    becomes(|| topic.metadata().contains("gpupipe/2"), true);
    topic.write(&[delta(3)]);
    assert_totals(&backend, "0 8");
    assert_eq!(gateway.self_metric(LOST), 1.0);
}

#[test]
fn a_window_whose_samples_were_lost_says_that_it_is_short() {
    let (topic, backend) = (Topic::mock(1, 1), Backend::start());
    let start = (now_millis() / 10_000 - 6) * 10_000;
    topic.commit(0, &format!("gpupipe/1 0 0 {} {}", start - 5000, start + 5000));
    let tables = "[processors.aggregate]\nwindow = '10s'\ngrace = '0s'
        rules = [{ match = 'a', by = ['node'], outputs = ['samples'] }]";
    let sharding = Sharding { key: "node", tables, processors: "['aggregate']" };
    let _gateway = Gpupipe::run(&sharding.config(&topic.receiver("2s"), &backend));
    becomes(|| topic.metadata().contains("gpupipe/2"), true);
    let sender = Gpupipe::run(&sender(&topic, ""));
    let samples: Vec<_> =
        (6..25).map(|second| Sample::new("a node=n", start + second * 1000 - 500, 1.0)).collect();
    assert_eq!(prompb::write(&sender.remote_write_url(), &samples), 204);
    let is_whole = || {
        let samples = backend.samples();
        let ratios = samples.select("gpupipe_aggregate_completeness_ratio").take(2);
        ratios.map(|ratio| (ratio.millis - start, ratio.value == 1.0)).collect::<Vec<_>>()
    };
    becomes(is_whole, [(10_000, false), (20_000, true)]);
}

#[test]
fn reading_goes_on_while_no_snapshot_can_be_written() {
    let (topic, backend) = (Topic::mock(1, 1), Backend::start());
    topic.write(&[delta(0), delta(1)]);
    topic.refuse_next_write();
    let first = Gpupipe::run(&config(&topic, &backend, ""));
    assert_totals(&backend, "0 1 3");
    assert_eq!(first.self_metric("gpupipe_kafka_snapshot_errors_total"), 1.0);
    first.process.logged("may write to the topic");

    // The next attempt succeeds, and makes a takeover exact again.
    becomes(|| topic.metadata().contains(" lost"), false);
    stop(first);
    let _second = Gpupipe::run(&config(&topic, &backend, ""));
    topic.write(&[delta(2)]);
    assert_totals(&backend, "0 1 3 7");
}
