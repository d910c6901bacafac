//! From the queued layout to the body of a request.

use std::collections::hash_map::Entry;

use gpupipe_model::NAME_LABEL;

use super::decode::read_label;
use super::metadata::Metadata;
use super::{Counts, QUEUED_METADATA, QUEUED_START};
use crate::DecodeError;
use crate::proto::{Field, Fields, Put, each_field};

type Result<T> = std::result::Result<T, DecodeError>;

const METADATA: u64 = QUEUED_METADATA as u64;
const START: u64 = QUEUED_START as u64;
/// Field 17, a varint.
const HISTOGRAM_START_TAG: [u8; 2] = [0x88, 0x01];
/// The metadata of more families than this is sent more often.
const MAX_DESCRIBED: usize = 65_536;

/// Visits each field's number, its value, and all of its bytes.
fn each<'a>(
    message: &'a [u8],
    mut visit: impl FnMut(u64, Field<'a>, &'a [u8]) -> Result<()>,
) -> Result<()> {
    let mut fields = Fields(message);
    loop {
        let rest = fields.0;
        let Some((number, field)) = fields.next()? else { return Ok(()) };
        visit(number, field, &rest[..rest.len() - fields.0.len()])?;
    }
}

/// The symbols of a 2.0 request, while it is written.
#[derive(Default)]
struct Symbols<'a> {
    fields: Vec<u8>,
    by_text: ahash::HashMap<&'a [u8], u32>,
    /// By a label's bytes, which takes one look-up and no parsing.
    by_label: ahash::HashMap<&'a [u8], [u32; 2]>,
}

impl<'a> Symbols<'a> {
    fn of(&mut self, text: &'a [u8]) -> u32 {
        let next = self.by_text.len() as u32;
        match self.by_text.entry(text) {
            Entry::Occupied(known) => *known.get(),
            Entry::Vacant(entry) => {
                self.fields.put_bytes(4, text);
                *entry.insert(next)
            }
        }
    }

    #[inline]
    fn put_label(&mut self, out: &mut Vec<u8>, label: &'a [u8]) -> Result<()> {
        let references = match self.by_label.get(label) {
            Some(&known) => known,
            None => {
                let (name, value) = read_label(label)?;
                let references = [name, value].map(|text| self.of(text.as_bytes()));
                self.by_label.insert(label, references);
                references
            }
        };
        references.into_iter().for_each(|reference| out.put_raw_varint(reference.into()));
        Ok(())
    }

    fn put_exemplar(&mut self, out: &mut Vec<u8>, exemplar: &'a [u8]) -> Result<()> {
        out.put_nested(1, |out| each_field(exemplar, 1, |own| self.put_label(out, own.bytes()?)))?;
        each(exemplar, |number, _, field| {
            out.extend_from_slice(if number == 1 { &[] } else { field });
            Ok(())
        })
    }

    fn put_series(
        &mut self,
        out: &mut Vec<u8>,
        series: &'a [u8],
        counts: &mut Counts,
    ) -> Result<()> {
        // `rest` is from the first field that is no label.
        let (mut start, mut rest, mut fields) = (0, None, Fields(series));
        out.put_nested(1, |out| {
            loop {
                let unread = fields.0;
                match fields.next()? {
                    Some((1, label)) => self.put_label(out, label.bytes()?)?,
                    Some((START, millis)) => start = millis.varint()?,
                    Some(_) => rest = rest.or(Some(unread)),
                    None => return Ok(()),
                }
            }
        })?;
        each(rest.unwrap_or_default(), |number, field, _| {
            match number {
                2 => {
                    counts.samples += 1;
                    put_point(out, 2, field.bytes()?, &[3 << 3], start);
                }
                3 => {
                    counts.exemplars += 1;
                    out.put_nested(4, |out| self.put_exemplar(out, field.bytes()?))?;
                }
                4 => {
                    counts.histograms += 1;
                    put_point(out, 3, field.bytes()?, &HISTOGRAM_START_TAG, start);
                }
                METADATA => {
                    let (_, metadata) = Metadata::read(field.bytes()?)?;
                    out.put_nested(5, |out| {
                        out.put_nonzero(1, metadata.type_number());
                        out.put_nonzero(3, self.of(metadata.help).into());
                        out.put_nonzero(4, self.of(metadata.unit).into());
                    });
                }
                _ => {}
            }
            Ok(())
        })?;
        // Receivers read the start time from one place or the other, by their age.
        out.put_nonzero(6, start);
        Ok(())
    }
}

fn put_point(out: &mut Vec<u8>, number: u8, fields: &[u8], start_tag: &[u8], start: u64) {
    if start == 0 {
        return out.put_bytes(number, fields);
    }
    out.put_nested(number, |out| {
        out.extend_from_slice(fields);
        out.extend_from_slice(start_tag);
        out.put_raw_varint(start);
    });
}

/// The 2.0 request for `queued`, and how much is in it.
pub fn to_v2(queued: &[u8]) -> Result<(Vec<u8>, Counts)> {
    let (mut symbols, mut counts) = (Symbols::default(), Counts::default());
    let mut series = Vec::with_capacity(queued.len() / 4);
    symbols.of(b"");
    each_field(queued, 1, |own| {
        series.put_nested(5, |out| symbols.put_series(out, own.bytes()?, &mut counts))
    })?;
    symbols.fields.append(&mut series);
    Ok((symbols.fields, counts))
}

/// Makes 1.0 requests of chunks that were made for 2.0.
#[derive(Default)]
pub struct Downgrade {
    /// Hashes of the metadata that has gone out.
    described: ahash::HashSet<u64>,
}

impl Downgrade {
    /// Has each family's metadata go out once more.
    pub fn forget(&mut self) {
        self.described.clear();
    }

    /// The 1.0 request for `queued`.
    pub fn request(&mut self, queued: &[u8]) -> Result<Vec<u8>> {
        let (mut out, mut families) = (Vec::with_capacity(queued.len()), Vec::new());
        each(queued, |number, field, bytes| {
            if number != 1 {
                families.extend_from_slice(bytes);
                return Ok(());
            }
            let (series, mut name) = (field.bytes()?, None);
            out.put_nested(1, |out| {
                each(series, |number, field, bytes| {
                    match number {
                        METADATA => self.describe(name, field.bytes()?, &mut families)?,
                        START => {}
                        _ => out.extend_from_slice(bytes),
                    }
                    if number == 1 && name.is_none() {
                        name = Some(read_label(field.bytes()?)?).filter(|own| own.0 == NAME_LABEL);
                    }
                    Ok(())
                })
            })
        })?;
        out.append(&mut families);
        Ok(out)
    }

    fn describe(
        &mut self,
        name: Option<(&str, &str)>,
        bytes: &[u8],
        out: &mut Vec<u8>,
    ) -> Result<()> {
        let (_, name) = name.unwrap_or_default();
        if self.described.len() >= MAX_DESCRIBED {
            self.forget();
        }
        if self.described.insert(self.described.hasher().hash_one((name, bytes))) {
            let (_, metadata) = Metadata::read(bytes)?;
            out.put_nested(3, |out| metadata.put(out, name.as_bytes()));
        }
        Ok(())
    }
}

/// Queued data in two parts.
#[derive(Default)]
pub struct Split {
    /// The series that have native histograms.
    pub native: Vec<u8>,
    /// How many histograms those have.
    pub histograms: u64,
    /// The other series, and the metadata.
    pub rest: Vec<u8>,
    /// Whether there are any other series.
    pub has_samples: bool,
}

/// Sets the native histograms of `queued` apart.
pub fn split_native(queued: &[u8]) -> Result<Split> {
    let mut split = Split::default();
    each(queued, |number, field, bytes| {
        let before = split.histograms;
        if number == 1 {
            each_field(field.bytes()?, 4, |own| own.bytes().map(|_| split.histograms += 1))?;
        }
        if split.histograms > before {
            split.native.extend_from_slice(bytes);
        } else {
            split.rest.extend_from_slice(bytes);
            split.has_samples |= number == 1;
        }
        Ok(())
    })?;
    Ok(split)
}
