//! gpupipe's data model, which holds all of OTLP metrics and Prometheus samples. It does no I/O.
//!
//! A [`Batch`] is a table of [`Point`]s. Each point names its series by an id, and the [`store`]
//! maps that id to the series' three parts: a [`Metric`], an [`Origin`] and its [`Labels`].
//!
//! | Module | What it owns |
//! |---|---|
//! | [`store`] | Interned series, their eviction, and arrays indexed by series |
//! | [`identity`] | When two series are the same: as received, and as a backend sees them |
//! | [`counter`] | The increase of a counter or histogram, across resets |
//! | [`histogram`] | Adding and subtracting histograms, explicit and exponential |
//! | [`cumulative`] | Running totals of delta series |
//! | [`matching`] | PromQL selectors and RE2 regular expressions |
//! | [`state`] | Storing components' state and batches, with the series that they name |
//! | [`time`] | Timestamps, and the durations on which all components must agree |
//!
//! [`LabelScratch`] lets decoders find a known label set without allocating. [`from_text`] and
//! [`schema!`] serve config values that are written as text.

pub mod counter;
pub mod cumulative;
pub mod histogram;
pub mod identity;
pub mod matching;
pub mod state;
pub mod store;
pub mod time;

mod batch;
mod labels;
mod metric;
mod origin;
mod point;
mod scratch;
mod series_id;
mod text_value;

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
pub use scratch::{LabelScratch, ScratchWriter};
pub use text_value::from_text;
pub use time::Timestamp;

/// The label under which processors and Prometheus see a metric's name.
pub const NAME_LABEL: &str = "__name__";
