//! What a point and its series are made of: all of OTLP metrics, and Prometheus samples.

mod batch;
mod drafts;
mod labels;
mod metric;
mod origin;
mod point;
mod time;

pub use batch::Batch;
pub(crate) use drafts::Draft;
pub use drafts::{Drafting, Drafts};
pub use labels::{Attribute, Label, Labels, RepeatedLabel, Typed};
pub use metric::{
    FamilyType, Kind, Metric, PROMETHEUS_NATIVE_KEY, PROMETHEUS_TYPE_KEY, Temporality,
};
pub use origin::{EntityRef, Origin, Resource, Scope};
pub use point::{
    Buckets, Exemplar, ExponentialHistogram, Histogram, Number, Point, STALE_NAN, Stats, Summary,
    Value,
};
pub use time::Timestamp;

/// The label under which processors and Prometheus see a metric's name.
pub const NAME_LABEL: &str = "__name__";
