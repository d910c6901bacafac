//! Reads a remote write 2.0 request into a batch.

use gpupipe_model::{Batch, NAME_LABEL};

use super::raw::{NO_NAME, RawSeries};
use super::request::Request;
use super::symbols::Symbols;
use crate::error::Result;
use crate::proto::{Fields, each_field};
use crate::remote_write::metadata::Metadata;

/// Reads a decompressed 2.0 request into `batch`, which must be empty.
pub fn decode_v2<'a>(body: &'a [u8], batch: &mut Batch) -> Result<Request<'a>> {
    let mut request = Request::new(Some(Symbols::read(body)?), batch);
    each_field(body, 5, |series| read_series(series.bytes()?, &mut request, batch))?;
    Ok(request)
}

fn read_series<'a>(bytes: &'a [u8], request: &mut Request<'a>, batch: &mut Batch) -> Result<()> {
    let mut labels = None;
    let mut metadata = &[][..];
    let mut created = 0;
    let mut has_histograms_or_exemplars = false;
    let mut fields = Fields(bytes);
    loop {
        let start = bytes.len() - fields.0.len();
        let Some((number, field)) = fields.next()? else { break };
        match number {
            1 => labels.get_or_insert(start..start).end = bytes.len() - fields.0.len(),
            3 | 4 => has_histograms_or_exemplars = true,
            5 => metadata = field.bytes()?,
            6 => created = field.varint()? as i64,
            _ => {}
        }
    }
    let (Some(labels), Some(symbols)) = (labels, &request.symbols) else {
        return request.reject_series(bytes, NO_NAME);
    };
    let Metadata { help, unit, .. } = symbols.metadata(metadata);
    // The series' symbol references count towards the request's size limit too, since they are read
    // again each time that a series is looked up in the store.
    let mut size = labels.len() + metadata.len() + help.len() + unit.len();
    let mut name = None;
    let labels = &bytes[labels];
    let walked = symbols.each_label(labels, |key, value| {
        size = size.saturating_add(key.len() + value.len() + 4);
        if name.is_none() && key == NAME_LABEL.as_bytes() {
            name = Some(value);
        }
        Ok(())
    });
    let series = match (walked, name) {
        (Ok(()), Some(name)) => RawSeries { name, labels: [labels, metadata] },
        (Ok(()), None) => return request.reject_series(bytes, NO_NAME),
        (Err(error), _) => return request.reject_series(bytes, error),
    };
    let first_row = batch.len();
    each_field(bytes, 2, |sample| request.read_sample(sample.bytes()?, Some(created), batch))?;
    request.end_samples(|parts| parts.number(series, false), batch.len() - first_row, size)?;
    if has_histograms_or_exemplars {
        request.read_histograms_and_exemplars(series, bytes, size, Some(created), batch)?;
    }
    Ok(())
}
