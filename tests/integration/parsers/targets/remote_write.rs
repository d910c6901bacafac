//! Prometheus remote write.

use gpupipe_wire::remote_write::{self, RemoteWriteEncoder};
use gpupipe_wire::translate::{Options, ResourceAttributes};

use super::Parser;
use super::points::Points;

pub(super) const PARSERS: &[Parser] = &[Parser(request, requests)];

/// `choice` picks the options.
fn encoder(choice: usize) -> RemoteWriteEncoder {
    let resource_attributes = [ResourceAttributes::Labels, ResourceAttributes::TargetInfo];
    RemoteWriteEncoder::new(Options {
        suffixes: choice & 1 == 0,
        scope_labels: choice & 2 != 0,
        resource_attributes: resource_attributes[choice >> 2 & 1],
    })
}

fn requests() -> Vec<Vec<u8>> {
    let metadata = b"\x1a\x0e\x08\x01\x12\x01m\x22\x04help\x2a\x01s";
    let translated = |otlp: &Vec<u8>| {
        [&super::otlp::decode(otlp).unwrap().encode(encoder(0)).0[..], metadata].concat()
    };
    super::otlp::requests().iter().map(translated).collect()
}

/// The points, and how many were refused.
fn decode(bytes: &[u8]) -> Option<(Points, u64)> {
    let mut read = Points::new();
    let request = remote_write::decode(bytes, &mut read.batch).ok()?;
    let refused = request.intern(&mut read.batch, &mut read.store).total();
    Some((read, refused))
}

/// Nothing that is sent would be refused.
pub(super) fn assert_translates(read: &Points, choice: usize) {
    let (encoded, points) = read.encode(encoder(choice));
    let (again, refused) = decode(&encoded).unwrap();
    assert!(refused == 0 && (points == 0 || !again.batch.is_empty()));
}

/// What is taken goes out as the same samples.
fn request(bytes: &[u8]) -> bool {
    let Some((read, refused)) = decode(bytes) else { return false };
    assert!(read.batch.len() + refused as usize <= bytes.len());
    read.assert_same(&decode(&read.encode(encoder(0)).0).unwrap().0);
    !read.batch.is_empty()
}
