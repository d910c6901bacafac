//! The component traits, and the engine that joins them.
//!
//! A series is interned once in the [`Store`](gpupipe_model::store::Store) and is a small handle from then on.
//! Points move in [`Batch`](gpupipe_model::Batch)es. Components decide what to do with a series
//! when they first see it, and keep that plan in a [`SeriesMap`](gpupipe_model::store::SeriesMap).
//!
//! This crate depends on no particular receiver, processor or exporter.

pub mod component;
pub mod config;
pub mod disk;
pub mod engine;
pub mod memory;
pub mod metrics;
pub mod shard;
mod shared;
mod state_dir;
pub mod throttle;
pub mod ticker;
