//! The walk over a 2.0 request.

use std::ops::Range;

use gpupipe_model::{Batch, NAME_LABEL};

use super::{NO_NAME, Raw, Request, Result};
use crate::proto::{Fields, each_field};
use crate::remote_write::metadata::{Metadata, family_type};
use crate::{DecodeError, MAX_BODY_BYTES};

const MAX_SYMBOLS: usize = 2_000_000;

/// The strings of a request.
pub(super) struct Symbols<'a> {
    body: &'a [u8],
    /// Half the size of slices.
    places: Vec<Range<u32>>,
}

impl<'a> Symbols<'a> {
    fn read(body: &'a [u8]) -> Result<Self> {
        if body.len() > MAX_BODY_BYTES {
            return Err(DecodeError::body_too_large());
        }
        let mut count = 0;
        each_field(body, 4, |symbol| symbol.bytes().map(|_| count += 1))?;
        if count > MAX_SYMBOLS {
            let cause = format!("the request is over the limit of {MAX_SYMBOLS} symbols");
            return Err(DecodeError::TooLarge(cause));
        }
        let (mut places, mut fields) = (Vec::with_capacity(count), Fields(body));
        while places.len() < count
            && let Some((number, field)) = fields.next()?
        {
            if number == 4 {
                let end = body.len() - fields.0.len();
                places.push((end - field.bytes()?.len()) as u32..end as u32);
            }
        }
        Ok(Self { body, places })
    }

    #[inline]
    fn get(&self, reference: u64) -> Option<&'a [u8]> {
        let place = self.places.get(usize::try_from(reference).ok()?)?;
        Some(&self.body[place.start as usize..place.end as usize])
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
        name.map_or(Ok(()), |_| Err(DecodeError::malformed("a label has a name and no value")))
    }

    /// A series' metadata. What is broken in it is left out, and costs no sample.
    #[inline]
    pub(super) fn metadata(&self, message: &[u8]) -> Metadata<'a> {
        let (mut metadata, mut fields) = (Metadata::default(), Fields(message));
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

/// Walks a decompressed 2.0 request into the empty `batch`.
pub fn decode_v2<'a>(body: &'a [u8], batch: &mut Batch) -> Result<Request<'a>> {
    let mut request = Request::new(Some(Symbols::read(body)?), batch);
    each_field(body, 5, |series| read_series(series.bytes()?, &mut request, batch))?;
    Ok(request)
}

fn read_series<'a>(bytes: &'a [u8], request: &mut Request<'a>, batch: &mut Batch) -> Result<()> {
    let (mut labels, mut metadata, mut created, mut has_more) = (None, &[][..], 0, false);
    let mut fields = Fields(bytes);
    loop {
        let start = bytes.len() - fields.0.len();
        let Some((number, field)) = fields.next()? else { break };
        match number {
            1 => labels.get_or_insert(start..start).end = bytes.len() - fields.0.len(),
            3 | 4 => has_more = true,
            5 => metadata = field.bytes()?,
            6 => created = field.varint()? as i64,
            _ => {}
        }
    }
    let (Some(labels), Some(symbols)) = (labels, &request.symbols) else {
        return request.reject_series(bytes, NO_NAME);
    };
    let Metadata { help, unit, .. } = symbols.metadata(metadata);
    // The references count too, since they are walked again for each run.
    let (mut name, mut size) = (None, labels.len() + metadata.len() + help.len() + unit.len());
    let labels = &bytes[labels];
    let walked = symbols.each_label(labels, |key, value| {
        size = size.saturating_add(key.len() + value.len() + 4);
        if name.is_none() && key == NAME_LABEL.as_bytes() {
            name = Some(value);
        }
        Ok(())
    });
    let series = match (walked, name) {
        (Ok(()), Some(name)) => Raw { name, rest: [labels, metadata] },
        (Ok(()), None) => return request.reject_series(bytes, NO_NAME),
        (Err(error), _) => return request.reject_series(bytes, error),
    };
    let first_row = batch.len();
    each_field(bytes, 2, |sample| request.read_sample(sample.bytes()?, Some(created), batch))?;
    request.end_samples(|parts| parts.number(series, false), batch.len() - first_row, size)?;
    if has_more {
        request.read_rest(series, (bytes, size), Some(created), batch)?;
    }
    Ok(())
}
