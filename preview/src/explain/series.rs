//! Parses the series that the user writes: as in a query, or as a line pasted from a page.

use gpupipe_model::store::Store;
use gpupipe_model::{Batch, Point, Timestamp};
use gpupipe_wire::text::{self, Format};

/// The value given to a series that is written without one. It is valid for every GPU metric.
const DEFAULT_VALUE: &str = "1";

fn is_name_char(c: char) -> bool {
    c.is_ascii_alphanumeric() || "_:.".contains(c)
}

/// Quotes the metric and label names that have dots, which selectors allow bare and pages do not.
fn quote_dotted_names(series: &str) -> String {
    let name_end = series.find(|c| !is_name_char(c)).unwrap_or(series.len());
    let (name, mut rest) = series.split_at(name_end);
    let mut out = if !name.contains('.') {
        name.to_owned()
    } else if let Some(labels) = rest.trim_start().strip_prefix('{') {
        rest = labels;
        format!("{{\"{name}\",")
    } else {
        format!("{{\"{name}\"}}")
    };
    let mut in_string = false;
    let mut is_escaped = false;
    let mut word = String::new();
    for c in rest.chars() {
        if !in_string && is_name_char(c) {
            word.push(c);
            continue;
        }
        if c == '=' && word.contains('.') {
            out += &format!("\"{word}\"");
        } else {
            out += &word;
        }
        word.clear();
        out.push(c);
        if c == '"' && !is_escaped {
            in_string = !in_string;
        }
        is_escaped = c == '\\' && !is_escaped;
    }
    out + &word
}

/// Parses a series into a batch of exactly one sample. The sample's time is `now`, even if the text
/// has a timestamp. The error says why the text is not a series.
pub fn parse_series(series: &str, now: Timestamp, store: &mut Store) -> Result<Batch, String> {
    let series = series.trim();
    if series.is_empty() {
        return Err("it is empty".into());
    }
    let mut line = quote_dotted_names(series);
    let has_value = !series.ends_with('}') && series.contains(['}', ' ', '\t']);
    if !has_value {
        line = format!("{line} {DEFAULT_VALUE}");
    }
    let mut batch = Batch::default();
    let lines = text::read_saved(line.as_bytes(), Format::Either, now, &mut batch, store);
    if let Some((_, cause)) = lines.skipped.into_iter().next() {
        if ["=~", "!=", "!~"].iter().any(|operator| series.contains(operator)) {
            return Err("it is a selector, and each label needs its one value".into());
        }
        return Err(cause);
    }
    if batch.is_empty() {
        return Err("it is a comment".into());
    }
    if batch.len() > 1 {
        return Err("it has several lines".into());
    }
    let mut sample = Batch::default();
    sample.set_whole(true);
    sample.push(Point { time: now, ..batch.get(0) });
    Ok(sample)
}
