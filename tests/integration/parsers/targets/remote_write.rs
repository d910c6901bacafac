//! Prometheus remote write.

use gpupipe_model::{Batch, Kind, Point, Timestamp, Value};
use gpupipe_wire::DecodeError;
use gpupipe_wire::remote_write::{self, Downgrade, Extras, RemoteWriteEncoder, Request};
use gpupipe_wire::translate::{Options, ResourceAttributes};

use super::Parser;
use super::points::Points;

pub(super) const PARSERS: &[Parser] = &[
    Parser(|bytes| request(bytes, remote_write::decode), requests),
    Parser(|bytes| request(bytes, remote_write::decode_v2), requests_v2),
];

type Decode = for<'a> fn(&'a [u8], &mut Batch) -> Result<Request<'a>, DecodeError>;

/// `choice` picks the options.
fn options(choice: usize) -> Options {
    let resource_attributes = [ResourceAttributes::Labels, ResourceAttributes::TargetInfo];
    Options {
        suffixes: choice & 1 == 0,
        scope_labels: choice & 2 != 0,
        resource_attributes: resource_attributes[choice >> 2 & 1],
    }
}

fn encoder(choice: usize) -> RemoteWriteEncoder {
    RemoteWriteEncoder::new(options(choice))
}

/// The queued layout, with all that it can carry.
pub(super) fn for_v2(points: &Points, choice: usize) -> Vec<u8> {
    let extras = Extras { for_v2: true, metadata: true, exemplars: true, native_histograms: true };
    points.encode(RemoteWriteEncoder::with_extras(options(choice), extras)).0
}

/// A field that holds `parts`.
fn field(number: u32, parts: &[&[u8]]) -> Vec<u8> {
    let mut out = Vec::new();
    prost::encoding::bytes::encode(number, &parts.concat(), &mut out);
    out
}

/// The value 1, as field 1 of a sample.
const ONE: &[u8] = b"\x09\0\0\0\0\0\0\xf0\x3f";
/// An exemplar's value and time.
const MEASURED: &[u8] = b"\x11\0\0\0\0\0\0\xf0\x3f\x18\x09";

/// Native histograms, as field `number`: one exponential, one with a bound, and one of floats.
fn histograms(number: u32) -> Vec<u8> {
    let span = field(11, &[b"\x08\x00\x10\x02"]);
    let (deltas, floats) = (field(12, &[b"\x02\x02"]), field(13, &[&ONE[1..], &[0; 8]]));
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

pub(super) fn requests() -> Vec<Vec<u8>> {
    let label = |key: &[u8], value: &[u8]| field(1, &[&field(1, &[key]), &field(2, &[value])]);
    let exemplar = field(3, &[&label(b"span_id", b"0123456789abcdef"), MEASURED]);
    let native = [
        field(1, &[&label(b"__name__", b"m"), &field(2, &[ONE, b"\x10\x09"]), &exemplar]),
        field(1, &[&label(b"__name__", b"h"), &label(b"a", b"b"), &histograms(4), &exemplar]),
        field(3, &[b"\x08\x01\x12\x01m\x22\x04help\x2a\x01s"]),
    ];
    let translated = |otlp: &Vec<u8>| super::otlp::decode(otlp).unwrap().encode(encoder(0)).0;
    super::otlp::requests().iter().map(translated).chain([native.concat()]).collect()
}

fn requests_v2() -> Vec<Vec<u8>> {
    let symbols = ["", "__name__", "m_total", "h", "span_id", "0123456789abcdef", "é"];
    let symbols = symbols.map(|symbol| field(4, &[symbol.as_bytes()])).concat();
    let exemplar = field(4, &[&field(1, &[&[4, 5]]), MEASURED]);
    let (sample, metadata) =
        (field(2, &[ONE, b"\x10\x09\x18\x01"]), field(5, &[b"\x08\x01\x18\x06\x20\x03"]));
    let counter = field(5, &[&field(1, &[&[1, 2, 3, 6]]), &sample, &exemplar, &metadata]);
    let native = field(5, &[&field(1, &[&[1, 3]]), &histograms(3), &exemplar, b"\x30\x02"]);
    vec![[&symbols[..], &counter].concat(), [counter, native, symbols].concat()]
}

/// The points, and how many were refused.
pub(super) fn read(bytes: &[u8], decode: Decode) -> Option<(Points, u64)> {
    let mut read = Points::new();
    let request = decode(bytes, &mut read.batch).ok()?;
    let refused = request.intern(&mut read.batch, &mut read.store).total();
    Some((read, refused))
}

/// Nothing that is sent would be refused.
pub(super) fn assert_translates(points: &Points, choice: usize) {
    let (encoded, sent) = points.encode(encoder(choice));
    let (again, refused) = read(&encoded, remote_write::decode).unwrap();
    assert!(refused == 0 && (sent == 0 || !again.batch.is_empty()));

    let queued = for_v2(points, choice);
    let (v2, counts) = remote_write::to_v2(&queued).unwrap();
    let v1 = Downgrade::default().request(&queued).unwrap();
    let [(new, refused), (old, _)] =
        [read(&v2, remote_write::decode_v2).unwrap(), read(&v1, remote_write::decode).unwrap()];
    assert_eq!((new.batch.len() as u64, refused), (counts.samples + counts.histograms, 0));
    assert_eq!(old.batch.len(), new.batch.len());
    assert_eq!(remote_write::split_native(&queued).unwrap().histograms, counts.histograms);
}

/// Without what 1.0 need not carry.
fn samples(Points { batch: all, store }: Points) -> Points {
    let is_sample = |point: &Point<'_>| {
        let is_plain = matches!(store.view(point.series).metric.kind, Kind::Prometheus(_));
        is_plain && matches!(point.value, Value::Number(_) | Value::None)
    };
    let mut batch = Batch::default();
    batch.extend(all.iter().filter(is_sample).map(|own| Point {
        start: Timestamp(0),
        exemplars: &[],
        ..own
    }));
    Points { batch, store }
}

/// What is taken is valid in both protocols, and its samples go out as they came.
fn request(bytes: &[u8], decode: Decode) -> bool {
    let Some((taken, refused)) = read(bytes, decode) else { return false };
    assert!(taken.batch.len() + refused as usize <= bytes.len());
    assert_translates(&taken, 0);
    // To OTLP, a time of 0 is none.
    let timed = taken.batch.iter().filter(|point| point.time != Timestamp(0));
    assert_eq!(super::otlp::passed_on(&taken).batch.len(), timed.count());
    let (is_accepted, taken) = (!taken.batch.is_empty(), samples(taken));
    taken.assert_same(&read(&taken.encode(encoder(0)).0, remote_write::decode).unwrap().0);
    is_accepted
}
