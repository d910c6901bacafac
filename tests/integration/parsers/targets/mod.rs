//! The properties of every parser that is written here. `fuzz/` compiles this folder too, so
//! nothing in it may use the rest of the tests.

mod config;
mod discovery;
mod http;
mod machine;
mod otlp;
mod points;
mod preview;
mod queue;
mod remote_write;
mod secrets;
mod text;

/// A check, and some inputs that it accepts. The check takes any bytes, panics if a property fails,
/// and says whether the parser accepted them.
pub(crate) struct Parser(pub fn(&[u8]) -> bool, pub fn() -> Vec<Vec<u8>>);

/// Small parsers share a target.
pub(crate) const TARGETS: &[(&str, &[Parser])] = &[
    ("text", text::PARSERS),
    ("config", config::PARSERS),
    ("machine", machine::PARSERS),
    ("discovery", discovery::PARSERS),
    ("preview", preview::PARSERS),
    ("http", http::PARSERS),
    ("secrets", secrets::PARSERS),
    ("otlp_json", otlp::JSON),
    ("otlp", otlp::PROTOBUF),
    ("remote_write", remote_write::PARSERS),
    ("queue", queue::PARSERS),
];

fn texts(seeds: &[&str]) -> Vec<Vec<u8>> {
    seeds.iter().map(|&seed| seed.into()).collect()
}

/// Two texts from one input: its first line, and the rest.
fn two_texts(bytes: &[u8]) -> (String, String) {
    let text = String::from_utf8_lossy(bytes);
    let (first, rest) = text.split_once('\n').unwrap_or((&text, ""));
    (first.into(), rest.into())
}
