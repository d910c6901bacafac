//! Tests the remote write codec against a reference built from `prost` structs.

use gpupipe_model::Batch;
use gpupipe_model::store::{Store, Sweep};
use gpupipe_wire::remote_write::{self, RemoteWriteEncoder};
use gpupipe_wire::translate::{Options, ResourceAttributes};
use gpupipe_wire::{DecodeError, Encoder};
use proptest::collection::{btree_map, vec};
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::Config;
use prost::Message;

use crate::support::prompb::{Label, Point, TimeSeries, WriteRequest};
use crate::support::sample::STALE;

/// Decodes remote write requests and encodes them again, with one store for all requests.
struct Codec {
    store: Store,
    encoder: RemoteWriteEncoder,
}

impl Codec {
    fn new() -> Self {
        let resource_attributes = ResourceAttributes::Labels;
        let options = Options { suffixes: true, scope_labels: false, resource_attributes };
        Self { store: Store::new(1 << 20), encoder: RemoteWriteEncoder::new(options) }
    }

    fn transcode(&mut self, request: &[u8]) -> Result<WriteRequest, DecodeError> {
        let mut batch = Batch::default();
        let mut bytes = Vec::new();
        remote_write::decode(request, &mut batch)?.intern(&mut batch, &mut self.store);
        self.encoder.encode(&batch, &self.store, &mut |chunk| bytes.extend(chunk.bytes));
        let request = WriteRequest::decode(&*bytes).unwrap();
        request.assert_valid();
        Ok(request)
    }
}

/// Generates a request whose labels come in any order. Some values are empty, and the names sort
/// both before and after `__name__`.
fn request() -> impl Strategy<Value = WriteRequest> {
    let value = prop_oneof![select(&["", "a", "é"][..]).prop_map(String::from), "x{120,135}"];
    let others = btree_map(select(&["UUID", "__meta", "__name__x", "a", "k.8"][..]), value, 0..4);
    let labels = (select(&["m", "m_total", "m.é"][..]), others).prop_map(|(name, mut labels)| {
        labels.insert("__name__", name.into());
        labels
            .into_iter()
            .map(|(name, value)| Label { name: name.into(), value })
            .collect::<Vec<_>>()
    });
    let value =
        prop_oneof![any::<u64>().prop_map(f64::from_bits), select(&[STALE, f64::NAN, -0.0][..])];
    let point = (proptest::option::of(value), 0..1i64 << 43)
        .prop_map(|(value, millis)| Point { value, millis });
    let series = (labels.prop_shuffle(), vec(point, 0..3));
    vec(series.prop_map(|(labels, samples)| TimeSeries { labels, samples }), 0..12)
        .prop_map(|timeseries| WriteRequest { timeseries })
}

proptest! {
    #![proptest_config(Config { failure_persistence: None, ..Config::default() })]

    #[test]
    fn samples_keep_their_labels_bits_and_order(requests in vec((request(), any::<bool>()), 1..4)) {
        let mut codec = Codec::new();
        for (request, evict) in requests.iter().chain(&requests) {
            prop_assert_eq!(codec.transcode(&request.encode_to_vec()).unwrap().samples(), request.samples());
            if *evict {
                for _ in 0..8 {
                    codec.store.sweep(Sweep::Periodic, |_| {});
                }
            }
        }
    }

    #[test]
    fn damaged_requests_never_panic_or_spread(request in request(), damage in vec(any::<(Index, u8)>(), 1..4)) {
        let mut bytes = [request.encode_to_vec(), vec![0x1a, 2, 8, 1]].concat();
        for (index, byte) in damage {
            *index.get_mut(&mut bytes) = byte;
        }
        if let Ok(output) = Codec::new().transcode(&bytes) {
            prop_assert!(output.samples().iter().all(|sample| sample.labels.contains_key("__name__")));
        }
    }
}
