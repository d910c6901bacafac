//! What a point and its series are made of: all of OTLP metrics, and Prometheus samples.

pub mod counter;
pub mod cumulative;
pub mod fingerprint;
pub mod histogram;
pub mod matching;
pub mod store;

mod batch;
mod labels;
mod metric;
mod origin;
mod point;
mod scratch;
mod text_value;
pub mod time;

pub use batch::Batch;
pub use labels::{Attribute, Label, Labels, RepeatedLabel, Typed};
pub use metric::{
    FamilyType, Kind, Metric, PROMETHEUS_NATIVE_KEY, PROMETHEUS_TYPE_KEY, Temporality,
};
pub use origin::{EntityRef, Origin, Resource, Scope};
pub use point::{
    Buckets, Exemplar, ExponentialHistogram, Histogram, Number, Point, STALE_NAN, Stats, Summary,
    Value,
};
pub(crate) use scratch::ScratchLabels;
pub use scratch::{LabelScratch, ScratchWriter};
pub use text_value::from_text;
pub use time::Timestamp;

/// The label under which processors and Prometheus see a metric's name.
pub const NAME_LABEL: &str = "__name__";
