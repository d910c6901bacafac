//! Takes an encoded request apart, to send it in smaller pieces or over several connections.

use crate::error::Result;
use crate::proto::{Put, each_raw_field};

/// The number of messages around an OTLP point: resource, scope, metric and the metric's data.
const OTLP_DEPTH: usize = 4;

/// A protobuf message that encloses items, directly or through other envelopes.
struct Envelope {
    /// The envelope's field number in its parent.
    number: u8,
    /// The fields that hold no items, such as a metric's name. Each piece of the request repeats
    /// them.
    shared_fields: Vec<u8>,
}

/// The smallest unit of a request: an OTLP point, or a top-level field of remote write.
struct Item<'a> {
    /// The encoded field, with its tag and length.
    field: &'a [u8],
    /// The indexes of the protobuf messages that enclose this item, from the outside in.
    path: [u32; OTLP_DEPTH],
    /// A hash of the item's labels.
    series: u32,
}

/// The items of a request, in order.
#[derive(Default)]
pub struct Items<'a> {
    items: Vec<Item<'a>>,
    envelopes: Vec<Envelope>,
    /// The number of protobuf messages that enclose each item of the request.
    depth: usize,
}

/// Visits each field's number, its encoded bytes, and its content if it is length-delimited.
fn each<'a>(
    message: &'a [u8],
    mut visit: impl FnMut(u64, &'a [u8], &'a [u8]) -> Result<()>,
) -> Result<()> {
    each_raw_field(message, |number, field, raw| {
        visit(number, raw, field.bytes().unwrap_or_default())
    })
}

/// Hashes the fields of `message` that have the number `wanted`. The result does not depend on
/// their order, and is the same in every process.
fn hash_labels(message: &[u8], wanted: u64) -> Result<u32> {
    let mut sum = 0u32;
    each(message, |number, _, label| {
        if number == wanted {
            sum = sum.wrapping_add(crc32fast::hash(label));
        }
        Ok(())
    })?;
    Ok(sum)
}

impl<'a> Items<'a> {
    /// Splits a remote write 1.0 request into its top-level fields.
    pub fn of_remote_write(request: &'a [u8]) -> Result<Self> {
        let mut items = Vec::new();
        each(request, |number, field, content| {
            let series = if number == 1 { hash_labels(content, 1)? } else { 0 };
            items.push(Item { field, path: [0; OTLP_DEPTH], series });
            Ok(())
        })?;
        Ok(Self { items, ..Self::default() })
    }

    /// Splits an OTLP request into its points. Envelopes that hold no point are left out.
    pub fn of_otlp(request: &'a [u8]) -> Result<Self> {
        let mut items = Self { depth: OTLP_DEPTH, ..Self::default() };
        each(request, |number, _, content| match number {
            1 => items.add_envelope(1, content, 0, [0; OTLP_DEPTH], 0),
            _ => Ok(()),
        })?;
        Ok(items)
    }

    /// Records `message` as an envelope at depth `level`, and adds the points inside it. `resource`
    /// is the hash of the enclosing resource's attributes.
    fn add_envelope(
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
        let mut shared_fields = Vec::new();
        each(message, |inner, field, content| {
            if (level, inner) == (0, 1) {
                resource = hash_labels(content, 1)?;
            }
            if !is_inner(inner) {
                shared_fields.extend_from_slice(field);
            }
            Ok(())
        })?;
        path[level] = self.envelopes.len() as u32;
        self.envelopes.push(Envelope { number, shared_fields });
        each(message, |inner, field, content| {
            if !is_inner(inner) {
                return Ok(());
            } else if level + 1 < OTLP_DEPTH {
                return self.add_envelope(inner as u8, content, level + 1, path, resource);
            }
            // Histogram (9) and exponential histogram (10) points number their attributes
            // differently.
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

    /// A hash for each item, which is the same for all items of a series.
    pub fn series(&self) -> impl ExactSizeIterator<Item = u32> {
        self.items.iter().map(|item| item.series)
    }

    /// Builds a request of the items at `positions`, which must be in rising order.
    pub fn request(&self, positions: &[usize]) -> Vec<u8> {
        let items: Vec<_> = positions.iter().filter_map(|&at| self.items.get(at)).collect();
        let mut out = Vec::new();
        self.write(&items, 0, &mut out);
        out
    }

    fn write(&self, items: &[&Item<'_>], level: usize, out: &mut Vec<u8>) {
        if level == self.depth {
            for item in items {
                out.extend_from_slice(item.field);
            }
            return;
        }
        for run in items.chunk_by(|a, b| a.path[level] == b.path[level]) {
            let Envelope { number, shared_fields } = &self.envelopes[run[0].path[level] as usize];
            out.put_nested(*number, |out| {
                out.extend_from_slice(shared_fields);
                self.write(run, level + 1, out);
            });
        }
    }
}
