//! gpupipe as a library, for a build with receivers or processors of your own.
//!
//! Implement [`Receiver`] or [`Processor`] for the type that your table of the config deserializes
//! into, add it to a [`Program`], and run that from `main`. `examples/custom.rs` does both.
//!
//! The library sets the global allocator, which measures the heap to enforce `memory_limit`.

mod admin;
mod cli;
mod components;
mod config;
mod custom;
mod demo;
mod discover;
mod doctor;
#[cfg(feature = "fuzzing")]
pub mod fuzzing;
mod handover;
mod heap;
mod logs;
mod reload;
mod service;
#[cfg(test)]
mod simulation;
mod telemetry;

pub use custom::{Error, Page, Processor, Program, Receiver, Series};
