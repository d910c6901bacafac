//! A series' backend identity as a stable hash, for state that must outlast the series' place in
//! the store, or the process.
//!
//! Checkpoints hold a key and the fingerprints made with it, so the hash input for a given key must
//! never change. The key therefore says which input it goes with:
//! - A key that has [`KEY_MARK`] hashes exactly a [`BackendSeries`]. Every new key has the mark.
//! - A key without the mark comes from a checkpoint of an earlier release. Its input leaves out a
//!   label's place and type, hidden resource attributes, and temporality, so two series can share a
//!   fingerprint.
//!
//! For a Prometheus series with no resource or scope, the two inputs are the same bytes.

use std::hash::{BuildHasher, RandomState};

use siphasher::sip::SipHasher13;
use smallvec::SmallVec;

use serde::{Deserialize, Serialize};

use super::backend::BackendSeries;
use crate::store::SeriesView;
use crate::{Kind, Labels, Metric, PROMETHEUS_TYPE_KEY, Typed};

/// A constant that marks a hash key as using the current form of hash input. It fills the high 32
/// bits of the second half of every new key; the other 96 bits are random.
const KEY_MARK: u64 = u32::from_be_bytes(*b"gpi2") as u64;

/// Makes fingerprints under a secret key, which is its two fields. Senders choose the labels, and
/// without the key they cannot choose two series that collide.
#[derive(Clone, Copy, Deserialize, Serialize)]
pub struct Fingerprints(pub u64, pub u64);

/// Draws a new random key.
impl Default for Fingerprints {
    fn default() -> Self {
        let random = || RandomState::new().hash_one(());
        Self(random(), KEY_MARK << 32 | random() >> 32)
    }
}

impl Fingerprints {
    /// The fingerprint of a sequence of strings.
    pub fn of_words<'a>(self, words: impl IntoIterator<Item = &'a str>) -> u64 {
        let mut input = HashInput::default();
        for word in words {
            input.word(word);
        }
        self.hash(&input)
    }

    /// The fingerprint of a series' backend identity.
    pub fn of(self, series: &SeriesView<'_>) -> u64 {
        if self.1 >> 32 != KEY_MARK {
            return self.of_with_unmarked_key(series);
        }
        let mut input = HashInput::default();
        input.series(BackendSeries::of(series));
        self.hash(&input)
    }

    fn of_with_unmarked_key(self, series: &SeriesView<'_>) -> u64 {
        let scope = series.origin.scope.iter().flat_map(|scope| {
            let attributes = scope.attributes.pairs().flat_map(<[_; 2]>::from);
            [&*scope.name, &scope.version].into_iter().chain(attributes)
        });
        let labels = series.labels().flat_map(|label| [label.key, label.value]);
        self.of_words(unmarked_metric_words(series.metric).into_iter().chain(labels).chain(scope))
    }

    fn hash(self, input: &HashInput) -> u64 {
        SipHasher13::new_with_keys(self.0, self.1).hash(&input.0)
    }
}

/// The name, kind and unit of a metric, as earlier releases hashed them. This is used with a key
/// from an old checkpoint, which lacks [`KEY_MARK`].
fn unmarked_metric_words(metric: &Metric) -> [&str; 3] {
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

/// The bytes to be hashed. Different values never give the same bytes.
#[derive(Default)]
struct HashInput(SmallVec<[u8; 512]>);

impl HashInput {
    /// Appends a string, and ends it with the byte 0xff, which cannot occur in UTF-8 text.
    fn word(&mut self, word: &str) {
        self.0.extend_from_slice(word.as_bytes());
        self.0.push(0xff);
    }

    /// Appends the byte 0xfe, a letter that says what follows, and a number. This cannot be
    /// mistaken for a string, since 0xfe does not occur in UTF-8 text.
    fn tag(&mut self, letter: u8, number: u64) {
        self.0.extend_from_slice(&[0xfe, letter]);
        self.0.extend_from_slice(&number.to_le_bytes());
    }

    fn series(&mut self, series: BackendSeries<'_>) {
        let BackendSeries { name, kind, unit, attrs, resource, scope, scope_schema_url } = series;
        self.word(name);
        self.word(match kind {
            None | Some(Kind::Prometheus(_)) => "",
            Some(Kind::Gauge) => "gauge",
            Some(Kind::Sum { monotonic: true, .. }) => "counter",
            Some(Kind::Sum { monotonic: false, .. }) => "sum",
            Some(Kind::Histogram(_)) => "histogram",
            Some(Kind::ExponentialHistogram(_)) => "exponential",
            Some(Kind::Summary) => "summary",
        });
        self.word(unit);
        if let Some(attrs) = attrs {
            self.labels(attrs);
        }
        if let Some(temporality) = kind.and_then(Kind::temporality) {
            self.tag(b'T', temporality.0 as u64);
        }
        if let Some(resource) = resource {
            self.tag(b'R', 0);
            self.labels(resource);
        }
        if let Some(scope) = scope {
            self.tag(b'S', 0);
            self.word(scope.name);
            self.word(scope.version);
            self.labels(scope.attributes);
        }
        if !scope_schema_url.is_empty() {
            self.tag(b'U', 0);
            self.word(scope_schema_url);
        }
    }

    fn labels(&mut self, labels: &Labels) {
        for label in labels.iter() {
            self.word(label.key);
            self.word(label.value);
            if let Some(typed) = label.typed {
                self.typed(typed);
            }
        }
    }

    fn typed(&mut self, value: &Typed) {
        match value {
            Typed::Missing => self.tag(b'n', 0),
            Typed::Empty => self.tag(b'e', 0),
            Typed::Bool(value) => self.tag(b'b', u64::from(*value)),
            Typed::Int(value) => self.tag(b'i', *value as u64),
            Typed::Double(bits) => self.tag(b'd', *bits),
            Typed::String(text) => {
                self.tag(b's', 0);
                self.word(text);
            }
            Typed::Bytes(bytes) => {
                self.tag(b'y', bytes.len() as u64);
                self.0.extend_from_slice(bytes);
            }
            Typed::Array(items) => {
                self.tag(b'a', items.len() as u64);
                for item in items {
                    self.typed(item);
                }
            }
            Typed::Map(pairs) => {
                self.tag(b'm', pairs.len() as u64);
                for (key, value) in pairs {
                    self.word(key);
                    self.typed(value);
                }
            }
        }
    }
}
