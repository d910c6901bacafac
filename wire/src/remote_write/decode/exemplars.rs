//! Exemplars. Prometheus sends them in entries of their own, so they are matched with their points
//! once the whole request has been read.

use gpupipe_model::store::Store;
use gpupipe_model::{Attribute, Batch, Exemplar, Number, Timestamp};

use super::intern::{Namer, text};
use super::{Raw, Result, Symbols, read_label};
use crate::DecodeError;
use crate::proto::{Fields, each_field};
use crate::remote_write::MAX_EXEMPLAR_CHARS;

/// In one request. The rest are dropped.
const MAX_EXEMPLARS: usize = 65_536;

#[derive(Default)]
pub(super) struct Exemplars<'a> {
    found: Vec<(Raw<'a>, Exemplar)>,
    pub dropped: u64,
}

impl<'a> Exemplars<'a> {
    /// A broken exemplar costs nothing but itself.
    pub(super) fn read(&mut self, series: Raw<'a>, bytes: &'a [u8], symbols: Option<&Symbols<'a>>) {
        let is_wanted = self.found.len() < MAX_EXEMPLARS && !bytes.is_empty();
        match is_wanted.then(|| read(bytes, symbols)) {
            Some(Ok(exemplar)) => self.found.push((series, exemplar)),
            _ => self.dropped += 1,
        }
    }

    /// Gives each to the first point of its series that is no older, or else to the last. Returns
    /// how many were given, and how many were lost.
    pub(super) fn attach(
        self,
        namer: &mut Namer<'a>,
        batch: &mut Batch,
        store: &mut Store,
    ) -> (u64, u64) {
        let all = self.found.len() as u64 + self.dropped;
        if self.found.is_empty() {
            return (0, all);
        }
        // By name, since an exemplar does not tell whether its series is a native histogram.
        let key = |(series, exemplar)| {
            Some(((namer.name(&series).ok()?, namer.attrs(&series, store).ok()?), exemplar))
        };
        let found: Vec<_> = self.found.into_iter().filter_map(key).collect();
        let mut rows: ahash::HashMap<_, Vec<usize>> =
            found.iter().map(|(key, _)| (*key, Vec::new())).collect();
        for (row, &series) in batch.series().iter().enumerate() {
            let key = store.key(series);
            if let Some(rows) = rows.get_mut(&(&*store.metrics[key.metric].name, key.attrs)) {
                rows.push(row);
            }
        }
        let place = |(key, mut exemplar): (_, Exemplar)| {
            let rows = rows.get(&key)?;
            let later = rows.partition_point(|&row| batch.get(row).time < exemplar.time);
            let row = *rows.get(later).or(rows.last())?;
            if exemplar.time.0 == 0 {
                exemplar.time = batch.get(row).time;
            }
            Some((row, exemplar))
        };
        let mut placed: Vec<_> = found.into_iter().filter_map(place).collect();
        placed.sort_by_key(|(row, _)| *row);
        for own in placed.chunk_by_mut(|a, b| a.0 == b.0) {
            batch.set_exemplars(own[0].0, own.iter_mut().map(|(_, own)| std::mem::take(own)));
        }
        (placed.len() as u64, all - placed.len() as u64)
    }
}

fn read<'a>(bytes: &'a [u8], symbols: Option<&Symbols<'a>>) -> Result<Exemplar> {
    let invalid = || DecodeError::Malformed(String::new());
    let (mut value, mut millis, mut fields) = (0.0, 0, Fields(bytes));
    while let Some((number, field)) = fields.next()? {
        match number {
            2 => value = field.double()?,
            3 => millis = field.varint()? as i64,
            _ => {}
        }
    }
    let time = Timestamp::from_millis(millis).ok_or_else(invalid)?;
    let mut exemplar = Exemplar { time, value: Some(Number::Double(value)), ..Exemplar::default() };
    let (mut attributes, mut chars) = (Vec::new(), 0);
    let mut add = |(name, value): (&'a str, &'a str)| {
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
            // Before the bytes are looked at, since any number of exemplars can share a symbol.
            if name.len() + value.len() > 4 * MAX_EXEMPLAR_CHARS {
                return Err(invalid());
            }
            add((text(name)?, text(value)?))
        })?,
        None => each_field(bytes, 1, |label| add(read_label(label.bytes()?)?))?,
    }
    Ok(Exemplar { attributes: attributes.into_iter().collect(), ..exemplar })
}

fn from_hex<const N: usize>(text: &str) -> Option<[u8; N]> {
    let is_id = text.len() == 2 * N && text.bytes().all(|byte| byte.is_ascii_hexdigit());
    let number = u128::from_str_radix(text, 16).ok().filter(|_| is_id)?;
    number.to_be_bytes().last_chunk().copied()
}
