//! Checks the reader of a queue's files, and the code that converts and splits queued requests.

use gpupipe_wire::remote_write::{self, Downgrade};
use gpupipe_wire::split::Items;

use crate::parser::Parser;
use crate::round_trip::{decode_otlp, decode_remote_write, encode_for_queue};

pub(crate) const PARSERS: &[Parser] = &[
    Parser::new(files, || segments().iter().map(|segment| with_checksums(segment)).collect()),
    Parser::new(|bytes| files(&with_checksums(bytes)), segments),
    Parser::new(transcode, queued_requests),
    Parser::new(split_remote_write, queued_requests),
    Parser::new(split_otlp, crate::otlp::requests),
];

/// Two queue files whose checksums are still 0: a cursor followed by records, and records alone.
fn segments() -> Vec<Vec<u8>> {
    let record = |position: u64, payload: &[u8]| {
        let sizes = [3, payload.len() as u32, payload.len() as u32, 0, 0].map(u32::to_le_bytes);
        let places = [position, 1_700_000_000_000].map(u64::to_le_bytes);
        [b"\x01gpq\0\0\0\0", places.as_flattened(), sizes.as_flattened(), &[0, 0], payload].concat()
    };
    let records = [record(0, b"first"), record(3, b""), record(9, b"\x01gp after a gap")].concat();
    let cursor = [3u64, 6, 20].map(u64::to_le_bytes);
    vec![[b"\x01gpc\0\0\0\0", cursor.as_flattened(), &records].concat(), records]
}

/// Corrects every checksum in a queue file, so that mutations reach the fields that checksums guard.
fn with_checksums(bytes: &[u8]) -> Vec<u8> {
    let mut file = bytes.to_vec();
    let mut write_checksum = |at: usize, covered: std::ops::Range<usize>| {
        if let Some(crc) = file.get(covered).map(crc32fast::hash) {
            file[at..at + 4].copy_from_slice(&crc.to_le_bytes());
        }
    };
    for (at, header) in bytes.windows(46).enumerate().rev() {
        if header.starts_with(b"\x01gpq") {
            let size = u32::from_le_bytes(header[28..32].try_into().unwrap()) as usize;
            write_checksum(at + 40, at + 46..at + 46 + size);
            write_checksum(at + 4, at + 8..at + 46);
        }
    }
    if bytes.starts_with(b"\x01gpc") {
        write_checksum(4, 8..32);
    }
    file
}

fn files(bytes: &[u8]) -> bool {
    let blocks = gpupipe_exporters::read_queue(bytes);
    assert!(blocks <= bytes.len() / 46);
    blocks > 0
}

fn queued_requests() -> Vec<Vec<u8>> {
    let queued = |request: &Vec<u8>| {
        encode_for_queue(&decode_remote_write(request, remote_write::decode).unwrap().0, 0)
    };
    crate::remote_write::requests().iter().map(queued).collect()
}

/// Converting a queued request to remote write 1.0 or 2.0 gives a request of bounded size, and
/// splitting off its native histograms loses no bytes.
fn transcode(bytes: &[u8]) -> bool {
    if let Ok(split) = remote_write::split_native(bytes) {
        assert_eq!(split.native.len() + split.rest.len(), bytes.len());
    }
    if let Ok(v1) = Downgrade::default().request(bytes) {
        assert!(v1.len() <= bytes.len() * bytes.len());
    }
    let Ok((v2, counts)) = remote_write::to_v2(bytes) else { return false };
    assert!(v2.len() <= 2 + 8 * bytes.len());
    counts.samples + counts.histograms > 0
}

/// Splits a request's items into two requests, at a position that `choice` selects.
fn parts(items: &Items<'_>, choice: usize) -> [Vec<u8>; 2] {
    let all: Vec<_> = (0..items.series().len()).collect();
    let (first, second) = all.split_at(choice % (all.len() + 1));
    [first, second].map(|positions| items.request(positions))
}

fn split_remote_write(bytes: &[u8]) -> bool {
    let Ok(items) = Items::of_remote_write(bytes) else { return false };
    assert_eq!(parts(&items, bytes.len()).concat(), bytes);
    items.series().len() > 0
}

/// Checks the splitting of a queued OTLP request in two. The parts together must have all its
/// points, and the hash that identifies each point's series must not change.
fn split_otlp(bytes: &[u8]) -> bool {
    if let Ok(items) = Items::of_otlp(bytes) {
        let again = parts(&items, bytes.len()).concat();
        assert!(Items::of_otlp(&again).unwrap().series().eq(items.series()));
    }
    // A queue holds only what gpupipe's encoder wrote, so the input is encoded again first.
    let Some(whole) = decode_otlp(bytes) else { return false };
    let queued = whole.encode(gpupipe_wire::otlp::OtlpEncoder::default()).0;
    let items = Items::of_otlp(&queued).unwrap();
    assert_eq!(items.series().len(), whole.batch.len());
    whole.assert_same(&decode_otlp(&parts(&items, bytes.len()).concat()).unwrap());
    !whole.batch.is_empty()
}
