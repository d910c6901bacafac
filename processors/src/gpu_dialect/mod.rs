//! The `gpu_dialect` processor, which turns the portable schema into the names, labels and units of
//! dcgm-exporter or of OpenTelemetry.
//!
//! An input series is planned once. It is planned again when its device's holders change, or when a
//! label that it takes from its card's `gpu_info` changes. A series that the dialect has no name for
//! passes through.
//!
//! A reading of a whole card stays one series. dcgm-exporter repeats such readings for each MIG
//! instance, which makes sums too high.
//!
//! Start reading at [`processor`], which follows a batch and a tick through the other files.

mod card;
mod config;
mod dcgm;
mod dcgm_labels;
mod dialect;
mod event_counts;
mod events;
mod holders;
mod otel;
mod plan;
mod processor;
#[cfg(test)]
mod recovery_tests;
mod reload;
mod series;
mod state;
#[cfg(test)]
mod tests;
mod translator;

pub use config::Config;
