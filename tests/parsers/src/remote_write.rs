//! Checks the decoders of Prometheus remote write 1.0 and 2.0.

use gpupipe_model::{Batch, Kind, Point, Timestamp, Value};
use gpupipe_wire::remote_write;

use crate::parser::Parser;
use crate::points::Points;
use crate::round_trip::{
    Decode, assert_translates, decode_otlp, decode_remote_write, encoder, through_otlp,
};

pub(crate) const PARSERS: &[Parser] = &[
    Parser::new(|bytes| request(bytes, remote_write::decode), requests),
    Parser::new(|bytes| request(bytes, remote_write::decode_v2), requests_v2),
];

/// Encodes a length-delimited protobuf field whose content is `parts`, joined.
fn field(number: u32, parts: &[&[u8]]) -> Vec<u8> {
    let mut out = Vec::new();
    prost::encoding::bytes::encode(number, &parts.concat(), &mut out);
    out
}

/// The protobuf field that gives a sample the value 1.
const ONE: &[u8] = b"\x09\0\0\0\0\0\0\xf0\x3f";
/// The protobuf fields that give an exemplar its value and timestamp.
const EXEMPLAR_VALUE_AND_TIME: &[u8] = b"\x11\0\0\0\0\0\0\xf0\x3f\x18\x09";

/// Encodes three native histograms as protobuf field `number`: one exponential, one with a custom
/// bound, and one with float counts.
fn histograms(number: u32) -> Vec<u8> {
    let span = field(11, &[b"\x08\x00\x10\x02"]);
    let deltas = field(12, &[b"\x02\x02"]);
    let floats = field(13, &[&ONE[1..], &[0; 8]]);
    let negative = [field(8, &[b"\x08\x03\x10\x01"]), field(9, &[b"\x02"])].concat();
    [
        field(number, &[b"\x08\x05\x20\x06\x30\x01", &negative, &span, &deltas, b"\x78\x0a"]),
        field(
            number,
            &[b"\x08\x03\x20\x69", &span, &deltas, b"\x78\x0b", &field(16, &[&ONE[1..]])],
        ),
        field(number, &[b"\x11", &ONE[1..], &span, &floats, b"\x70\x03\x78\x0c"]),
    ]
    .concat()
}

pub(crate) fn requests() -> Vec<Vec<u8>> {
    let label = |key: &[u8], value: &[u8]| field(1, &[&field(1, &[key]), &field(2, &[value])]);
    let exemplar = field(3, &[&label(b"span_id", b"0123456789abcdef"), EXEMPLAR_VALUE_AND_TIME]);
    let native = [
        field(1, &[&label(b"__name__", b"m"), &field(2, &[ONE, b"\x10\x09"]), &exemplar]),
        field(1, &[&label(b"__name__", b"h"), &label(b"a", b"b"), &histograms(4), &exemplar]),
        field(3, &[b"\x08\x01\x12\x01m\x22\x04help\x2a\x01s"]),
    ];
    let translated = |otlp: &Vec<u8>| decode_otlp(otlp).unwrap().encode(encoder(0)).0;
    crate::otlp::requests().iter().map(translated).chain([native.concat()]).collect()
}

fn requests_v2() -> Vec<Vec<u8>> {
    let symbols = ["", "__name__", "m_total", "h", "span_id", "0123456789abcdef", "é"];
    let symbols = symbols.map(|symbol| field(4, &[symbol.as_bytes()])).concat();
    let exemplar = field(4, &[&field(1, &[&[4, 5]]), EXEMPLAR_VALUE_AND_TIME]);
    let sample = field(2, &[ONE, b"\x10\x09\x18\x01"]);
    let metadata = field(5, &[b"\x08\x01\x18\x06\x20\x03"]);
    let counter = field(5, &[&field(1, &[&[1, 2, 3, 6]]), &sample, &exemplar, &metadata]);
    let native = field(5, &[&field(1, &[&[1, 3]]), &histograms(3), &exemplar, b"\x30\x02"]);
    vec![[&symbols[..], &counter].concat(), [counter, native, symbols].concat()]
}

/// Keeps only what remote write 1.0 must carry: plain samples, with no start times or exemplars.
fn samples(Points { batch: all, store }: Points) -> Points {
    let is_sample = |point: &Point<'_>| {
        let is_plain = matches!(store.view(point.series).metric.kind, Kind::Prometheus(_));
        is_plain && matches!(point.value, Value::Number(_) | Value::None)
    };
    let mut batch = Batch::default();
    batch.extend(all.iter().filter(is_sample).map(|point| Point {
        start: Timestamp(0),
        exemplars: &[],
        ..point
    }));
    Points { batch, store }
}

/// The points of an accepted remote write request are valid in both remote write and OTLP, and its
/// samples go out as they came.
fn request(bytes: &[u8], decode: Decode) -> bool {
    let Some((taken, refused)) = decode_remote_write(bytes, decode) else { return false };
    assert!(taken.batch.len() + refused as usize <= bytes.len());
    assert_translates(&taken, 0);
    // OTLP treats a timestamp of 0 as missing, and refuses the point.
    let timed = taken.batch.iter().filter(|point| point.time != Timestamp(0));
    assert_eq!(through_otlp(&taken).batch.len(), timed.count());
    let is_accepted = !taken.batch.is_empty();
    let taken = samples(taken);
    taken.assert_same(
        &decode_remote_write(&taken.encode(encoder(0)).0, remote_write::decode).unwrap().0,
    );
    is_accepted
}
