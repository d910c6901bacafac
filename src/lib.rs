//! gpupipe as a library, for a build with receivers or processors of your own.
//!
//! Implement [`Receiver`] or [`Processor`] for the type that your table of the config deserializes
//! into, add it to a [`Program`], and run that from `main`. `examples/custom.rs` does both.
//!
//! The library sets the global allocator, by which it keeps to `memory_limit`.

mod admin;
mod cli;
mod components;
mod config;
mod custom;
mod demo;
mod discover;
mod doctor;
mod explain;
mod handover;
mod heap;
mod logs;
mod preview;
mod reload;
mod service;
mod status;
mod telemetry;
mod terminal;

use cli::Failure;
pub use custom::{Error, Page, Processor, Program, Receiver, Series};
