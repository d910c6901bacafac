//! The walk over a 1.0 request.

use std::ops::Range;

use gpupipe_model::{Batch, NAME_LABEL, ScratchWriter};

use super::{NO_NAME, Numbered, Parts, Raw, Request, Rest, Result};
use crate::outcome::check_label_count;
use crate::proto::{Fields, each_field};

const LABEL_TAG: u8 = 0x0a;
const SAMPLE_TAG: u8 = 0x12;
/// How every sender's name label begins.
const NAME_PREFIX: &[u8] = b"\x0a\x08__name__";

/// Walks a decompressed 1.0 request into the empty `batch`.
pub fn decode<'a>(body: &'a [u8], batch: &mut Batch) -> Result<Request<'a>> {
    let (mut request, mut metadata) = (Request::new(None, batch), None);
    let mut fields = Fields(body);
    loop {
        let start = body.len() - fields.0.len();
        let Some((number, field)) = fields.next()? else { break };
        match number {
            1 => match as_guessed(field.bytes()?, &request.parts) {
                Some((name, size, sample)) => {
                    let first_row = batch.len();
                    request.read_sample(sample, None, batch)?;
                    let series = |parts: &mut Parts<'a>| Numbered {
                        name: parts.names.number(name),
                        rest: parts.rests.confirm(),
                    };
                    request.end_samples(series, batch.len() - first_row, size)?;
                }
                None => read_series(field.bytes()?, &mut request, batch)?,
            },
            3 => {
                field.bytes().and_then(|_| request.cost.add(0))?;
                metadata.get_or_insert(start..start).end = body.len() - fields.0.len();
            }
            _ => {}
        }
    }
    request.metadata = &body[metadata.unwrap_or_default()];
    Ok(request)
}

/// If a series is just the labels that were guessed, a name and one sample: the name label, the size
/// of all labels, and the sample.
#[inline(always)]
fn as_guessed<'a>(series: &'a [u8], parts: &Parts<'a>) -> Option<(&'a [u8], usize, &'a [u8])> {
    let Rest { sides: [before, after], .. } = parts.rests.guess().filter(|own| own.is_solid)?;
    let (name, rest) = short_field(series.strip_prefix(before)?, LABEL_TAG)?;
    let rest = rest.strip_prefix(after)?;
    let (sample, more) = short_field(rest, SAMPLE_TAG)?;
    (more.is_empty() && name.starts_with(NAME_PREFIX)).then_some((
        name,
        series.len() - rest.len(),
        sample,
    ))
}

/// The content of the first field and what follows, if that has this `tag` and under 128 bytes.
#[inline(always)]
fn short_field(bytes: &[u8], tag: u8) -> Option<(&[u8], &[u8])> {
    let [first, length @ ..0x80, rest @ ..] = bytes else { return None };
    rest.split_at_checked(usize::from(*length)).filter(|_| *first == tag)
}

/// Makes `draft` of solid label fields. `None` unless each is short, is written as every sender does,
/// and needs nothing done to it.
#[inline]
pub(super) fn draft(sides: [&[u8]; 2], draft: &mut ScratchWriter<'_>) -> Option<()> {
    let mut count = 0;
    for mut side in sides {
        while !side.is_empty() {
            let (label, rest) = short_field(side, LABEL_TAG)?;
            let (key, value) = short_field(label, 0x0a)?;
            let (value @ [_, ..], []) = short_field(value, 0x12)? else { return None };
            (!key.is_empty() && key != NAME_LABEL.as_bytes()).then_some(())?;
            draft.push(key, value);
            (side, count) = (rest, count + 1);
            check_label_count(count).ok()?;
        }
    }
    Some(())
}

fn read_series<'a>(bytes: &'a [u8], request: &mut Request<'a>, batch: &mut Batch) -> Result<()> {
    let (end, mut name) = short_labels(bytes);
    if name.is_none() && !has_name(bytes)? {
        return request.reject_series(bytes, NO_NAME);
    }
    let (first_row, mut has_more, mut is_solid) = (batch.len(), false, true);
    let mut labels = (end > 0).then_some(0..end);
    let mut fields = Fields(&bytes[end..]);
    loop {
        let start = bytes.len() - fields.0.len();
        let Some((number, field)) = fields.next()? else { break };
        match number {
            1 => {
                let (label, end) = (field.bytes()?, bytes.len() - fields.0.len());
                let all = labels.get_or_insert(start..start);
                is_solid &= std::mem::replace(&mut all.end, end) == start;
                if name.is_none() && is_name(label) {
                    name = Some((label, start..end));
                }
            }
            2 => request.read_sample(field.bytes()?, None, batch)?,
            3 | 4 => has_more = true,
            _ => {}
        }
    }
    // Only now, since labels may also follow the samples.
    let ((name, at), all) = name.zip(labels).unwrap_or_default();
    let series = Raw { name, rest: [&bytes[all.start..at.start], &bytes[at.end..all.end]] };
    request.end_samples(
        |parts| parts.number(series, is_solid),
        batch.len() - first_row,
        all.len(),
    )?;
    if has_more {
        request.read_rest(series, (bytes, all.len()), None, batch)?;
    }
    Ok(())
}

#[cold]
fn has_name(series: &[u8]) -> Result<bool> {
    let mut found = false;
    each_field(series, 1, |label| label.bytes().map(|label| found |= is_name(label)))?;
    Ok(found)
}

/// A label, and its place in the series.
type Placed<'a> = (&'a [u8], Range<usize>);

/// A series begins with its labels, and nearly all are under 128 bytes. Steps over those, and returns
/// where they end, and the name label and its place if it was among them.
#[inline]
fn short_labels(series: &[u8]) -> (usize, Option<Placed<'_>>) {
    let (mut at, mut name) = (0, None);
    while let Some(&[LABEL_TAG, length @ ..0x80]) = series.get(at..at + 2)
        && let end = at + 2 + usize::from(length)
        && let Some(label) = series.get(at + 2..end)
    {
        if name.is_none() && is_name(label) {
            name = Some((label, at..end));
        }
        at = end;
    }
    (at, name)
}

#[inline]
fn is_name(label: &[u8]) -> bool {
    match label.first() {
        Some(&tag) if tag == NAME_PREFIX[0] => label.starts_with(NAME_PREFIX),
        _ => read_label(label).is_ok_and(|(name, _)| name == NAME_LABEL),
    }
}

pub(in crate::remote_write) fn read_label(bytes: &[u8]) -> Result<(&str, &str)> {
    let (mut name, mut value) = ("", "");
    let mut fields = Fields(bytes);
    while let Some((number, field)) = fields.next()? {
        match number {
            1 => name = field.text()?,
            2 => value = field.text()?,
            _ => {}
        }
    }
    Ok((name, value))
}
