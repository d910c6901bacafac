//! Reads a remote write 1.0 request into a batch.

use std::ops::Range;

use gpupipe_model::Batch;

use super::raw::{DistinctParts, NO_NAME, NumberedSeries, RawSeries};
use super::request::Request;
use crate::error::Result;
use crate::proto::{Fields, each_field};
use crate::remote_write::label::{LABEL_TAG, NAME_PREFIX, is_name, short_field};

/// The tag of a sample in a series: field 2, length-delimited.
const SAMPLE_TAG: u8 = 0x12;

/// Reads a decompressed 1.0 request into `batch`, which must be empty.
pub fn decode<'a>(body: &'a [u8], batch: &mut Batch) -> Result<Request<'a>> {
    let mut request = Request::new(None, batch);
    let mut metadata = None;
    let mut fields = Fields(body);
    loop {
        let start = body.len() - fields.0.len();
        let Some((number, field)) = fields.next()? else { break };
        match number {
            1 => match as_guessed(field.bytes()?, &request.parts) {
                Some(GuessedSeries { name, labels_size, sample }) => {
                    let first_row = batch.len();
                    request.read_sample(sample, None, batch)?;
                    let series = |parts: &mut DistinctParts<'a>| NumberedSeries {
                        name: parts.names.number(name),
                        labels: parts.label_sets.confirm(),
                    };
                    request.end_samples(series, batch.len() - first_row, labels_size)?;
                }
                None => read_series(field.bytes()?, &mut request, batch)?,
            },
            3 => {
                field.bytes()?;
                request.cost.add(0)?;
                metadata.get_or_insert(start..start).end = body.len() - fields.0.len();
            }
            _ => {}
        }
    }
    request.metadata = &body[metadata.unwrap_or_default()];
    Ok(request)
}

/// A series that consists of the predicted labels, a name and one sample.
struct GuessedSeries<'a> {
    /// The content of the `__name__` label.
    name: &'a [u8],
    /// The encoded size of all labels.
    labels_size: usize,
    sample: &'a [u8],
}

/// The fast path: matches `series` against the label set that `parts` predicts, without parsing it.
#[inline(always)]
fn as_guessed<'a>(series: &'a [u8], parts: &DistinctParts<'a>) -> Option<GuessedSeries<'a>> {
    let [before, after] = parts.label_sets.guess().filter(|guess| guess.is_contiguous)?.pieces;
    let (name, rest) = short_field(series.strip_prefix(before)?, LABEL_TAG)?;
    let rest = rest.strip_prefix(after)?;
    let (sample, more) = short_field(rest, SAMPLE_TAG)?;
    if !more.is_empty() || !name.starts_with(NAME_PREFIX) {
        return None;
    }
    Some(GuessedSeries { name, labels_size: series.len() - rest.len(), sample })
}

/// The general path: reads a series whose fields may come in any order.
fn read_series<'a>(bytes: &'a [u8], request: &mut Request<'a>, batch: &mut Batch) -> Result<()> {
    let (end, mut name) = skip_short_labels(bytes);
    if name.is_none() && !has_name(bytes)? {
        return request.reject_series(bytes, NO_NAME);
    }
    let first_row = batch.len();
    let mut has_histograms_or_exemplars = false;
    let mut is_contiguous = true;
    let mut labels = if end > 0 { Some(0..end) } else { None };
    let mut fields = Fields(&bytes[end..]);
    loop {
        let start = bytes.len() - fields.0.len();
        let Some((number, field)) = fields.next()? else { break };
        match number {
            1 => {
                let label = field.bytes()?;
                let end = bytes.len() - fields.0.len();
                let all = labels.get_or_insert(start..start);
                is_contiguous &= all.end == start;
                all.end = end;
                if name.is_none() && is_name(label) {
                    name = Some(NameLabel { content: label, range: start..end });
                }
            }
            2 => request.read_sample(field.bytes()?, None, batch)?,
            3 | 4 => has_histograms_or_exemplars = true,
            _ => {}
        }
    }
    // The series' labels are used only after all its fields have been read, since labels may also
    // come after the samples.
    let (name, all) = name.zip(labels).unwrap_or_default();
    let pieces = [&bytes[all.start..name.range.start], &bytes[name.range.end..all.end]];
    let series = RawSeries { name: name.content, labels: pieces };
    request.end_samples(
        |parts| parts.number(series, is_contiguous),
        batch.len() - first_row,
        all.len(),
    )?;
    if has_histograms_or_exemplars {
        request.read_histograms_and_exemplars(series, bytes, all.len(), None, batch)?;
    }
    Ok(())
}

#[cold]
fn has_name(series: &[u8]) -> Result<bool> {
    let mut found = false;
    each_field(series, 1, |label| {
        found |= is_name(label.bytes()?);
        Ok(())
    })?;
    Ok(found)
}

/// The `__name__` label of a series.
#[derive(Default)]
struct NameLabel<'a> {
    content: &'a [u8],
    /// Where the whole field is in the series.
    range: Range<usize>,
}

/// Skips the labels under 128 bytes at the start of `series`, which are usually all of its labels.
/// Returns where they end, and the `__name__` label if it is among them.
#[inline]
fn skip_short_labels(series: &[u8]) -> (usize, Option<NameLabel<'_>>) {
    let mut at = 0;
    let mut name = None;
    while let Some(&[LABEL_TAG, length @ ..0x80]) = series.get(at..at + 2)
        && let end = at + 2 + usize::from(length)
        && let Some(label) = series.get(at + 2..end)
    {
        if name.is_none() && is_name(label) {
            name = Some(NameLabel { content: label, range: at..end });
        }
        at = end;
    }
    (at, name)
}
