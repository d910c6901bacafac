//! Tests of the `kafka` exporter and receiver: message format, offset commits, TLS and SASL.

use std::collections::{BTreeMap, BTreeSet};

use prost::Message as _;
use rdkafka::Message;

use super::broker::{Topic, add_tls_proxy};
use super::config::assert_checks;
use super::*;
use crate::security::pki::Pki;
use crate::support::backend::{REMOTE_WRITE_IN, relay};
use crate::support::otlp::{Export, every_type_json, flatten, numbers};
use crate::support::{becomes, otlp, post, prompb};

pub(super) fn sender(topic: &Topic, keys: &str) -> String {
    relay(REMOTE_WRITE_IN, &format!("[exporters.out]\n{}{keys}", topic.exporter("node")))
}

/// Waits until both backends have the same samples, rollups and usage up to `until`. Only a gateway
/// that receives directly labels its usage with its own name, so that label is left out.
#[track_caller]
pub(super) fn assert_same_results(direct: &Backend, through_kafka: &Backend, until: i64) {
    let results = |backend: &Backend| {
        let mut samples = backend.samples();
        for sample in &mut samples.0 {
            sample.labels.remove("replica");
        }
        table(samples, until, |name| !name.starts_with("gpupipe"))
    };
    eventually(|| {
        let (expected, found) = (results(direct), results(through_kafka));
        let rollups = expected.keys().filter(|(labels, _)| labels["__name__"].contains(':'));
        assert!(rollups.count() >= 8);
        let keys = expected.keys().chain(found.keys());
        let pairs = keys.map(|key| (key, expected.get(key), found.get(key)));
        let mut wrong = pairs.filter(|(_, a, b)| !a.zip(*b).is_some_and(|(a, b)| is_close(*a, *b)));
        wrong.next().map_or(Ok(()), |first| Err(format!("{first:?}, and {} more", wrong.count())))
    });
}

#[test]
fn three_gateways_give_each_tenant_what_one_does() {
    for sharding in [BY_TENANT, BY_NODE] {
        let config = |receiver: &str, backend| {
            let config = sharding.config(receiver, backend);
            config.replace("grace = '4s'", "grace = '4s'\nmax_wait = '6s'")
        };
        let (one, three) = (Backend::start(), Backend::start());
        let topic = Topic::new(6);
        let members = [(); 3].map(|()| Gpupipe::run(&config(&topic.receiver("3s"), &three)));
        becomes(
            || members.each_ref().map(|member| member.self_metric("gpupipe_kafka_partitions")),
            [2.0; 3],
        );
        let single = Gpupipe::run(&config(OTLP_IN, &one));
        let fleet = fleet(1, 8, &[to_one(&single), topic.exporter(sharding.key)]);
        wait_for_window(&one, 4000);
        // The simulated nodes stop, so the gateways must close their last windows without any later
        // data arriving.
        let until = now_millis() - 2000;
        stop(fleet);
        becomes(|| newest_window(&one) >= until, true);
        assert_same_results(&one, &three, until);
    }
}

#[test]
fn a_message_is_plain_otlp_with_one_key() {
    let topic = Topic::new(4);
    let gpupipe = Gpupipe::run(&sender(&topic, "max_message_size = '16KiB'"));
    let sample =
        |n: i64| Sample::new(&format!("a node=n{} pod=p{}", n % 8, n % 16), 1 + n, n as f64);
    let samples: Vec<_> = (0..4000).map(sample).collect();
    let huge = Sample::new(&format!("a node=n0 pod={}", "x".repeat(20_000)), 1, 0.0);
    assert_eq!(prompb::write(&gpupipe.remote_write_url(), &[&samples[..], &[huge]].concat()), 204);
    gpupipe.assert_drained();
    assert_eq!(gpupipe.self_metric("gpupipe_points_dropped_total reason=rejected"), 1.0);

    let mut partitions = BTreeMap::new();
    let mut found = Vec::new();
    for message in topic.read() {
        let key = String::from_utf8(message.key().unwrap().into()).unwrap();
        let payload = message.payload().unwrap();
        let decoded = numbers(&Export::decode(payload).unwrap());
        assert!(
            payload.len() < 16 << 10 && decoded.select(&key).count() == decoded.0.len(),
            "{key}"
        );
        assert_eq!(*partitions.entry(key).or_insert(message.partition()), message.partition());
        found.extend(decoded.0);
    }
    assert!(BTreeSet::from_iter(partitions.values()).len() > 1);
    let by_series = |mut all: Vec<Sample>| {
        all.sort_by(|a, b| a.labels.cmp(&b.labels));
        all
    };
    assert_eq!(by_series(found), by_series(samples));
}

#[test]
fn other_programs_messages_are_read_and_every_type_gets_through() {
    let direct = Backend::start();
    let backend = Backend::start();
    let topic = Topic::new(1);
    let both = format!("{}[exporters.kafka]\n{}", direct.otlp(), topic.exporter("node"));
    let sender = Gpupipe::run(&relay(OTLP_IN, &both).replace("['out']", "['out', 'kafka']"));
    let reader = Gpupipe::run(&relay(&topic.receiver("3s"), &backend.otlp()));
    post(&sender.otlp_http_url(), &otlp::JSON, every_type_json(now_millis()).as_bytes());
    becomes(|| sender.self_metric("gpupipe_queue_points"), 0.0);
    let export = direct.export();
    becomes(|| flatten(&backend.export()), flatten(&export));

    backend.clear();
    topic.write(&[b"{\"resourceMetrics\":[]}".to_vec(), Vec::new(), export.encode_to_vec()]);
    becomes(|| flatten(&backend.export()), flatten(&export));
    assert_eq!(reader.self_metric("gpupipe_kafka_invalid_messages_total"), 1.0);
    becomes(|| topic.committed(), topic.read().len() as i64);
    reader.assert_drained();
}

#[test]
fn an_offset_waits_for_its_window_and_for_the_backend() {
    let backend = Backend::start();
    let topic = Topic::new(1);
    let tables =
        "[processors.aggregate]\nwindow = '10s'\ngrace = '0s'\nmax_wait = '0s'\nkeep_input = false
        rules = [{ match = 'a', by = ['node'], outputs = ['max'] }]";
    let sharding = Sharding { key: "node", tables, processors: "['aggregate']" };
    let config =
        format!("state_dir = 'state'\n{}", sharding.config(&topic.receiver("2s"), &backend));
    let reader = Gpupipe::run(&config);
    let sender = Gpupipe::run(&sender(&topic, ""));
    becomes(|| reader.self_metric("gpupipe_kafka_partitions"), 1.0);
    backend.refuse_with(Some(503));
    let send = |millis| {
        assert_eq!(
            prompb::write(&sender.remote_write_url(), &[Sample::new("a node=n", millis, 7.0)]),
            204
        )
    };
    let old = now_millis() - 100_000;
    send(old);
    becomes(|| reader.self_metric("gpupipe_send_retries_total") >= 4.0, true);
    assert_eq!(topic.committed(), 0, "its result is only on the disk");

    let new = now_millis();
    send(new);
    backend.refuse_with(None);
    let first = eventually(|| {
        let offset = topic.committed();
        if offset > 0 { Ok(offset) } else { Err("no commit") }
    });
    assert_eq!(first, 2, "a snapshot is at offset 1, and the next message's window is open");
    becomes(|| topic.committed(), topic.read().len() as i64);
    let results = backend.samples();
    let has_result = |time| {
        results
            .select("a:max")
            .any(|sample| (time..time + 10_000).contains(&sample.millis) && sample.value == 7.0)
    };
    assert!(has_result(old) && has_result(new), "{results:?}");
}

#[test]
fn tls_and_sasl_are_used_and_data_outlasts_a_wrong_password() {
    let backend = Backend::start();
    let mut topic = Topic::mock(1, 1);
    let pki = Pki::new();
    add_tls_proxy(&mut topic, &pki);
    let keys = "tls = { ca_file = 'ca' }\nauth = { username = 'user', password_file = 'password' }";
    let reader = relay(&format!("{}{keys}", topic.receiver("3s")), &backend.remote_write());
    let reader = Gpupipe::run_with(&reader, &[("ca", &Pki::new().ca), ("password", "password\n")]);
    let sender = sender(&topic, keys);
    let sender = Gpupipe::run_with(&sender, &[("ca", &pki.ca), ("password", "hunter22")]);
    let samples = [Sample::new("a node=n", now_millis(), 1.0)];
    assert_eq!(prompb::write(&sender.remote_write_url(), &samples), 204);
    sender.process.logged("SASL authentication");
    reader.process.logged("certificate verify");
    assert!(!sender.process.log().contains("hunter22"));

    sender.process.write("password", "password");
    reader.process.write("ca", &pki.ca);
    becomes(|| backend.samples().0, samples);
}

#[test]
fn a_config_that_cannot_work_is_refused_with_its_fix() {
    let check = |keys: &str, pipeline: &str, expected| {
        let config = format!(
            "[receivers.kafka]\n{keys}\n[receivers.otlp]\n[processors.budget]\nmax_series = 1\n\
             [processors.delta_to_cumulative]\n[processors.gpu_accounting]\n\
             [exporters.file]\n[pipelines.main]\nexporters = ['file']\n{pipeline}"
        );
        assert_checks(&config, expected);
    };
    for (keys, expected) in [
        ("brokers = []", "a host and a port"),
        ("brokers = ['kafka://a:9092']", "a host and a port"),
        ("brokers = ['a:1']\ntopic = '^a.*'", "not a topic's name"),
        ("brokers = ['a:1']\nauth = { username = 'u' }", "a user and one password"),
        ("brokers = ['a:1']\ntls = { cert_file = 'c' }", "go together"),
        ("brokers = ['a:1']\nproperties = { 'auto.commit.enable' = 'true' }", "depends on its own"),
        ("brokers = ['a:1']\nproperties = { 'enable.auto.commit' = 'true' }", "depends on its own"),
        ("brokers = ['a:1']\nproperties = { 'no.such' = '1' }", "no property `no.such`"),
    ] {
        check(keys, "receivers = ['kafka']", expected);
    }
    for (pipeline, expected) in [
        ("receivers = ['kafka', 'otlp']", ""),
        ("receivers = ['kafka', 'otlp']\nprocessors = ['delta_to_cumulative']", ""),
        ("receivers = ['kafka']\nprocessors = ['gpu_accounting']", "sharded_by = ["),
        ("receivers = ['kafka']\nprocessors = ['budget']\nsharded_by = []", ""),
        ("receivers = ['kafka']\nprocessors = ['budget']", "sharded_by = ["),
        (
            "receivers = ['kafka', 'otlp']\nprocessors = ['budget']\nsharded_by = []",
            "a pipeline of its own",
        ),
    ] {
        check("brokers = ['a:1']", pipeline, expected);
    }
}
