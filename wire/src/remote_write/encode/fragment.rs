//! A series' labels, encoded once.

use gpupipe_pipeline::model::{NAME_LABEL, Timestamp};

use crate::proto::{Put, varint_size};
use crate::translate::LabelStyle;

/// A sorted label set as fields, and the places where the labels that vary belong.
pub(super) struct Fragment {
    fields: Box<[u8]>,
    name_at: u32,
    /// For `le` or `quantile`.
    bound_at: u32,
}

pub(super) fn put_label(out: &mut Vec<u8>, name: &str, value: &[&str]) {
    out.put_nested(1, |out| {
        out.put_text(1, name);
        out.put_header(2, value.iter().map(|piece| piece.len()).sum());
        value.iter().for_each(|piece| out.extend_from_slice(piece.as_bytes()));
    });
}

impl Fragment {
    pub(super) fn new(labels: &[(String, String)], style: LabelStyle) -> Self {
        let (mut fields, mut name_at, mut bound_at) = (Vec::new(), 0, 0);
        for (name, value) in labels {
            put_label(&mut fields, name, &[value]);
            if name.as_str() < NAME_LABEL {
                name_at = fields.len() as u32;
            }
            if name.as_str() < style.bound_label().unwrap_or(NAME_LABEL) {
                bound_at = fields.len() as u32;
            }
        }
        Self { fields: fields.into(), name_at, bound_at }
    }

    pub(super) fn size(&self) -> usize {
        self.fields.len()
    }

    /// Begins a series, with its name and bound labels. The caller appends `rest` more bytes.
    #[inline]
    pub(super) fn begin(&self, out: &mut Vec<u8>, [name, bound]: [&[u8]; 2], rest: usize) {
        out.put_header(1, self.fields.len() + name.len() + bound.len() + rest);
        let (before, after) = self.fields.split_at(self.name_at as usize);
        out.extend_from_slice(before);
        out.extend_from_slice(name);
        if bound.is_empty() {
            out.extend_from_slice(after);
        } else {
            let (between, after) = after.split_at((self.bound_at - self.name_at) as usize);
            [between, bound, after].iter().for_each(|piece| out.extend_from_slice(piece));
        }
    }

    /// A series of one sample, and the fields `more`.
    #[inline]
    pub(super) fn put_sample(
        &self,
        out: &mut Vec<u8>,
        own: [&[u8]; 2],
        (time, value): (Timestamp, f64),
        more: &[u8],
    ) {
        let sample_size = 10 + varint_size(time.millis());
        self.begin(out, own, 2 + sample_size + more.len());
        out.put_header(2, sample_size);
        out.put_double(1, value);
        out.put_varint(2, time.millis());
        if !more.is_empty() {
            out.extend_from_slice(more);
        }
    }
}
