//! A reference implementation of remote write 1.0 and 2.0 in `prost` structs, and a form of series
//! that is independent of the version.

use std::collections::BTreeMap;

use prost::Message;

use crate::support::prompb::Label;
use crate::support::sample::{Labels, labels};

pub(super) const V2: [(&str, &str); 2] = [
    ("content-type", "application/x-protobuf;proto=io.prometheus.write.v2.Request"),
    ("content-encoding", "snappy"),
];

#[derive(Clone, PartialEq, Message)]
pub(super) struct Sample {
    /// The bits of the `f64` value, so that a NaN equals itself.
    #[prost(fixed64, tag = 1)]
    pub value: u64,
    #[prost(int64, tag = 2)]
    pub millis: i64,
    #[prost(int64, tag = 3)]
    pub start: i64,
}

#[derive(Clone, PartialEq, Message)]
pub(super) struct Span {
    #[prost(sint32, tag = 1)]
    pub offset: i32,
    #[prost(uint32, tag = 2)]
    pub length: u32,
}

#[derive(Clone, PartialEq, Message)]
pub(super) struct Histogram {
    #[prost(uint64, tag = 1)]
    pub count: u64,
    #[prost(double, optional, tag = 2)]
    pub float_count: Option<f64>,
    #[prost(fixed64, tag = 3)]
    pub sum: u64,
    #[prost(sint32, tag = 4)]
    pub schema: i32,
    #[prost(double, tag = 5)]
    pub zero_threshold: f64,
    #[prost(uint64, tag = 6)]
    pub zero_count: u64,
    #[prost(message, repeated, tag = 8)]
    pub negative_spans: Vec<Span>,
    #[prost(sint64, repeated, tag = 9)]
    pub negative_deltas: Vec<i64>,
    #[prost(message, repeated, tag = 11)]
    pub positive_spans: Vec<Span>,
    #[prost(sint64, repeated, tag = 12)]
    pub positive_deltas: Vec<i64>,
    #[prost(double, repeated, tag = 13)]
    pub positive_counts: Vec<f64>,
    #[prost(int32, tag = 14)]
    pub reset_hint: i32,
    #[prost(int64, tag = 15)]
    pub millis: i64,
    #[prost(double, repeated, tag = 16)]
    pub custom_values: Vec<f64>,
    #[prost(int64, tag = 17)]
    pub start: i64,
}

/// Encodes bucket counts, by index, as a native histogram's spans and deltas. Each bucket gets a
/// separate span.
pub(super) fn spans(buckets: &BTreeMap<i32, i64>) -> (Vec<Span>, Vec<i64>) {
    let mut spans = Vec::new();
    let mut deltas = Vec::new();
    let mut next_index = 0;
    let mut last_count = 0;
    for (&index, &count) in buckets {
        spans.push(Span { offset: index - next_index, length: 1 });
        deltas.push(count - last_count);
        next_index = index + 1;
        last_count = count;
    }
    (spans, deltas)
}

impl Histogram {
    /// Rewrites the buckets in one form, so that equal histograms compare equal: no empty buckets,
    /// and a separate span for each bucket.
    fn canonical(mut self) -> Self {
        for (encoded_spans, deltas) in [
            (&mut self.negative_spans, &mut self.negative_deltas),
            (&mut self.positive_spans, &mut self.positive_deltas),
        ] {
            let mut index = 0;
            let mut count = 0;
            let mut buckets = BTreeMap::new();
            let mut unread = deltas.iter();
            for span in &*encoded_spans {
                index += span.offset;
                for _ in 0..span.length {
                    count += unread.next().unwrap();
                    if count > 0 {
                        buckets.insert(index, count);
                    }
                    index += 1;
                }
            }
            assert_eq!(unread.next(), None);
            (*encoded_spans, *deltas) = spans(&buckets);
        }
        self
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct Series {
    pub labels: Labels,
    pub samples: Vec<Sample>,
    pub histograms: Vec<Histogram>,
    /// Each exemplar's labels, value and timestamp in milliseconds.
    pub exemplars: Vec<(Labels, f64, i64)>,
    /// The metric's type, help text and unit.
    pub metadata: (i32, String, String),
    pub created: i64,
}

impl Series {
    pub(super) fn sample(series: &str, millis: i64, value: f64) -> Self {
        let samples = vec![Sample { value: value.to_bits(), millis, start: 0 }];
        Self { labels: labels(series), samples, ..Self::default() }
    }

    pub(super) fn native(series: &str, histogram: Histogram) -> Self {
        Self { labels: labels(series), histograms: vec![histogram], ..Self::default() }
    }

    pub(super) fn canonical(self) -> Self {
        Self { histograms: self.histograms.into_iter().map(Histogram::canonical).collect(), ..self }
    }
}

macro_rules! message {
    ($name:ident { $(($($attribute:tt)*) $field:ident: $type:ty,)* }) => {
        #[derive(Clone, PartialEq, Message)]
        struct $name { $(#[prost($($attribute)*)] $field: $type,)* }
    };
}

message!(RequestV1 {
    (message, repeated, tag = 1) series: Vec<SeriesV1>,
    (message, repeated, tag = 3) metadata: Vec<MetadataV1>,
});
message!(SeriesV1 {
    (message, repeated, tag = 1) labels: Vec<Label>,
    (message, repeated, tag = 2) samples: Vec<Sample>,
    (message, repeated, tag = 3) exemplars: Vec<ExemplarV1>,
    (message, repeated, tag = 4) histograms: Vec<Histogram>,
});
message!(ExemplarV1 {
    (message, repeated, tag = 1) labels: Vec<Label>,
    (double, tag = 2) value: f64,
    (int64, tag = 3) millis: i64,
});
message!(MetadataV1 {
    (int32, tag = 1) kind: i32,
    (string, tag = 2) family: String,
    (string, tag = 4) help: String,
    (string, tag = 5) unit: String,
});
message!(RequestV2 {
    (string, repeated, tag = 4) symbols: Vec<String>,
    (message, repeated, tag = 5) series: Vec<SeriesV2>,
});
message!(SeriesV2 {
    (uint32, repeated, tag = 1) labels: Vec<u32>,
    (message, repeated, tag = 2) samples: Vec<Sample>,
    (message, repeated, tag = 3) histograms: Vec<Histogram>,
    (message, repeated, tag = 4) exemplars: Vec<ExemplarV2>,
    (message, required, tag = 5) metadata: MetadataV2,
    (int64, tag = 6) created: i64,
});
message!(ExemplarV2 {
    (uint32, repeated, tag = 1) labels: Vec<u32>,
    (double, tag = 2) value: f64,
    (int64, tag = 3) millis: i64,
});
message!(MetadataV2 {
    (int32, tag = 1) kind: i32,
    (uint32, tag = 3) help: u32,
    (uint32, tag = 4) unit: u32,
});

/// Encodes series as a 1.0 request, leaving out their metadata.
pub(super) fn write_v1(all: &[Series]) -> Vec<u8> {
    let list =
        |labels: Labels| labels.into_iter().map(|(name, value)| Label { name, value }).collect();
    let exemplar = |(labels, value, millis)| ExemplarV1 { labels: list(labels), value, millis };
    let series = |Series { labels, samples, histograms, exemplars, .. }| {
        let exemplars = exemplars.into_iter().map(exemplar).collect();
        SeriesV1 { labels: list(labels), samples, exemplars, histograms }
    };
    RequestV1 { series: all.iter().cloned().map(series).collect(), metadata: vec![] }
        .encode_to_vec()
}

fn sorted(pairs: impl Iterator<Item = (String, String)>) -> Labels {
    let pairs: Vec<_> = pairs.collect();
    assert!(pairs.is_sorted_by(|a, b| a.0 < b.0), "{pairs:?}");
    pairs.into_iter().collect()
}

/// Decodes a 1.0 request into its series, and each family's metadata as `name type help unit`.
pub(super) fn read_v1(bytes: &[u8]) -> (Vec<Series>, Vec<String>) {
    let RequestV1 { series, metadata } = RequestV1::decode(bytes).unwrap();
    let map =
        |labels: Vec<Label>| sorted(labels.into_iter().map(|label| (label.name, label.value)));
    let one = |SeriesV1 { labels, samples, exemplars, histograms }| {
        let exemplars = exemplars.into_iter().map(|e| (map(e.labels), e.value, e.millis)).collect();
        Series { labels: map(labels), samples, histograms, exemplars, ..Series::default() }
            .canonical()
    };
    let line = |entry: MetadataV1| {
        format!("{} {} {} {}", entry.family, entry.kind, entry.help, entry.unit)
    };
    (series.into_iter().map(one).collect(), metadata.into_iter().map(line).collect())
}

pub(super) fn write_v2(all: &[Series]) -> Vec<u8> {
    let symbols = std::cell::RefCell::new(vec![String::new()]);
    let symbol = |text: String| {
        let mut symbols = symbols.borrow_mut();
        let at = symbols.iter().position(|known| *known == text).unwrap_or(symbols.len());
        if at == symbols.len() {
            symbols.push(text);
        }
        at as u32
    };
    let list = |labels: Labels| labels.into_iter().flat_map(<[_; 2]>::from).map(symbol).collect();
    let exemplar = |(labels, value, millis)| ExemplarV2 { labels: list(labels), value, millis };
    let one = |Series { labels, samples, histograms, exemplars, metadata, created }| SeriesV2 {
        labels: list(labels),
        samples,
        histograms,
        exemplars: exemplars.into_iter().map(exemplar).collect(),
        metadata: MetadataV2 {
            kind: metadata.0,
            help: symbol(metadata.1),
            unit: symbol(metadata.2),
        },
        created,
    };
    let series = all.iter().cloned().map(one).collect();
    RequestV2 { series, symbols: symbols.take() }.encode_to_vec()
}

pub(super) fn read_v2(bytes: &[u8]) -> Vec<Series> {
    let RequestV2 { symbols, series } = RequestV2::decode(bytes).unwrap();
    assert_eq!(symbols[0], "");
    let text = |at: u32| symbols[at as usize].clone();
    let map =
        |labels: Vec<u32>| sorted(labels.chunks(2).map(|pair| (text(pair[0]), text(pair[1]))));
    let one = |SeriesV2 { labels, samples, histograms, exemplars, metadata, created }| {
        assert!(samples.is_empty() != histograms.is_empty());
        let exemplars = exemplars.into_iter().map(|e| (map(e.labels), e.value, e.millis)).collect();
        let metadata = (metadata.kind, text(metadata.help), text(metadata.unit));
        Series { labels: map(labels), samples, histograms, exemplars, metadata, created }
            .canonical()
    };
    series.into_iter().map(one).collect()
}
