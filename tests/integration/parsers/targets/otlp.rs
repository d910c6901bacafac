//! OTLP, as protobuf and as JSON.

use gpupipe_wire::otlp::{self, OtlpEncoder, Response, json};
use opentelemetry_proto::tonic::collector::metrics::v1::ExportMetricsServiceRequest as Export;
use prost::Message;

use super::Parser;
use super::points::Points;

const NESTED: &str = r#"{"resource_metrics":[{"resource":{"attributes":[{"key":"k","value":
{"kvlistValue":{"values":[{"key":"a","value":{"arrayValue":{"values":[{"bytesValue":"aGk="},
{"doubleValue":"NaN"},{"boolValue":true},{"intValue":-1},{}]}}}]}}}]},"scopeMetrics":[{"metrics":[
{"name":"m","metadata":[{"key":"prometheus.type","value":{"stringValue":"counter"}}],"sum":
{"aggregationTemporality":"AGGREGATION_TEMPORALITY_CUMULATIVE","isMonotonic":true,"dataPoints":[
{"timeUnixNano":1e18,"asDouble":1,"exemplars":[{"asInt":"2","spanId":"0123456789abcdef"}]},
{"timeUnixNano":"2000000000000000000","flags":1}]}}]}]}]}"#;

pub(super) const JSON: &[Parser] = &[Parser(json_request, json_requests)];
pub(super) const PROTOBUF: &[Parser] = &[
    Parser(request, requests),
    Parser(response, || vec![Response { rejected_points: 300, message: "é".into() }.encode()]),
];

fn json_requests() -> Vec<Vec<u8>> {
    let every_type = include_str!("../../support/every_type.json");
    // Remote write has no time for what happens in the first millisecond.
    let at = |time| every_type.replace("@now@", time).into();
    vec![at("1700000000000000000"), NESTED.into(), at("8")]
}

pub(super) fn requests() -> Vec<Vec<u8>> {
    json_requests().iter().map(|text| json::to_protobuf(text).unwrap()).collect()
}

pub(super) fn decode(bytes: &[u8]) -> Option<Points> {
    let mut read = Points::new();
    otlp::decode(bytes, &mut read.batch).ok()?.intern(&mut read.batch, &mut read.store);
    Some(read)
}

/// What the next hop reads. `prost` can read it too.
pub(super) fn passed_on(read: &Points) -> Points {
    let (encoded, points) = read.encode(OtlpEncoder::default());
    assert_eq!(points, read.batch.len());
    Export::decode(&*encoded).unwrap();
    decode(&encoded).unwrap()
}

/// What is taken goes out as the same points, and as valid remote write.
fn request(bytes: &[u8]) -> bool {
    let Some(read) = decode(bytes) else { return false };
    read.assert_same(&passed_on(&read));
    super::remote_write::assert_translates(&read, bytes.len());
    !read.batch.is_empty()
}

/// Its protobuf is valid and not much larger, and what the `file` exporter writes of it reads back.
fn json_request(bytes: &[u8]) -> bool {
    let Ok(protobuf) = json::to_protobuf(bytes) else { return false };
    assert!(protobuf.len() <= 5 * bytes.len());
    let Some(read) = decode(&protobuf) else { return false };
    Export::decode(&*protobuf).unwrap();
    let line = |read: &Points| json::from_protobuf(&read.encode(OtlpEncoder::default()).0).unwrap();
    let written = line(&read);
    let again = decode(&json::to_protobuf(&written).unwrap()).unwrap();
    read.assert_same(&again);
    !read.batch.is_empty()
}

fn response(bytes: &[u8]) -> bool {
    let Ok(response) = Response::decode(bytes) else { return false };
    assert!(response.message.len() <= bytes.len());
    assert!(response.rejected_points == 0 || Response::decode(&response.encode()) == Ok(response));
    true
}
