//! Checks the remote write 1.0 and 2.0 codecs against the reference implementation.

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
use super::reference::{self, Histogram, Sample, Series};
use crate::support::otlp::every_type_json;
use crate::support::sample::{STALE, labels};

type Decode = for<'a> fn(&'a [u8], &mut Batch) -> Result<Request<'a>, DecodeError>;

/// Decodes requests, and encodes them in the form that the remote write exporter queues.
struct Codec {
    store: Store,
    encoder: RemoteWriteEncoder,
}

impl Codec {
    fn new(for_v2: bool) -> Self {
        let resource_attributes = ResourceAttributes::Labels;
        let options = Options { suffixes: true, scope_labels: false, resource_attributes };
        let extras = Extras { for_v2, metadata: true, exemplars: true, native_histograms: true };
        Self {
            store: Store::new(1 << 20),
            encoder: RemoteWriteEncoder::with_extras(options, extras),
        }
    }

    fn queue(&mut self, decode: Decode, request: &[u8]) -> Result<Vec<u8>, DecodeError> {
        let mut batch = Batch::default();
        decode(request, &mut batch)?.intern(&mut batch, &mut self.store);
        Ok(encode(&mut self.encoder, &batch, &self.store))
    }

    fn queue_otlp(&mut self, text: &str) -> Vec<u8> {
        let mut batch = Batch::default();
        let request = json::to_protobuf(text.as_bytes()).unwrap();
        otlp::decode(&request, &mut batch).unwrap().intern(&mut batch, &mut self.store);
        encode(&mut self.encoder, &batch, &self.store)
    }
}

/// The series of a queued chunk, after its conversion to a 2.0 request.
fn as_v2(queued: &[u8]) -> Vec<Series> {
    reference::read_v2(&remote_write::to_v2(queued).unwrap().0)
}

fn histogram() -> impl Strategy<Value = Histogram> {
    let side = |range| btree_map(range, 0..1000i64, 0..6);
    let of = |positive: BTreeMap<i32, i64>, negative: BTreeMap<i32, i64>, zero_count| {
        let count = positive.values().chain(negative.values()).sum::<i64>() as u64 + zero_count;
        let (positive_spans, positive_deltas) = reference::spans(&positive);
        let (negative_spans, negative_deltas) = reference::spans(&negative);
        let totals = Histogram { count, zero_count, sum: 2.5f64.to_bits(), ..Histogram::default() };
        Histogram { positive_spans, positive_deltas, negative_spans, negative_deltas, ..totals }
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

/// Generates series of one point each, at increasing times.
fn request() -> impl Strategy<Value = Vec<Series>> {
    let value = prop_oneof![any::<u64>(), Just(STALE.to_bits()), Just(0)];
    let exemplar =
        select(&["", "trace_id=4bf92f3577b34da6a3ce929d0e0e4736 k=é", "span_id=short"][..]);
    let pairs = select(&["", "UUID=a", "UUID=b k.8=é", "a=__name__"][..]);
    let series = (pairs, value, proptest::option::of(histogram()), vec(exemplar, 0..3), 0..3i64);
    let one = |((pairs, value, histogram, exemplars, start), nth): ((_, _, _, Vec<_>, _), i64)| {
        let millis = 100 * nth;
        let (mut series, kind) = match histogram {
            Some(histogram) => (
                Series::native(&format!("h.é {pairs}"), Histogram { millis, start, ..histogram }),
                3,
            ),
            None => {
                let samples = vec![Sample { value, millis, start }];
                (
                    Series {
                        labels: labels(&format!("m_total {pairs}")),
                        samples,
                        ..Series::default()
                    },
                    1,
                )
            }
        };
        series.exemplars =
            exemplars.into_iter().map(|text| (labels(text), 0.5, millis - 1)).collect();
        Series { metadata: (kind, "Help.".into(), "seconds".into()), created: start, ..series }
    };
    vec(series, 0..8).prop_map(move |all| all.into_iter().zip(1..).map(one).collect())
}

/// The series without what a 1.0 series cannot carry: start times and metadata.
fn plain(all: &[Series]) -> Vec<Series> {
    let plain = |mut series: Series| {
        for sample in &mut series.samples {
            sample.start = 0;
        }
        for histogram in &mut series.histograms {
            histogram.start = 0;
        }
        Series { metadata: Default::default(), created: 0, ..series }.canonical()
    };
    all.iter().cloned().map(plain).collect()
}

proptest! {
    #![proptest_config(ProptestConfig { failure_persistence: None, ..ProptestConfig::default() })]

    /// Tests that series keep their contents when they are converted between remote write 1.0 and
    /// 2.0. Each request is decoded twice, so that the second pass uses the caches.
    #[test]
    fn everything_crosses_from_each_version_to_each(all in request()) {
        let mut codec = Codec::new(true);
        let expected: Vec<_> = all.iter().cloned().map(Series::canonical).collect();
        for _ in 0..2 {
            let queued = codec.queue(remote_write::decode_v2, &reference::write_v2(&all)).unwrap();
            prop_assert_eq!(&as_v2(&queued), &expected);
            prop_assert_eq!(reference::read_v1(&queued).0, plain(&all));
            prop_assert_eq!(reference::read_v1(&Downgrade::default().request(&queued).unwrap()).0, plain(&all));

            let queued = codec.queue(remote_write::decode, &reference::write_v1(&plain(&all))).unwrap();
            prop_assert_eq!(plain(&as_v2(&queued)), plain(&all));
        }
    }

    /// Tests that a request decodes alike in either of two layouts. Prometheus sends exemplars in
    /// separate entries and puts the start time on the series. The other layout keeps exemplars
    /// with their samples, and puts the start time on the sample.
    #[test]
    fn exemplars_and_start_times_are_found_in_either_place(all in request()) {
        let mut apart = plain(&all);
        for (series, whole) in apart.iter_mut().zip(&all) {
            (series.exemplars, series.created, series.metadata) = (vec![], whole.created, whole.metadata.clone());
        }
        apart.extend(all.iter().map(|series| Series { samples: vec![], histograms: vec![], ..series.clone() }));
        let queue = |all| Codec::new(true).queue(remote_write::decode_v2, &reference::write_v2(all)).unwrap();
        prop_assert_eq!(as_v2(&queue(&apart)), as_v2(&queue(&all)));
    }

    #[test]
    fn damage_never_panics_or_spreads(all in request(), damage in vec(any::<(Index, u8)>(), 1..4)) {
        let requests = [(remote_write::decode as Decode, reference::write_v1(&all)), (remote_write::decode_v2, reference::write_v2(&all))];
        for (decode, mut bytes) in requests {
            bytes.extend([0x78, 0]);
            for (index, byte) in &damage {
                *index.get_mut(&mut bytes) = *byte;
            }
            if let Ok(queued) = Codec::new(true).queue(decode, &bytes) {
                prop_assert!(as_v2(&queued).iter().all(|series| series.labels.contains_key("__name__")));
            }
        }
    }
}

/// Tests that a fixed remote write chunk is read and written as it always was. Such chunks are
/// stored in the disk queue, so every release must read them the same way.
#[test]
fn a_queued_chunk_reads_the_same_in_every_release() {
    let queued =
        b"\x0a\x27\x0a\x0d\x0a\x08__name__\x12\x01m\x12\x0b\x09\0\0\0\0\0\0\xf0\x3f\x10\x09\
                   \x72\x07\x08\x01\x22\x03How\x78\x05";
    let mut series = Series { created: 5, ..Series::sample("m", 9, 1.0) };
    series.samples[0].start = 5;
    series.metadata = (1, "How".into(), String::new());
    assert_eq!(as_v2(queued), [series.clone()]);
    let written = Codec::new(true).queue(remote_write::decode_v2, &reference::write_v2(&[series]));
    assert_eq!(written.unwrap(), queued);
}

#[test]
fn metadata_goes_out_once_a_period_in_v1() {
    let expected = [
        "hw_power_watts 2 Power. watts",
        "hw_energy_joules_total 1 Energy. joules",
        "step_duration_seconds 3 Steps. seconds",
        "token_duration_seconds 3  seconds",
        "load_duration_seconds 5 Loads. seconds",
    ];
    let mut codec = Codec::new(false);
    let described =
        |codec: &mut Codec| reference::read_v1(&codec.queue_otlp(&every_type_json(1))).1;
    assert_eq!(described(&mut codec), expected);
    assert_eq!(described(&mut codec), [""; 0]);
    codec.encoder.sweep();
    assert_eq!(described(&mut codec), expected);

    let queued = Codec::new(true).queue_otlp(&every_type_json(1));
    let mut downgrade = Downgrade::default();
    let mut first = reference::read_v1(&downgrade.request(&queued).unwrap()).1;
    first.dedup();
    assert_eq!(first, expected);
    assert_eq!(reference::read_v1(&downgrade.request(&queued).unwrap()).1, [""; 0]);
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
        as_v2(&Codec::new(true).queue_otlp(&request_of(&data)))
            .pop()
            .map(|series| series.histograms[0].clone())
    };
    let histogram = convert(r#""scale": 9, "count": 15, "sum": 1"#).unwrap();
    assert_eq!((histogram.schema, histogram.zero_threshold), (8, 1e-128));
    assert_eq!(
        (histogram.positive_spans, histogram.positive_deltas),
        reference::spans(&[(-1, 1), (0, 2), (1, 12)].into())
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
    let all = as_v2(&Codec::new(true).queue_otlp(&request_of(&data)));
    let exemplars: Vec<_> = all.into_iter().map(|series| series.exemplars).collect();
    let low = (labels("a_b=3"), 1.0, 2);
    let high = (labels("span_id=00f067aa0ba902b7"), 7.0, 9);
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
    let all = as_v2(&Codec::new(true).queue_otlp(&request_of(&data)));
    let samples = all.iter().map(|series| &series.samples[0]);
    let found: Vec<_> =
        samples.map(|sample| (sample.start, sample.millis, f64::from_bits(sample.value))).collect();
    assert_eq!(found, [(0, 11, 0.0), (10, 20, 1.0), (10, 30, 3.0), (0, 50, 0.0), (50, 60, 4.0)]);
}

/// Prometheus's stale marker for a histogram has no schema or bounds, and must still end the series
/// that has them.
#[test]
fn a_marker_ends_a_histogram_with_custom_bounds() {
    let live =
        Histogram { schema: -53, custom_values: vec![1.0], millis: 1, ..Histogram::default() };
    let marker = Histogram { sum: STALE.to_bits(), millis: 2, ..Histogram::default() };
    let request =
        reference::write_v2(&[live, marker].map(|histogram| Series::native("h", histogram)));
    let mut batch = Batch::default();
    let mut store = Store::new(1 << 20);
    remote_write::decode_v2(&request, &mut batch).unwrap().intern(&mut batch, &mut store);
    assert_eq!(batch.series()[0], batch.series()[1]);
    assert!(!batch.get(0).is_stale() && batch.get(1).is_stale());
}
