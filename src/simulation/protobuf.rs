//! Writes and reads remote write 1.0, with none of the product's code.

use std::collections::BTreeMap;

use gpupipe_model::STALE_NAN;

use super::clock::{Millis, START};

/// A series' labels, with its name under `__name__`.
pub(super) type Labels = BTreeMap<String, String>;

/// A sample's value. `None` is a stale marker.
pub(super) type Value = Option<f64>;

fn put_varint(mut number: u64, out: &mut Vec<u8>) {
    while number >= 0x80 {
        out.push(number as u8 | 0x80);
        number >>= 7;
    }
    out.push(number as u8);
}

fn put_field(number: u8, content: &[u8], out: &mut Vec<u8>) {
    out.push(number << 3 | 2);
    put_varint(content.len() as u64, out);
    out.extend_from_slice(content);
}

/// Encodes the label fields of a `TimeSeries`.
pub(super) fn encode_labels(labels: &Labels) -> Vec<u8> {
    let mut out = Vec::new();
    for (name, value) in labels {
        let mut label = Vec::new();
        put_field(1, name.as_bytes(), &mut label);
        put_field(2, value.as_bytes(), &mut label);
        put_field(1, &label, &mut out);
    }
    out
}

/// Appends to `request` a `TimeSeries` of one sample.
pub(super) fn put_sample(encoded_labels: &[u8], time: Millis, value: Value, request: &mut Vec<u8>) {
    let mut sample = vec![1 << 3 | 1];
    sample.extend_from_slice(&value.map_or(STALE_NAN, f64::to_bits).to_le_bytes());
    sample.push(2 << 3);
    put_varint((START + time) as u64, &mut sample);
    let mut series = encoded_labels.to_vec();
    put_field(2, &sample, &mut series);
    put_field(1, &series, request);
}

fn take_varint(bytes: &mut &[u8]) -> u64 {
    let (mut number, mut shift) = (0, 0);
    loop {
        let byte = bytes[0];
        *bytes = &bytes[1..];
        number |= u64::from(byte & 0x7f) << shift;
        if byte < 0x80 {
            return number;
        }
        shift += 7;
    }
}

/// Takes the next field, if it has this number and a length.
fn take_field<'a>(number: u8, bytes: &mut &'a [u8]) -> Option<&'a [u8]> {
    *bytes = bytes.strip_prefix(&[number << 3 | 2])?;
    let size = take_varint(bytes) as usize;
    bytes.split_off(..size)
}

pub(super) fn decode_labels(mut encoded: &[u8]) -> Labels {
    let mut labels = Labels::new();
    while let Some(mut label) = take_field(1, &mut encoded) {
        let mut text = |number| str::from_utf8(take_field(number, &mut label).unwrap()).unwrap();
        labels.insert(text(1).into(), text(2).into());
    }
    labels
}

/// Calls `visit` with the encoded labels, the time and the value of each sample of a request.
pub(super) fn read_samples(mut request: &[u8], mut visit: impl FnMut(&[u8], Millis, Value)) {
    while let Some(series) = take_field(1, &mut request) {
        let mut rest = series;
        while take_field(1, &mut rest).is_some() {}
        let encoded_labels = &series[..series.len() - rest.len()];
        while let Some(mut sample) = take_field(2, &mut rest) {
            let mut bits = 0;
            if sample[0] == 1 << 3 | 1 {
                bits = u64::from_le_bytes(sample[1..9].try_into().unwrap());
                sample = &sample[9..];
            }
            let time = take_varint(&mut &sample[1..]) as i64 - START;
            visit(encoded_labels, time, (bits != STALE_NAN).then(|| f64::from_bits(bits)));
        }
        assert!(rest.is_empty(), "a series has more than labels and samples");
    }
    assert!(request.is_empty(), "a request has more than series");
}
