//! Converts chunks in the queued layout to the body of a 1.0 or 2.0 request.

use std::collections::hash_map::Entry;

use gpupipe_model::NAME_LABEL;

use super::counts::Counts;
use super::label::read_label;
use super::metadata::Metadata;
use super::protocol::{QUEUED_METADATA, QUEUED_START};
use crate::error::Result;
use crate::proto::{Fields, Put, each_field, each_raw_field};

const METADATA: u64 = QUEUED_METADATA as u64;
const START: u64 = QUEUED_START as u64;
/// The tag of a 2.0 histogram's start time: field 17, a varint.
const HISTOGRAM_START_TAG: [u8; 2] = [0x88, 0x01];
/// The most families that [`Downgrade`] remembers. With more, metadata is sent more often.
const MAX_DESCRIBED: usize = 65_536;

/// The symbol table of a 2.0 request that is being written.
#[derive(Default)]
struct Symbols<'a> {
    /// The symbols so far, encoded as fields of the request.
    fields: Vec<u8>,
    by_text: ahash::HashMap<&'a [u8], u32>,
    /// The references to a label's name and value, by the encoded label. A hit needs no parsing.
    by_label: ahash::HashMap<&'a [u8], [u32; 2]>,
}

impl<'a> Symbols<'a> {
    /// Returns the reference to `text`, and adds the symbol if it is new.
    fn reference(&mut self, text: &'a [u8]) -> u32 {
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
                let references = [name, value].map(|text| self.reference(text.as_bytes()));
                self.by_label.insert(label, references);
                references
            }
        };
        for reference in references {
            out.put_raw_varint(reference.into());
        }
        Ok(())
    }

    fn put_exemplar(&mut self, out: &mut Vec<u8>, exemplar: &'a [u8]) -> Result<()> {
        out.put_nested(1, |out| {
            each_field(exemplar, 1, |label| self.put_label(out, label.bytes()?))
        })?;
        each_raw_field(exemplar, |number, _, field| {
            if number != 1 {
                out.extend_from_slice(field);
            }
            Ok(())
        })
    }

    /// Converts one queued series to 2.0, and adds its contents to `counts`.
    fn put_series(
        &mut self,
        out: &mut Vec<u8>,
        series: &'a [u8],
        counts: &mut Counts,
    ) -> Result<()> {
        let mut start = 0;
        // `rest` will hold the series' bytes from the first field that is not a label.
        let mut rest = None;
        let mut fields = Fields(series);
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
        each_raw_field(rest.unwrap_or_default(), |number, field, _| {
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
                        out.put_nonzero(3, self.reference(metadata.help).into());
                        out.put_nonzero(4, self.reference(metadata.unit).into());
                    });
                }
                _ => {}
            }
            Ok(())
        })?;
        // Older receivers read the start time from the series, and newer ones from each point.
        out.put_nonzero(6, start);
        Ok(())
    }
}

/// Writes a sample or histogram as field `number`, adding its start time if that is known.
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

/// Converts `queued` to a 2.0 request. Returns the request, and the counts of what it holds.
pub fn to_v2(queued: &[u8]) -> Result<(Vec<u8>, Counts)> {
    let mut symbols = Symbols::default();
    let mut counts = Counts::default();
    let mut series = Vec::with_capacity(queued.len() / 4);
    symbols.reference(b"");
    each_field(queued, 1, |field| {
        series.put_nested(5, |out| symbols.put_series(out, field.bytes()?, &mut counts))
    })?;
    symbols.fields.append(&mut series);
    Ok((symbols.fields, counts))
}

/// Converts chunks that were encoded for 2.0 to 1.0 requests.
#[derive(Default)]
pub struct Downgrade {
    /// Hashes of the metadata that has already been sent.
    described: ahash::HashSet<u64>,
}

impl Downgrade {
    /// Forgets which metadata has been sent, so that each family's is sent again.
    pub fn forget(&mut self) {
        self.described.clear();
    }

    /// Converts `queued` to a 1.0 request.
    pub fn request(&mut self, queued: &[u8]) -> Result<Vec<u8>> {
        let mut out = Vec::with_capacity(queued.len());
        let mut families = Vec::new();
        each_raw_field(queued, |number, field, bytes| {
            if number != 1 {
                families.extend_from_slice(bytes);
                return Ok(());
            }
            let series = field.bytes()?;
            let mut name = None;
            out.put_nested(1, |out| {
                each_raw_field(series, |number, field, bytes| {
                    match number {
                        METADATA => {
                            self.describe(name.unwrap_or_default(), field.bytes()?, &mut families)?
                        }
                        START => {}
                        _ => out.extend_from_slice(bytes),
                    }
                    if number == 1 && name.is_none() {
                        let (key, value) = read_label(field.bytes()?)?;
                        if key == NAME_LABEL {
                            name = Some(value);
                        }
                    }
                    Ok(())
                })
            })
        })?;
        out.append(&mut families);
        Ok(out)
    }

    /// Appends the metadata in `bytes` to `out` as a 1.0 field, unless it has already been sent.
    fn describe(&mut self, name: &str, bytes: &[u8], out: &mut Vec<u8>) -> Result<()> {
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

/// Queued data, separated into its native histograms and everything else.
#[derive(Default)]
pub struct Split {
    /// The series that have native histograms.
    pub native: Vec<u8>,
    /// The number of histograms in `native`.
    pub histograms: u64,
    /// The series that have no native histogram, and the metadata.
    pub rest: Vec<u8>,
    /// Whether `rest` holds any series.
    pub has_samples: bool,
}

/// Separates the series of `queued` that have native histograms from the rest.
pub fn split_native(queued: &[u8]) -> Result<Split> {
    let mut split = Split::default();
    each_raw_field(queued, |number, field, bytes| {
        let before = split.histograms;
        if number == 1 {
            each_field(field.bytes()?, 4, |histogram| {
                histogram.bytes()?;
                split.histograms += 1;
                Ok(())
            })?;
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
