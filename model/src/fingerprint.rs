//! Names a series by its content, for state that must outlast its place in the store, or the
//! process.

use std::hash::{BuildHasher, RandomState};

use siphasher::sip::SipHasher13;
use smallvec::SmallVec;

use crate::store::SeriesView;
use crate::{Kind, Metric, PROMETHEUS_TYPE_KEY};

/// Senders choose the labels, so the hash has a key. Checkpoints hold that and the fingerprints, so
/// what goes into the hash must never change.
#[derive(Clone, Copy)]
pub struct Fingerprints(pub u64, pub u64);

impl Default for Fingerprints {
    fn default() -> Self {
        let random = || RandomState::new().hash_one(());
        Self(random(), random())
    }
}

impl Fingerprints {
    pub fn of_words<'a>(self, words: impl IntoIterator<Item = &'a str>) -> u64 {
        let mut bytes = SmallVec::<[u8; 512]>::new();
        for word in words {
            bytes.extend_from_slice(word.as_bytes());
            // No text has this byte.
            bytes.push(0xff);
        }
        SipHasher13::new_with_keys(self.0, self.1).hash(&bytes)
    }

    /// Equal for series that differ only in how their metric is described.
    pub fn of(self, series: &SeriesView<'_>) -> u64 {
        let scope = series.origin.scope.iter().flat_map(|scope| {
            let attributes = scope.attributes.pairs().flat_map(<[_; 2]>::from);
            [&*scope.name, &scope.version].into_iter().chain(attributes)
        });
        let labels = series.labels().flat_map(|label| [label.key, label.value]);
        self.of_words(metric_words(series.metric).into_iter().chain(labels).chain(scope))
    }
}

/// What a backend's name for the metric is made from.
fn metric_words(metric: &Metric) -> [&str; 3] {
    let kind = match metric.kind {
        Kind::Histogram(_) => "histogram",
        Kind::ExponentialHistogram(_) => "exponential",
        Kind::Summary => "summary",
        Kind::Prometheus(_) => return [&metric.name, "", ""],
        _ if metric.metadata.get(PROMETHEUS_TYPE_KEY).is_some() => return [&metric.name, "", ""],
        Kind::Gauge => "gauge",
        Kind::Sum { .. } => "sum",
    };
    [&metric.name, kind, &metric.unit]
}
