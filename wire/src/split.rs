//! Takes an encoded request apart, to send it in smaller pieces or over several connections.

use crate::DecodeError;
use crate::proto::{Fields, Put};

type Result<T> = std::result::Result<T, DecodeError>;

/// Resource, scope, metric and the metric's data.
const OTLP_DEPTH: usize = 4;

/// A message that holds items, or holds messages that do.
struct Envelope {
    number: u8,
    /// Its other fields, which each piece repeats.
    own: Vec<u8>,
}

/// What cannot be divided: an OTLP point, or a top-level field of remote write.
struct Item<'a> {
    /// With its tag and length.
    field: &'a [u8],
    /// Its envelopes, from the outside in.
    path: [u32; OTLP_DEPTH],
    series: u32,
}

/// The items of a request, in order.
#[derive(Default)]
pub struct Items<'a> {
    items: Vec<Item<'a>>,
    envelopes: Vec<Envelope>,
    depth: usize,
}

/// Visits each field's number, all of its bytes, and its content if it has any.
fn each<'a>(
    message: &'a [u8],
    mut visit: impl FnMut(u64, &'a [u8], &'a [u8]) -> Result<()>,
) -> Result<()> {
    let mut fields = Fields(message);
    loop {
        let rest = fields.0;
        let Some((number, field)) = fields.next()? else { return Ok(()) };
        visit(number, &rest[..rest.len() - fields.0.len()], field.bytes().unwrap_or_default())?;
    }
}

/// Of the fields `wanted`, whatever their order. It is the same in every process.
fn hash_labels(message: &[u8], wanted: u64) -> Result<u32> {
    let mut sum = 0u32;
    each(message, |number, _, label| {
        sum = sum.wrapping_add(if number == wanted { crc32fast::hash(label) } else { 0 });
        Ok(())
    })?;
    Ok(sum)
}

impl<'a> Items<'a> {
    /// Those of remote write 1.0.
    pub fn of_remote_write(request: &'a [u8]) -> Result<Self> {
        let mut items = Vec::new();
        each(request, |number, field, content| {
            let series = if number == 1 { hash_labels(content, 1)? } else { 0 };
            items.push(Item { field, path: [0; OTLP_DEPTH], series });
            Ok(())
        })?;
        Ok(Self { items, ..Self::default() })
    }

    /// Those of OTLP. Envelopes that hold no point are left out.
    pub fn of_otlp(request: &'a [u8]) -> Result<Self> {
        let mut items = Self { depth: OTLP_DEPTH, ..Self::default() };
        each(request, |number, _, content| match number {
            1 => items.open(1, content, 0, [0; OTLP_DEPTH], 0),
            _ => Ok(()),
        })?;
        Ok(items)
    }

    fn open(
        &mut self,
        number: u8,
        message: &'a [u8],
        level: usize,
        mut path: [u32; OTLP_DEPTH],
        mut resource: u32,
    ) -> Result<()> {
        let is_inner = |inner: u64| match level {
            0 | 1 => inner == 2,
            2 => matches!(inner, 5 | 7 | 9 | 10 | 11),
            _ => inner == 1,
        };
        let mut own = Vec::new();
        each(message, |inner, field, content| {
            if (level, inner) == (0, 1) {
                resource = hash_labels(content, 1)?;
            }
            own.extend_from_slice(if is_inner(inner) { &[] } else { field });
            Ok(())
        })?;
        path[level] = self.envelopes.len() as u32;
        self.envelopes.push(Envelope { number, own });
        each(message, |inner, field, content| {
            if !is_inner(inner) {
                return Ok(());
            } else if level + 1 < OTLP_DEPTH {
                return self.open(inner as u8, content, level + 1, path, resource);
            }
            let attributes = match number {
                9 => 9,
                10 => 1,
                _ => 7,
            };
            let series = resource.wrapping_add(hash_labels(content, attributes)?);
            self.items.push(Item { field, path, series });
            Ok(())
        })
    }

    /// For each item, a number that all items of its series have.
    pub fn series(&self) -> impl ExactSizeIterator<Item = u32> {
        self.items.iter().map(|item| item.series)
    }

    /// A request of the items at these rising positions.
    pub fn request(&self, positions: &[usize]) -> Vec<u8> {
        let items: Vec<_> = positions.iter().filter_map(|&at| self.items.get(at)).collect();
        let mut out = Vec::new();
        self.write(&items, 0, &mut out);
        out
    }

    fn write(&self, items: &[&Item<'_>], level: usize, out: &mut Vec<u8>) {
        if level == self.depth {
            return items.iter().for_each(|item| out.extend_from_slice(item.field));
        }
        for run in items.chunk_by(|a, b| a.path[level] == b.path[level]) {
            let Envelope { number, own } = &self.envelopes[run[0].path[level] as usize];
            out.put_nested(*number, |out| {
                out.extend_from_slice(own);
                self.write(run, level + 1, out);
            });
        }
    }
}
