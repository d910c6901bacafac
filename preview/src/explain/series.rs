//! The series that the user writes: as in a query, or as a line pasted from a page.

use gpupipe_model::store::Store;
use gpupipe_model::{Batch, Point, Timestamp};
use gpupipe_wire::text::{self, Format};

/// What a series with no value is given. Every figure of the catalogue can have it.
const VALUE: &str = "1";

/// Quotes the names that have dots, which selectors allow and pages do not.
fn quote_dotted(series: &str) -> String {
    let is_name = |c: char| c.is_ascii_alphanumeric() || "_:.".contains(c);
    let (name, mut rest) = series.split_at(series.find(|c| !is_name(c)).unwrap_or(series.len()));
    let mut out = name.to_owned();
    if name.contains('.') {
        match rest.trim_start().strip_prefix('{') {
            Some(labels) => (out, rest) = (format!("{{\"{name}\","), labels),
            None => out = format!("{{\"{name}\"}}"),
        }
    }
    let (mut in_string, mut is_escaped, mut word) = (false, false, String::new());
    for c in rest.chars() {
        if !in_string && is_name(c) {
            word.push(c);
            continue;
        }
        let word = std::mem::take(&mut word);
        out += &if c == '=' && word.contains('.') { format!("\"{word}\"") } else { word };
        out.push(c);
        in_string ^= c == '"' && !is_escaped;
        is_escaped = c == '\\' && !is_escaped;
    }
    out + &word
}

/// A batch of one sample of the series, at `now` whatever its timestamp. The error is the cause.
pub(crate) fn read(series: &str, now: Timestamp, store: &mut Store) -> Result<Batch, String> {
    let series = series.trim();
    let line = quote_dotted(series);
    let has_value = !series.ends_with('}') && series.contains(['}', ' ', '\t']);
    let line = if has_value { line } else { format!("{line} {VALUE}") };
    let mut batch = Batch::default();
    let lines = text::read_saved(line.as_bytes(), Format::Either, now, &mut batch, store);
    match (lines.skipped.into_iter().next(), batch.len()) {
        _ if series.is_empty() => Err("it is empty".into()),
        (Some(_), _) if ["=~", "!=", "!~"].iter().any(|sign| series.contains(sign)) => {
            Err("it is a selector, and each label needs its one value".into())
        }
        (Some((_, cause)), _) => Err(cause),
        (None, 1) => {
            let mut sample = Batch::default();
            sample.set_whole(true);
            sample.extend(batch.iter().map(|point| Point { time: now, ..point }));
            Ok(sample)
        }
        (None, 0) => Err("it is a comment".into()),
        (None, _) => Err("it has several lines".into()),
    }
}
