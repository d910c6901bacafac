//! The codecs of both versions, against their twins.

use std::collections::BTreeMap;

use gpupipe_model::Batch;
use gpupipe_model::store::Store;
use gpupipe_wire::otlp::{self, json};
use gpupipe_wire::remote_write::{self, Downgrade, Extras, RemoteWriteEncoder, Request};
use gpupipe_wire::translate::{Options, ResourceAttributes};
use gpupipe_wire::{DecodeError, Encoder};
use proptest::collection::{btree_map, vec};
use proptest::prelude::*;
use proptest::sample::{Index, select};

use super::encode;
use super::twin::{self, Histogram, Sample, Series};
use crate::support::otlp::every_type_json;
use crate::support::sample::{STALE, labels};

type Decode = for<'a> fn(&'a [u8], &mut Batch) -> Result<Request<'a>, DecodeError>;

struct Codec(Store, RemoteWriteEncoder);

impl Codec {
    fn new(for_v2: bool) -> Self {
        let resource_attributes = ResourceAttributes::Labels;
        let options = Options { suffixes: true, scope_labels: false, resource_attributes };
        let extras = Extras { for_v2, metadata: true, exemplars: true, native_histograms: true };
        Self(Store::new(1 << 20), RemoteWriteEncoder::with_extras(options, extras))
    }

    fn queue(&mut self, decode: Decode, request: &[u8]) -> Result<Vec<u8>, DecodeError> {
        let mut batch = Batch::default();
        decode(request, &mut batch)?.intern(&mut batch, &mut self.0);
        Ok(encode(&mut self.1, &batch, &self.0))
    }

    fn queue_otlp(&mut self, text: &str) -> Vec<u8> {
        let (mut batch, request) = (Batch::default(), json::to_protobuf(text.as_bytes()).unwrap());
        otlp::decode(&request, &mut batch).unwrap().intern(&mut batch, &mut self.0);
        encode(&mut self.1, &batch, &self.0)
    }
}

fn as_two(queued: &[u8]) -> Vec<Series> {
    twin::read_two(&remote_write::to_v2(queued).unwrap().0)
}

fn histogram() -> impl Strategy<Value = Histogram> {
    let side = |range| btree_map(range, 0..1000i64, 0..6);
    let of = |positive: BTreeMap<i32, i64>, negative: BTreeMap<i32, i64>, zero_count| {
        let count = positive.values().chain(negative.values()).sum::<i64>() as u64 + zero_count;
        let ((positive_spans, positive_deltas), (negative_spans, negative_deltas)) =
            (twin::spans(&positive), twin::spans(&negative));
        let own = Histogram { count, zero_count, sum: 2.5f64.to_bits(), ..Histogram::default() };
        Histogram { positive_spans, positive_deltas, negative_spans, negative_deltas, ..own }
    };
    let exponential = (side(-9..9), side(-3000..3000), 0..3u64, -4..=8, select(&[0.0, 0.5][..]));
    prop_oneof![
        exponential.prop_map(move |(positive, negative, zeros, schema, zero_threshold)| {
            Histogram { schema, zero_threshold, ..of(positive, negative, zeros) }
        }),
        side(0..4).prop_map(move |buckets| {
            let custom_values = vec![-1.0, 0.5, 10.0];
            Histogram { schema: -53, custom_values, ..of(buckets, BTreeMap::new(), 0) }
        }),
        Just(Histogram { sum: STALE.to_bits(), ..Histogram::default() }),
    ]
}

/// Series of one point each, at rising times.
fn request() -> impl Strategy<Value = Vec<Series>> {
    let value = prop_oneof![any::<u64>(), Just(STALE.to_bits()), Just(0)];
    let exemplar =
        select(&["", "trace_id=4bf92f3577b34da6a3ce929d0e0e4736 k=é", "span_id=short"][..]);
    let own = select(&["", "UUID=a", "UUID=b k.8=é", "a=__name__"][..]);
    let series = (own, value, proptest::option::of(histogram()), vec(exemplar, 0..3), 0..3i64);
    let one = |((own, value, histogram, exemplars, start), nth): ((_, _, _, Vec<_>, _), i64)| {
        let millis = 100 * nth;
        let (mut series, kind) = match histogram {
            Some(histogram) => {
                (Series::native(&format!("h.é {own}"), Histogram { millis, start, ..histogram }), 3)
            }
            None => {
                let samples = vec![Sample { value, millis, start }];
                (
                    Series {
                        labels: labels(&format!("m_total {own}")),
                        samples,
                        ..Series::default()
                    },
                    1,
                )
            }
        };
        series.exemplars =
            exemplars.into_iter().map(|own| (labels(own), 0.5, millis - 1)).collect();
        Series { metadata: (kind, "Help.".into(), "seconds".into()), created: start, ..series }
    };
    vec(series, 0..8).prop_map(move |all| all.into_iter().zip(1..).map(one).collect())
}

/// What 1.0 can say of them.
fn plain(all: &[Series]) -> Vec<Series> {
    let plain = |mut series: Series| {
        series.samples.iter_mut().for_each(|own| own.start = 0);
        series.histograms.iter_mut().for_each(|own| own.start = 0);
        Series { metadata: Default::default(), created: 0, ..series }.canonical()
    };
    all.iter().cloned().map(plain).collect()
}

proptest! {
    #![proptest_config(ProptestConfig { failure_persistence: None, ..ProptestConfig::default() })]

    /// The second round is answered from the caches.
    #[test]
    fn everything_crosses_from_each_version_to_each(all in request()) {
        let mut codec = Codec::new(true);
        let expected: Vec<_> = all.iter().cloned().map(Series::canonical).collect();
        for _ in 0..2 {
            let queued = codec.queue(remote_write::decode_v2, &twin::write_two(&all)).unwrap();
            prop_assert_eq!(&as_two(&queued), &expected);
            prop_assert_eq!(twin::read_one(&queued).0, plain(&all));
            prop_assert_eq!(twin::read_one(&Downgrade::default().request(&queued).unwrap()).0, plain(&all));

            let queued = codec.queue(remote_write::decode, &twin::write_one(&plain(&all))).unwrap();
            prop_assert_eq!(plain(&as_two(&queued)), plain(&all));
        }
    }

    /// As Prometheus sends them: exemplars in entries of their own, and the start time by series.
    #[test]
    fn exemplars_and_start_times_are_found_in_either_place(all in request()) {
        let mut apart = plain(&all);
        for (series, whole) in apart.iter_mut().zip(&all) {
            (series.exemplars, series.created, series.metadata) = (vec![], whole.created, whole.metadata.clone());
        }
        apart.extend(all.iter().map(|own| Series { samples: vec![], histograms: vec![], ..own.clone() }));
        let queue = |all| Codec::new(true).queue(remote_write::decode_v2, &twin::write_two(all)).unwrap();
        prop_assert_eq!(as_two(&queue(&apart)), as_two(&queue(&all)));
    }

    #[test]
    fn damage_never_panics_or_spreads(all in request(), damage in vec(any::<(Index, u8)>(), 1..4)) {
        let requests = [(remote_write::decode as Decode, twin::write_one(&all)), (remote_write::decode_v2, twin::write_two(&all))];
        for (decode, mut bytes) in requests {
            bytes.extend([0x78, 0]);
            damage.iter().for_each(|(index, byte)| *index.get_mut(&mut bytes) = *byte);
            if let Ok(queued) = Codec::new(true).queue(decode, &bytes) {
                prop_assert!(as_two(&queued).iter().all(|series| series.labels.contains_key("__name__")));
            }
        }
    }
}

/// The stored format: these bytes must keep their meaning.
#[test]
fn a_queued_chunk_reads_the_same_in_every_release() {
    let queued =
        b"\x0a\x27\x0a\x0d\x0a\x08__name__\x12\x01m\x12\x0b\x09\0\0\0\0\0\0\xf0\x3f\x10\x09\
                   \x72\x07\x08\x01\x22\x03How\x78\x05";
    let mut series = Series { created: 5, ..Series::sample("m", 9, 1.0) };
    (series.samples[0].start, series.metadata) = (5, (1, "How".into(), String::new()));
    assert_eq!(as_two(queued), [series.clone()]);
    let written = Codec::new(true).queue(remote_write::decode_v2, &twin::write_two(&[series]));
    assert_eq!(written.unwrap(), queued);
}

#[test]
fn metadata_goes_out_once_a_period_in_one() {
    let expected = [
        "hw_power_watts 2 Power. watts",
        "hw_energy_joules_total 1 Energy. joules",
        "step_duration_seconds 3 Steps. seconds",
        "token_duration_seconds 3  seconds",
        "load_duration_seconds 5 Loads. seconds",
    ];
    let mut codec = Codec::new(false);
    let described = |codec: &mut Codec| twin::read_one(&codec.queue_otlp(&every_type_json(1))).1;
    assert_eq!(described(&mut codec), expected);
    assert_eq!(described(&mut codec), [""; 0]);
    codec.1.sweep();
    assert_eq!(described(&mut codec), expected);

    let (queued, mut downgrade) =
        (Codec::new(true).queue_otlp(&every_type_json(1)), Downgrade::default());
    let mut first = twin::read_one(&downgrade.request(&queued).unwrap()).1;
    first.dedup();
    assert_eq!(first, expected);
    assert_eq!(twin::read_one(&downgrade.request(&queued).unwrap()).1, [""; 0]);
}

fn request_of(data: &str) -> String {
    format!(
        r#"{{"resourceMetrics": [{{"scopeMetrics": [{{"metrics": [{{"name": "m", {data}}}]}}]}}]}}"#
    )
}

#[test]
fn an_exponential_histogram_is_coarsened_to_fit_or_left_out() {
    let convert = |fields: &str| {
        let data = format!(
            r#""exponentialHistogram": {{"aggregationTemporality": 2, "dataPoints": [{{"timeUnixNano": 1000000,
                {fields}, "positive": {{"offset": -3, "bucketCounts": [1, 2, 0, 4, 8]}}}}]}}"#
        );
        as_two(&Codec::new(true).queue_otlp(&request_of(&data)))
            .pop()
            .map(|own| own.histograms[0].clone())
    };
    let own = convert(r#""scale": 9, "count": 15, "sum": 1"#).unwrap();
    assert_eq!((own.schema, own.zero_threshold), (8, 1e-128));
    assert_eq!(
        (own.positive_spans, own.positive_deltas),
        twin::spans(&[(-1, 1), (0, 2), (1, 12)].into())
    );
    for unfit in
        [r#""scale": -5, "count": 15, "sum": 1"#, r#""count": 15"#, r#""count": 14, "sum": 1"#]
    {
        assert_eq!(convert(unfit), None);
    }
}

#[test]
fn an_exemplar_goes_to_its_bucket_and_keeps_its_ids_when_it_is_too_long() {
    let data = format!(
        r#""histogram": {{"aggregationTemporality": 2, "dataPoints": [{{"timeUnixNano": 9000000, "count": 2,
            "explicitBounds": [1], "bucketCounts": [1, 1], "exemplars": [
            {{"asDouble": 7, "spanId": "00f067aa0ba902b7", "filteredAttributes": [{{"key": "k", "value": {{"stringValue": "{}"}}}}]}},
            {{"asInt": 1, "timeUnixNano": 2000000, "filteredAttributes": [{{"key": "a.b", "value": {{"intValue": 3}}}}]}}]}}]}}"#,
        "x".repeat(120)
    );
    let all = as_two(&Codec::new(true).queue_otlp(&request_of(&data)));
    let exemplars: Vec<_> = all.into_iter().map(|series| series.exemplars).collect();
    let (low, high) = ((labels("a_b=3"), 1.0, 2), (labels("span_id=00f067aa0ba902b7"), 7.0, 9));
    assert_eq!(exemplars, [vec![low], vec![high], vec![]]);
}

#[test]
fn deltas_become_totals_that_restart_from_a_zero() {
    let point = |(start, time, value)| {
        format!(
            r#"{{"startTimeUnixNano": {start}000000, "timeUnixNano": {time}000000, "asInt": {value}}}"#
        )
    };
    let points = [(10, 20, 1), (20, 30, 2), (20, 30, 2), (50, 60, 4)].map(point).join(",");
    let data = format!(
        r#""sum": {{"aggregationTemporality": 1, "isMonotonic": true, "dataPoints": [{points}]}}"#
    );
    let all = as_two(&Codec::new(true).queue_otlp(&request_of(&data)));
    let samples = all.iter().map(|own| &own.samples[0]);
    let found: Vec<_> =
        samples.map(|own| (own.start, own.millis, f64::from_bits(own.value))).collect();
    assert_eq!(found, [(10, 20, 1.0), (10, 30, 3.0), (0, 50, 0.0), (50, 60, 4.0)]);
}

/// Prometheus's marker has neither a schema nor bounds.
#[test]
fn a_marker_ends_a_histogram_with_custom_bounds() {
    let live =
        Histogram { schema: -53, custom_values: vec![1.0], millis: 1, ..Histogram::default() };
    let marker = Histogram { sum: STALE.to_bits(), millis: 2, ..Histogram::default() };
    let request = twin::write_two(&[live, marker].map(|own| Series::native("h", own)));
    let (mut batch, mut store) = (Batch::default(), Store::new(1 << 20));
    remote_write::decode_v2(&request, &mut batch).unwrap().intern(&mut batch, &mut store);
    assert_eq!(batch.series()[0], batch.series()[1]);
    assert!(!batch.get(0).is_stale() && batch.get(1).is_stale());
}
