//! The data model, the component traits and the engine that joins them.
//!
//! A series is interned once in the [`Store`](store::Store) and is a small handle from then on.
//! Points move in [`Batch`](model::Batch)es. Components decide what to do with a series
//! when they first see it, and keep that plan in a [`SeriesMap`](store::SeriesMap).
//!
//! This crate knows no component.

pub mod beat;
pub mod component;
pub mod config;
pub mod cumulative;
pub mod engine;
pub mod ledger;
pub mod matching;
pub mod memory;
pub mod model;
pub mod shard;
pub mod store;
pub mod throttle;
