//! Decodes and re-encodes points in OTLP and remote write, for the checks of both protocols.

use gpupipe_model::Batch;
use gpupipe_wire::DecodeError;
use gpupipe_wire::otlp::{self, OtlpEncoder};
use gpupipe_wire::remote_write::{self, Downgrade, Extras, RemoteWriteEncoder, Request};
use gpupipe_wire::translate::{Options, ResourceAttributes};
use opentelemetry_proto::tonic::collector::metrics::v1::ExportMetricsServiceRequest as Export;
use prost::Message;

use crate::points::Points;

/// Decodes an OTLP request. `None` if it is malformed.
pub(crate) fn decode_otlp(bytes: &[u8]) -> Option<Points> {
    let mut decoded = Points::new();
    otlp::decode(bytes, &mut decoded.batch).ok()?.intern(&mut decoded.batch, &mut decoded.store);
    Some(decoded)
}

/// Encodes points as OTLP and decodes them again, as the next hop would. Asserts that no point is
/// left out, and that `prost` can decode the request too.
pub(crate) fn through_otlp(decoded: &Points) -> Points {
    let (encoded, points) = decoded.encode(OtlpEncoder::default());
    assert_eq!(points, decoded.batch.len());
    Export::decode(&*encoded).unwrap();
    decode_otlp(&encoded).unwrap()
}

/// The decoder of one version of remote write.
pub(crate) type Decode = for<'a> fn(&'a [u8], &mut Batch) -> Result<Request<'a>, DecodeError>;

/// Translation options, chosen by the three low bits of `choice`.
fn options(choice: usize) -> Options {
    let resource_attributes =
        if choice & 4 == 0 { ResourceAttributes::Labels } else { ResourceAttributes::TargetInfo };
    Options { suffixes: choice & 1 == 0, scope_labels: choice & 2 != 0, resource_attributes }
}

/// An encoder of remote write 1.0, with the options that `choice` selects.
pub(crate) fn encoder(choice: usize) -> RemoteWriteEncoder {
    RemoteWriteEncoder::new(options(choice))
}

/// Encodes points as the remote write exporter queues them for version 2.0, with metadata, exemplars
/// and native histograms.
pub(crate) fn encode_for_queue(points: &Points, choice: usize) -> Vec<u8> {
    let extras = Extras { for_v2: true, metadata: true, exemplars: true, native_histograms: true };
    points.encode(RemoteWriteEncoder::with_extras(options(choice), extras)).0
}

/// Decodes a remote write request into its points, and the number of points that were refused.
pub(crate) fn decode_remote_write(bytes: &[u8], decode: Decode) -> Option<(Points, u64)> {
    let mut decoded = Points::new();
    let request = decode(bytes, &mut decoded.batch).ok()?;
    let refused = request.intern(&mut decoded.batch, &mut decoded.store).total();
    Some((decoded, refused))
}

/// Asserts that gpupipe would refuse nothing that it sends of `points`, in either version of remote
/// write.
pub(crate) fn assert_translates(points: &Points, choice: usize) {
    let (encoded, sent) = points.encode(encoder(choice));
    let (again, refused) = decode_remote_write(&encoded, remote_write::decode).unwrap();
    assert!(refused == 0 && (sent == 0 || !again.batch.is_empty()));

    let queued = encode_for_queue(points, choice);
    let (v2, counts) = remote_write::to_v2(&queued).unwrap();
    let v1 = Downgrade::default().request(&queued).unwrap();
    let (new, refused) = decode_remote_write(&v2, remote_write::decode_v2).unwrap();
    let (old, _) = decode_remote_write(&v1, remote_write::decode).unwrap();
    assert_eq!((new.batch.len() as u64, refused), (counts.samples + counts.histograms, 0));
    assert_eq!(old.batch.len(), new.batch.len());
    assert_eq!(remote_write::split_native(&queued).unwrap().histograms, counts.histograms);
}
