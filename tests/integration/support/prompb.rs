//! Remote write 1.0 in `prost` structs: a reference implementation to check the hand-written codec
//! against.

use prost::Message;

use super::sample::Sample;

#[derive(Clone, PartialEq, Message)]
pub(crate) struct WriteRequest {
    #[prost(message, repeated, tag = "1")]
    pub timeseries: Vec<TimeSeries>,
}

#[derive(Clone, PartialEq, Message)]
pub(crate) struct TimeSeries {
    #[prost(message, repeated, tag = "1")]
    pub labels: Vec<Label>,
    #[prost(message, repeated, tag = "2")]
    pub samples: Vec<Point>,
}

#[derive(Clone, PartialEq, Message)]
pub(crate) struct Label {
    #[prost(string, tag = "1")]
    pub name: String,
    #[prost(string, tag = "2")]
    pub value: String,
}

#[derive(Clone, PartialEq, Message)]
pub(crate) struct Point {
    /// The sample's value. It is optional because `prost` would otherwise leave out a negative
    /// zero.
    #[prost(double, optional, tag = "1")]
    pub value: Option<f64>,
    #[prost(int64, tag = "2")]
    pub millis: i64,
}

impl WriteRequest {
    pub(crate) fn of(samples: &[Sample]) -> Self {
        let series = |Sample { labels, millis, value }: Sample| TimeSeries {
            labels: labels.into_iter().map(|(name, value)| Label { name, value }).collect(),
            samples: vec![Point { value: Some(value), millis }],
        };
        Self { timeseries: samples.iter().cloned().map(series).collect() }
    }

    pub(crate) fn samples(&self) -> Vec<Sample> {
        let mut samples = Vec::new();
        for TimeSeries { labels, samples: points } in &self.timeseries {
            let labels = labels.iter().map(|label| (label.name.clone(), label.value.clone()));
            samples.extend(points.iter().map(|point| Sample {
                labels: labels.clone().filter(|(_, value)| !value.is_empty()).collect(),
                millis: point.millis,
                value: point.value.unwrap_or_default(),
            }));
        }
        samples
    }

    /// Asserts what the specification requires of a sender: label names are sorted and unique, and
    /// no name or value is empty.
    pub(crate) fn assert_valid(&self) {
        for TimeSeries { labels, .. } in &self.timeseries {
            assert!(labels.is_sorted_by(|a, b| a.name < b.name), "{labels:?}");
            assert!(labels.iter().all(|l| !l.name.is_empty() && !l.value.is_empty()), "{labels:?}");
        }
    }
}

pub(crate) const HEADERS: [(&str, &str); 2] =
    [("content-type", "application/x-protobuf"), ("content-encoding", "snappy")];

pub(crate) fn snappy(plain: &[u8]) -> Vec<u8> {
    snap::raw::Encoder::new().compress_vec(plain).unwrap()
}

/// Sends `samples` by remote write, and returns the HTTP status.
pub(crate) fn write(url: &str, samples: &[Sample]) -> u16 {
    super::post(url, &HEADERS, &snappy(&WriteRequest::of(samples).encode_to_vec())).0
}
