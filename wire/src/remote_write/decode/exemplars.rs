//! Reads a request's exemplars. Prometheus sends them in series entries without samples, so they
//! are matched with their points once the whole request has been read.

use gpupipe_model::store::Store;
use gpupipe_model::{Attribute, Batch, Exemplar, Number, Timestamp};

use super::raw::RawSeries;
use super::resolve::{SeriesResolver, text};
use super::symbols::Symbols;
use crate::error::{DecodeError, Result};
use crate::proto::{Fields, each_field};
use crate::remote_write::label::read_label;
use crate::remote_write::protocol::MAX_EXEMPLAR_CHARS;

/// The most exemplars that are kept of one request. The rest are dropped.
const MAX_EXEMPLARS: usize = 65_536;

/// The exemplars of a request, until they are attached to points.
#[derive(Default)]
pub(super) struct Exemplars<'a> {
    found: Vec<(RawSeries<'a>, Exemplar)>,
    pub dropped: u64,
}

impl<'a> Exemplars<'a> {
    /// Reads one exemplar of `series`. An invalid exemplar is dropped, and does not affect the
    /// series.
    pub(super) fn read(
        &mut self,
        series: RawSeries<'a>,
        bytes: &'a [u8],
        symbols: Option<&Symbols<'a>>,
    ) {
        if self.found.len() < MAX_EXEMPLARS
            && !bytes.is_empty()
            && let Ok(exemplar) = read(bytes, symbols)
        {
            self.found.push((series, exemplar));
        } else {
            self.dropped += 1;
        }
    }

    /// The number of exemplars in the request, dropped ones included.
    pub(super) fn total(&self) -> u64 {
        self.found.len() as u64 + self.dropped
    }

    /// Attaches each exemplar to the first point of its series that is not older than the exemplar,
    /// or else to the series' last point. Returns the number attached.
    pub(super) fn attach(
        self,
        resolver: &mut SeriesResolver<'a>,
        batch: &mut Batch,
        store: &mut Store,
    ) -> u64 {
        if self.found.is_empty() {
            return 0;
        }
        // Match by name and not by metric id, since an exemplar does not say whether its series is
        // a native histogram.
        let mut found = Vec::new();
        for (series, exemplar) in self.found {
            if let Ok(name) = resolver.name(&series)
                && let Ok(attrs) = resolver.attrs(&series, store)
            {
                found.push(((name, attrs), exemplar));
            }
        }
        let mut rows: ahash::HashMap<_, Vec<usize>> =
            found.iter().map(|(key, _)| (*key, Vec::new())).collect();
        for (row, &series) in batch.series().iter().enumerate() {
            let key = store.key(series);
            if let Some(rows) = rows.get_mut(&(&*store.metrics[key.metric].name, key.attrs)) {
                rows.push(row);
            }
        }
        let mut placed = Vec::new();
        for (key, mut exemplar) in found {
            let Some(rows) = rows.get(&key) else { continue };
            let later = rows.partition_point(|&row| batch.get(row).time < exemplar.time);
            let Some(&row) = rows.get(later).or(rows.last()) else { continue };
            if exemplar.time.0 == 0 {
                exemplar.time = batch.get(row).time;
            }
            placed.push((row, exemplar));
        }
        placed.sort_by_key(|(row, _)| *row);
        for group in placed.chunk_by_mut(|(a, _), (b, _)| a == b) {
            let (row, _) = group[0];
            batch
                .set_exemplars(row, group.iter_mut().map(|(_, exemplar)| std::mem::take(exemplar)));
        }
        placed.len() as u64
    }
}

fn read<'a>(bytes: &'a [u8], symbols: Option<&Symbols<'a>>) -> Result<Exemplar> {
    let invalid = || DecodeError::Malformed(String::new());
    let mut value = 0.0;
    let mut millis = 0;
    let mut fields = Fields(bytes);
    while let Some((number, field)) = fields.next()? {
        match number {
            2 => value = field.double()?,
            3 => millis = field.varint()? as i64,
            _ => {}
        }
    }
    let time = Timestamp::from_millis(millis).ok_or_else(invalid)?;
    let mut exemplar = Exemplar { time, value: Some(Number::Double(value)), ..Exemplar::default() };
    let mut attributes = Vec::new();
    let mut chars = 0;
    let mut add = |name: &'a str, value: &'a str| {
        chars += name.chars().count() + value.chars().count();
        match name {
            _ if name.is_empty() || chars > MAX_EXEMPLAR_CHARS => return Err(invalid()),
            "trace_id" if let Some(id) = from_hex(value) => exemplar.trace_id = Some(id),
            "span_id" if let Some(id) = from_hex(value) => exemplar.span_id = Some(id),
            _ => attributes.push(Attribute::text(name, value)),
        }
        Ok(())
    };
    match symbols {
        Some(symbols) => symbols.each_label(bytes, |name, value| {
            // Check the length before reading the bytes, since any number of exemplars can share
            // one long symbol.
            if name.len() + value.len() > 4 * MAX_EXEMPLAR_CHARS {
                return Err(invalid());
            }
            add(text(name)?, text(value)?)
        })?,
        None => each_field(bytes, 1, |label| {
            let (name, value) = read_label(label.bytes()?)?;
            add(name, value)
        })?,
    }
    Ok(Exemplar { attributes: attributes.into_iter().collect(), ..exemplar })
}

/// Parses a trace or span id of exactly `N` bytes.
fn from_hex<const N: usize>(text: &str) -> Option<[u8; N]> {
    let is_id = text.len() == 2 * N && text.bytes().all(|byte| byte.is_ascii_hexdigit());
    let number = u128::from_str_radix(text, 16).ok().filter(|_| is_id)?;
    number.to_be_bytes().last_chunk().copied()
}
