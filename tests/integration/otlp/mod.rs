//! Tests that OTLP leaves gpupipe unchanged. `opentelemetry-proto` decodes both the input and the
//! output.

pub(crate) mod generate;

use gpupipe_model::Batch;
use gpupipe_model::store::{Store, Sweep};
use gpupipe_wire::otlp::{self, OtlpEncoder, json};
use gpupipe_wire::remote_write::RemoteWriteEncoder;
use gpupipe_wire::translate::{Options, ResourceAttributes};
use gpupipe_wire::{DecodeError, Encoder};
use opentelemetry_proto::tonic::metrics::v1::metric::Data;
use proptest::prelude::*;
use proptest::test_runner::{Config, TestRunner};
use prost::Message;

use crate::support::backend::{Backend, OTLP_IN, relay};
use crate::support::otlp::{
    Export, JSON, PROTOBUF, every_type_json, flatten, numbers, send_grpc, send_http,
};
use crate::support::peers::Collector;
use crate::support::process::Gpupipe;
use crate::support::prompb::WriteRequest;
use crate::support::{becomes, gzip, post};

/// Decodes an OTLP request, and returns the chunks into which `encoder` encodes it.
fn transcode(
    request: &[u8],
    store: &mut Store,
    encoder: &mut impl Encoder,
) -> Result<Vec<Vec<u8>>, DecodeError> {
    let mut batch = Batch::default();
    let mut chunks = Vec::new();
    let mut points = 0;
    otlp::decode(request, &mut batch)?.intern(&mut batch, store);
    let rejections = encoder.encode(&batch, store, &mut |chunk| {
        points += chunk.points;
        chunks.push(chunk.bytes);
    });
    assert_eq!(points + rejections.total(), batch.len() as u64);
    Ok(chunks)
}

fn decoded<M: Message + Default>(chunks: &[Vec<u8>]) -> M {
    M::decode(&*chunks.concat()).unwrap()
}

fn every_type() -> Export {
    Export::decode(&*json::to_protobuf(every_type_json(1).as_bytes()).unwrap()).unwrap()
}

proptest! {
    #![proptest_config(Config { failure_persistence: None, ..Config::default() })]

    /// Tests that decoding and encoding leave an OTLP request unchanged, in protobuf and in JSON.
    /// Each request is processed twice, so that the second pass finds its series cached, or in some
    /// cases evicted from the cache.
    #[test]
    fn the_codec_changes_nothing(exports in prop::collection::vec(generate::export(), 1..3), evict: bool) {
        let mut store = Store::new(1 << 20);
        let mut encoder = OtlpEncoder::default();
        for export in exports.iter().chain(&exports) {
            let chunks = transcode(&export.encode_to_vec(), &mut store, &mut encoder).unwrap();
            prop_assert_eq!(flatten(&decoded(&chunks)), flatten(export));

            let through_json = |chunk: &Vec<u8>| json::to_protobuf(&json::from_protobuf(chunk).unwrap()).unwrap();
            let chunks: Vec<_> = chunks.iter().map(through_json).collect();
            prop_assert_eq!(flatten(&decoded(&chunks)), flatten(export));
            if evict {
                store.sweep(Sweep::Full, |_| {});
            }
        }
    }

    /// If a damaged request decodes at all, the output is valid as both OTLP and remote write.
    #[test]
    fn damaged_requests_never_panic_or_spread(
        export in generate::export(),
        damage in prop::collection::vec(any::<(prop::sample::Index, u8)>(), 0..4),
        (suffixes, scope_labels, target_info) in any::<(bool, bool, bool)>(),
    ) {
        let mut bytes = [export.encode_to_vec(), every_type().encode_to_vec()].concat();
        for (index, byte) in damage {
            *index.get_mut(&mut bytes) = byte;
        }
        let mut store = Store::new(1 << 20);
        if let Ok(chunks) = transcode(&bytes, &mut store, &mut OtlpEncoder::default()) {
            decoded::<Export>(&chunks);
            let resource_attributes = if target_info { ResourceAttributes::TargetInfo } else { ResourceAttributes::Labels };
            let mut encoder = RemoteWriteEncoder::new(Options { suffixes, scope_labels, resource_attributes });
            decoded::<WriteRequest>(&transcode(&bytes, &mut store, &mut encoder).unwrap()).assert_valid();
        }
    }

    #[test]
    fn damaged_json_never_panics(damage in prop::collection::vec(any::<(prop::sample::Index, u8)>(), 1..3)) {
        let mut text = every_type_json(1).into_bytes();
        for (index, byte) in damage {
            *index.get_mut(&mut text) = byte % 128;
        }
        if let Ok(protobuf) = json::to_protobuf(&text) {
            prop_assert!(Export::decode(&*protobuf).is_ok());
        }
    }
}

#[test]
fn a_large_request_is_split_and_keeps_each_series_in_order() {
    let mut export = every_type();
    let metrics = &mut export.resource_metrics[0].scope_metrics[0].metrics;
    metrics.truncate(1);
    let Some(Data::Gauge(gauge)) = &mut metrics[0].data else { unreachable!() };
    gauge.data_points.resize(40_000, gauge.data_points[0].clone());
    for (point, n) in gauge.data_points.iter_mut().zip(1..) {
        point.time_unix_nano = n * 1_000_000;
    }

    let chunks =
        transcode(&export.encode_to_vec(), &mut Store::new(1 << 20), &mut OtlpEncoder::default())
            .unwrap();

    assert!(chunks.len() > 2 && chunks.iter().all(|chunk| chunk.len() < 1_100_000));
    assert!(numbers(&decoded(&chunks)) == numbers(&export));
}

/// Tests that OTLP requests are unchanged by two running gpupipes. Requests go by HTTP or gRPC to
/// an agent, by gRPC with gzip to a gateway, and by HTTP with gzip to the backend.
#[test]
fn the_binary_changes_nothing() {
    let backend = Backend::start();
    let gateway = Gpupipe::run(&relay(OTLP_IN, &backend.otlp()));
    let exporter =
        format!("[exporters.out]\ntype = 'otlp'\nendpoint = '{}'", gateway.otlp_grpc_url());
    let agent = Gpupipe::run(&relay(OTLP_IN, &exporter));
    let http = agent.otlp_http_url();
    let grpc = agent.otlp_grpc_url();

    let config =
        Config { cases: 12, max_shrink_iters: 40, failure_persistence: None, ..Config::default() };
    let outcome =
        TestRunner::new(config).run(&prop::collection::vec(generate::export(), 12), |exports| {
            backend.clear();
            for [first, second, third] in exports.as_chunks().0 {
                prop_assert_eq!(send_http(&http, first).partial_success, None);
                prop_assert_eq!(send_grpc(&grpc, second).unwrap().partial_success, None);
                let headers = [PROTOBUF[0], ("content-encoding", "gzip")];
                prop_assert_eq!(
                    post(&http, &headers, &gzip(&third.encode_to_vec())),
                    (200, vec![])
                );
            }
            let expected =
                flatten(&decoded(&exports.iter().map(Export::encode_to_vec).collect::<Vec<_>>()));
            becomes(|| flatten(&backend.export()).len(), expected.len());
            prop_assert_eq!(flatten(&backend.export()), expected);
            Ok(())
        });
    outcome.unwrap();
    agent.assert_drained();
}

#[test]
fn the_collector_reads_the_file_exporters_lines() {
    let sink = Backend::start();
    let Some(collector) = Collector::forwarding_to(&sink.url) else { return };
    let url = format!("{}/v1/metrics", collector.http);
    assert_eq!(post(&url, &JSON, every_type_json(1).as_bytes()).0, 200);
    let expected = sink.export();
    sink.clear();

    let gpupipe =
        Gpupipe::run(&relay(OTLP_IN, "[exporters.out]\ntype = 'file'\npath = 'out.jsonl'"));
    send_http(&gpupipe.otlp_http_url(), &expected);
    gpupipe.assert_drained();
    for line in gpupipe.process.read("out.jsonl").lines() {
        assert_eq!(post(&url, &JSON, line.as_bytes()).0, 200);
    }
    assert_eq!(flatten(&sink.export()), flatten(&expected));
    assert_eq!(flatten(&expected), flatten(&every_type()));
}
