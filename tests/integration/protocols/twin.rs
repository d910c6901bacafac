//! Both versions of remote write in `prost` structs, and series in a form that is free of either.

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
    /// The bits, so that a NaN equals itself.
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

/// A span for each bucket, and the deltas.
pub(super) fn spans(buckets: &BTreeMap<i32, i64>) -> (Vec<Span>, Vec<i64>) {
    let (mut next, mut last) = (0, 0);
    let one = |(&index, &count)| {
        let offset = index - std::mem::replace(&mut next, index + 1);
        (Span { offset, length: 1 }, count - std::mem::replace(&mut last, count))
    };
    buckets.iter().map(one).unzip()
}

impl Histogram {
    /// The same buckets, with the empty ones left out and a span for each of the others.
    fn canonical(mut self) -> Self {
        for (own, deltas) in [
            (&mut self.negative_spans, &mut self.negative_deltas),
            (&mut self.positive_spans, &mut self.positive_deltas),
        ] {
            let (mut index, mut count, mut buckets) = (0, 0, BTreeMap::new());
            let mut unread = deltas.iter();
            for span in &*own {
                index += span.offset;
                for _ in 0..span.length {
                    count += unread.next().unwrap();
                    buckets.extend((count > 0).then_some((index, count)));
                    index += 1;
                }
            }
            assert_eq!(unread.next(), None);
            (*own, *deltas) = spans(&buckets);
        }
        self
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct Series {
    pub labels: Labels,
    pub samples: Vec<Sample>,
    pub histograms: Vec<Histogram>,
    /// Labels, value and time.
    pub exemplars: Vec<(Labels, f64, i64)>,
    /// Type, help and unit.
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

message!(RequestOne {
    (message, repeated, tag = 1) series: Vec<SeriesOne>,
    (message, repeated, tag = 3) metadata: Vec<MetadataOne>,
});
message!(SeriesOne {
    (message, repeated, tag = 1) labels: Vec<Label>,
    (message, repeated, tag = 2) samples: Vec<Sample>,
    (message, repeated, tag = 3) exemplars: Vec<ExemplarOne>,
    (message, repeated, tag = 4) histograms: Vec<Histogram>,
});
message!(ExemplarOne {
    (message, repeated, tag = 1) labels: Vec<Label>,
    (double, tag = 2) value: f64,
    (int64, tag = 3) millis: i64,
});
message!(MetadataOne {
    (int32, tag = 1) kind: i32,
    (string, tag = 2) family: String,
    (string, tag = 4) help: String,
    (string, tag = 5) unit: String,
});
message!(RequestTwo {
    (string, repeated, tag = 4) symbols: Vec<String>,
    (message, repeated, tag = 5) series: Vec<SeriesTwo>,
});
message!(SeriesTwo {
    (uint32, repeated, tag = 1) labels: Vec<u32>,
    (message, repeated, tag = 2) samples: Vec<Sample>,
    (message, repeated, tag = 3) histograms: Vec<Histogram>,
    (message, repeated, tag = 4) exemplars: Vec<ExemplarTwo>,
    (message, required, tag = 5) metadata: MetadataTwo,
    (int64, tag = 6) created: i64,
});
message!(ExemplarTwo {
    (uint32, repeated, tag = 1) labels: Vec<u32>,
    (double, tag = 2) value: f64,
    (int64, tag = 3) millis: i64,
});
message!(MetadataTwo {
    (int32, tag = 1) kind: i32,
    (uint32, tag = 3) help: u32,
    (uint32, tag = 4) unit: u32,
});

/// Without metadata.
pub(super) fn write_one(all: &[Series]) -> Vec<u8> {
    let list =
        |labels: Labels| labels.into_iter().map(|(name, value)| Label { name, value }).collect();
    let exemplar = |(labels, value, millis)| ExemplarOne { labels: list(labels), value, millis };
    let series = |Series { labels, samples, histograms, exemplars, .. }| {
        let exemplars = exemplars.into_iter().map(exemplar).collect();
        SeriesOne { labels: list(labels), samples, exemplars, histograms }
    };
    RequestOne { series: all.iter().cloned().map(series).collect(), metadata: vec![] }
        .encode_to_vec()
}

fn sorted(pairs: impl Iterator<Item = (String, String)>) -> Labels {
    let pairs: Vec<_> = pairs.collect();
    assert!(pairs.is_sorted_by(|a, b| a.0 < b.0), "{pairs:?}");
    pairs.into_iter().collect()
}

/// The series, and each family's metadata as `name type help unit`.
pub(super) fn read_one(bytes: &[u8]) -> (Vec<Series>, Vec<String>) {
    let RequestOne { series, metadata } = RequestOne::decode(bytes).unwrap();
    let map = |labels: Vec<Label>| sorted(labels.into_iter().map(|own| (own.name, own.value)));
    let one = |SeriesOne { labels, samples, exemplars, histograms }| {
        let exemplars = exemplars.into_iter().map(|e| (map(e.labels), e.value, e.millis)).collect();
        Series { labels: map(labels), samples, histograms, exemplars, ..Series::default() }
            .canonical()
    };
    let line = |own: MetadataOne| format!("{} {} {} {}", own.family, own.kind, own.help, own.unit);
    (series.into_iter().map(one).collect(), metadata.into_iter().map(line).collect())
}

pub(super) fn write_two(all: &[Series]) -> Vec<u8> {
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
    let exemplar = |(labels, value, millis)| ExemplarTwo { labels: list(labels), value, millis };
    let one = |Series { labels, samples, histograms, exemplars, metadata, created }| SeriesTwo {
        labels: list(labels),
        samples,
        histograms,
        exemplars: exemplars.into_iter().map(exemplar).collect(),
        metadata: MetadataTwo {
            kind: metadata.0,
            help: symbol(metadata.1),
            unit: symbol(metadata.2),
        },
        created,
    };
    let series = all.iter().cloned().map(one).collect();
    RequestTwo { series, symbols: symbols.take() }.encode_to_vec()
}

pub(super) fn read_two(bytes: &[u8]) -> Vec<Series> {
    let RequestTwo { symbols, series } = RequestTwo::decode(bytes).unwrap();
    assert_eq!(symbols[0], "");
    let text = |at: u32| symbols[at as usize].clone();
    let map = |labels: Vec<u32>| sorted(labels.chunks(2).map(|own| (text(own[0]), text(own[1]))));
    let one = |SeriesTwo { labels, samples, histograms, exemplars, metadata, created }| {
        assert!(samples.is_empty() != histograms.is_empty());
        let exemplars = exemplars.into_iter().map(|e| (map(e.labels), e.value, e.millis)).collect();
        let metadata = (metadata.kind, text(metadata.help), text(metadata.unit));
        Series { labels: map(labels), samples, histograms, exemplars, metadata, created }
            .canonical()
    };
    series.into_iter().map(one).collect()
}
