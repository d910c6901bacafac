//! Writes the lines of a page in the text format, version 0.0.4. Names must already be valid.

use std::fmt::Write as _;

use gpupipe_model::{FamilyType, Timestamp};

/// The content type of a page in the text format.
pub const CONTENT_TYPE: &str = "text/plain; version=0.0.4; charset=utf-8";

fn escape(out: &mut String, text: &str, quotes: bool) {
    for c in text.chars() {
        match c {
            '\\' => out.push_str("\\\\"),
            '\n' => out.push_str("\\n"),
            '"' if quotes => out.push_str("\\\""),
            c => out.push(c),
        }
    }
}

/// Writes a family's `# HELP` and `# TYPE` lines.
pub fn header(out: &mut String, family: &str, kind: FamilyType, help: &str) {
    if !help.is_empty() {
        out.extend(["# HELP ", family, " "]);
        escape(out, help, false);
        out.push('\n');
    }
    let word = match kind {
        FamilyType::Unknown | FamilyType::GaugeHistogram => "untyped",
        FamilyType::Info | FamilyType::StateSet => "gauge",
        other => other.word(),
    };
    out.extend(["# TYPE ", family, " ", word, "\n"]);
}

/// Formats labels as the text between a sample's braces.
pub fn labels<'a>(labels: impl IntoIterator<Item = (&'a str, &'a str)>) -> String {
    let mut out = String::new();
    for (name, value) in labels {
        if !out.is_empty() {
            out.push(',');
        }
        out.extend([name, "=\""]);
        escape(&mut out, value, true);
        out.push('"');
    }
    out
}

/// Writes a sample line. The pieces of `name` are concatenated. Each piece of `labels` comes from
/// [`labels`], and they are joined with commas.
pub fn sample(out: &mut String, name: &[&str], labels: &[&str], value: f64) {
    out.extend(name.iter().copied());
    let mut separator = "{";
    for piece in labels.iter().filter(|piece| !piece.is_empty()) {
        out.extend([separator, piece]);
        separator = ",";
    }
    out.push_str(if separator == "," { "} " } else { " " });
    number(out, value);
    out.push('\n');
}

/// Adds a timestamp to the [`sample`] that `out` ends with.
pub fn timestamp(out: &mut String, time: Timestamp) {
    out.pop();
    let _infallible = writeln!(out, " {}", time.millis());
}

/// Writes the shortest text that parses back to `value`.
pub(super) fn number(out: &mut String, value: f64) {
    let _infallible = match value {
        f64::INFINITY => out.write_str("+Inf"),
        f64::NEG_INFINITY => out.write_str("-Inf"),
        _ if value == 0.0 || (1e-7..1e21).contains(&value.abs()) => write!(out, "{value}"),
        _ => write!(out, "{value:e}"),
    };
}
