//! When two series are the same series. There are two notions, and no code may define a third.
//!
//! **As received:** [`SeriesKey`](crate::store::SeriesKey). Everything that the sender gave counts,
//! down to an OTLP metric's description, so that OTLP passes through unchanged. The store gives each
//! key a [`SeriesId`](crate::store::SeriesId).
//!
//! **As a backend sees it:** [`BackendSeries`]. Descriptions and other annotations do not count.
//! Whatever counts, limits or adds up series must use this notion, in one of three forms:
//!
//! | To get | Use |
//! |---|---|
//! | an id, on the per-sample path | [`Identities::of`] |
//! | a hash, for this process only | `hasher.hash_one(BackendSeries::of(&view))` |
//! | a hash that a checkpoint can hold | [`Fingerprints::of`] |
//!
//! A label on the resource and the same label on the point make **two** series. An OTLP backend
//! keeps them apart, and so does Prometheus under `resource_attributes = "target_info"`, or when the
//! label is `service.name`. Only some exporter settings make them one. A processor cannot know the
//! exporter's settings, and to take two series for one would lose the samples of one of them.

mod backend;
mod fingerprint;
mod ids;
#[cfg(test)]
mod tests;

pub use backend::BackendSeries;
pub use fingerprint::Fingerprints;
pub use ids::Identities;
