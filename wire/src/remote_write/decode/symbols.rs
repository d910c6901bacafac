//! The symbol table of a remote write 2.0 request, which holds all of its strings.
use std::ops::Range;

use crate::error::{DecodeError, MAX_BODY_BYTES, Result};
use crate::proto::{Fields, each_field};
use crate::remote_write::metadata::{Metadata, family_type};

const MAX_SYMBOLS: usize = 2_000_000;

/// The strings of a request.
pub(super) struct Symbols<'a> {
    body: &'a [u8],
    /// Where each symbol is in `body`. A range takes half the memory of a slice.
    ranges: Vec<Range<u32>>,
}

impl<'a> Symbols<'a> {
    pub(super) fn read(body: &'a [u8]) -> Result<Self> {
        if body.len() > MAX_BODY_BYTES {
            return Err(DecodeError::body_too_large());
        }
        let mut count = 0;
        each_field(body, 4, |symbol| {
            symbol.bytes()?;
            count += 1;
            Ok(())
        })?;
        if count > MAX_SYMBOLS {
            let cause = format!("the request is over the limit of {MAX_SYMBOLS} symbols");
            return Err(DecodeError::TooLarge(cause));
        }
        let mut ranges = Vec::with_capacity(count);
        let mut fields = Fields(body);
        while ranges.len() < count
            && let Some((number, field)) = fields.next()?
        {
            if number == 4 {
                let end = body.len() - fields.0.len();
                ranges.push((end - field.bytes()?.len()) as u32..end as u32);
            }
        }
        Ok(Self { body, ranges })
    }

    #[inline]
    fn get(&self, reference: u64) -> Option<&'a [u8]> {
        let range = self.ranges.get(usize::try_from(reference).ok()?)?;
        Some(&self.body[range.start as usize..range.end as usize])
    }

    /// Visits the name and value of each label that field 1 of `message` refers to.
    #[inline]
    pub(super) fn each_label(
        &self,
        message: &[u8],
        mut visit: impl FnMut(&'a [u8], &'a [u8]) -> Result<()>,
    ) -> Result<()> {
        let mut name = None;
        each_field(message, 1, |references| {
            references.each_varint(|reference| {
                let missing = || DecodeError::malformed("a label refers to no symbol");
                let symbol = self.get(reference).ok_or_else(missing)?;
                match name.take() {
                    Some(name) => return visit(name, symbol),
                    None => name = Some(symbol),
                }
                Ok(())
            })
        })?;
        if name.is_some() {
            return Err(DecodeError::malformed("a label has a name and no value"));
        }
        Ok(())
    }

    /// Reads a series' metadata. Malformed parts are left out, so that no sample is lost over them.
    #[inline]
    pub(super) fn metadata(&self, message: &[u8]) -> Metadata<'a> {
        let mut metadata = Metadata::default();
        let mut fields = Fields(message);
        while let Ok(Some((number, field))) = fields.next() {
            let value = field.varint().unwrap_or_default();
            let symbol = || self.get(value).filter(|_| value != 0).unwrap_or_default();
            match number {
                1 => metadata.family = family_type(value),
                3 => metadata.help = symbol(),
                4 => metadata.unit = symbol(),
                _ => {}
            }
        }
        metadata
    }
}
