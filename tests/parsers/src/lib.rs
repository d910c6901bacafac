//! The properties of every parser that is written in this repository, as checks on arbitrary bytes.
//!
//! This crate's test runs the checks on seeded mutations, and `fuzz/` runs them under libFuzzer.
#![allow(clippy::unwrap_used, reason = "a check reports a failed property by panicking")]

mod config;
mod discovery;
mod http;
mod machine;
mod otlp;
mod parser;
mod points;
mod preview;
mod queue;
mod remote_write;
mod round_trip;
mod secrets;
#[cfg(test)]
mod tests;
mod text;

pub use parser::Parser;

/// A group of parsers that the fuzzer runs together. Small parsers share a target.
pub struct Target {
    /// The name by which `scripts/fuzz` selects the target.
    pub name: &'static str,
    /// The target's parsers. The first byte of a fuzzer's input chooses among them.
    pub parsers: &'static [Parser],
}

/// Every fuzz target.
pub const TARGETS: &[Target] = &[
    Target { name: "text", parsers: text::PARSERS },
    Target { name: "config", parsers: config::PARSERS },
    Target { name: "machine", parsers: machine::PARSERS },
    Target { name: "discovery", parsers: discovery::PARSERS },
    Target { name: "preview", parsers: preview::PARSERS },
    Target { name: "http", parsers: http::PARSERS },
    Target { name: "secrets", parsers: secrets::PARSERS },
    Target { name: "otlp_json", parsers: otlp::JSON },
    Target { name: "otlp", parsers: otlp::PROTOBUF },
    Target { name: "remote_write", parsers: remote_write::PARSERS },
    Target { name: "queue", parsers: queue::PARSERS },
];
