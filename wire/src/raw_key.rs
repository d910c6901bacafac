//! The kinds of raw-bytes cache key.
//!
//! The store caches a parsed name or label set under the bytes that it arrived in. The same bytes
//! can mean different things to two decoders, so each key is tagged with its kind.
use gpupipe_model::store::Syntax;

/// The format of a raw-bytes cache key. All kinds are listed here, so that no two share a number.
#[derive(Clone, Copy)]
pub(crate) enum RawKeyKind {
    /// A name or label set of remote write 1.0.
    RemoteWriteV1,
    /// An OTLP origin, metric or attribute set.
    Otlp,
    /// A name or label set on a text page.
    Text,
    /// The labels of a histogram on a text page, whose `le` is normalised.
    TextBucket,
    /// The labels of a summary on a text page, whose `quantile` is normalised.
    TextQuantile,
    /// A name or label set of remote write 2.0.
    RemoteWriteV2,
    /// A native histogram's kind, name, help and unit.
    NativeHistogram,
    /// The key is a histogram's name, and the cached value is that histogram's `_count` metric.
    CountOf,
}

impl From<RawKeyKind> for Syntax {
    fn from(kind: RawKeyKind) -> Self {
        Self(kind as u8)
    }
}
