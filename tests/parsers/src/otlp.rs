//! Checks the decoders of OTLP, as protobuf and as JSON.

use gpupipe_wire::otlp::{OtlpEncoder, Response, json};
use opentelemetry_proto::tonic::collector::metrics::v1::ExportMetricsServiceRequest as Export;
use prost::Message;

use crate::parser::Parser;
use crate::points::Points;
use crate::round_trip::{assert_translates, decode_otlp, through_otlp};

const NESTED: &str = r#"{"resource_metrics":[{"resource":{"attributes":[{"key":"k","value":
{"kvlistValue":{"values":[{"key":"a","value":{"arrayValue":{"values":[{"bytesValue":"aGk="},
{"doubleValue":"NaN"},{"boolValue":true},{"intValue":-1},{}]}}}]}}}]},"scopeMetrics":[{"metrics":[
{"name":"m","metadata":[{"key":"prometheus.type","value":{"stringValue":"counter"}}],"sum":
{"aggregationTemporality":"AGGREGATION_TEMPORALITY_CUMULATIVE","isMonotonic":true,"dataPoints":[
{"timeUnixNano":1e18,"asDouble":1,"exemplars":[{"asInt":"2","spanId":"0123456789abcdef"}]},
{"timeUnixNano":"2000000000000000000","flags":1}]}}]}]}]}"#;

pub(crate) const JSON: &[Parser] = &[Parser::new(json_request, json_requests)];
pub(crate) const PROTOBUF: &[Parser] = &[
    Parser::new(request, requests),
    Parser::new(response, || vec![Response { rejected_points: 300, message: "é".into() }.encode()]),
];

fn json_requests() -> Vec<Vec<u8>> {
    let every_type = include_str!("../../integration/support/every_type.json");
    // The last seed is timed within the first millisecond of 1970, which remote write rounds to 0.
    let timed = |time| every_type.replace("@now@", time).into();
    vec![timed("1700000000000000000"), NESTED.into(), timed("8")]
}

pub(crate) fn requests() -> Vec<Vec<u8>> {
    json_requests().iter().map(|text| json::to_protobuf(text).unwrap()).collect()
}

/// The points of an accepted OTLP request go out unchanged as OTLP, and as valid remote write.
fn request(bytes: &[u8]) -> bool {
    let Some(decoded) = decode_otlp(bytes) else { return false };
    decoded.assert_same(&through_otlp(&decoded));
    assert_translates(&decoded, bytes.len());
    !decoded.batch.is_empty()
}

/// A JSON request converts to valid protobuf that is not much larger, and the line that the `file`
/// exporter writes for its points decodes to the same points.
fn json_request(bytes: &[u8]) -> bool {
    let Ok(protobuf) = json::to_protobuf(bytes) else { return false };
    assert!(protobuf.len() <= 5 * bytes.len());
    let Some(decoded) = decode_otlp(&protobuf) else { return false };
    Export::decode(&*protobuf).unwrap();
    let line =
        |decoded: &Points| json::from_protobuf(&decoded.encode(OtlpEncoder::default()).0).unwrap();
    let written = line(&decoded);
    let again = decode_otlp(&json::to_protobuf(&written).unwrap()).unwrap();
    decoded.assert_same(&again);
    !decoded.batch.is_empty()
}

/// An OTLP response that rejects points survives being encoded again.
fn response(bytes: &[u8]) -> bool {
    let Ok(response) = Response::decode(bytes) else { return false };
    assert!(response.message.len() <= bytes.len());
    assert!(response.rejected_points == 0 || Response::decode(&response.encode()) == Ok(response));
    true
}
