//! Tests that a bad request gets a clear refusal, and that the receiver keeps serving.

use std::io::{Read, Write};
use std::net::TcpStream;

use prost::Message;

use crate::support::backend::{Backend, OTLP_IN, REMOTE_WRITE_IN, relay};
use crate::support::otlp::{
    Export, JSON, PROTOBUF, every_type_json, flatten, send_grpc, send_http,
};
use crate::support::process::Gpupipe;
use crate::support::prompb::{self, HEADERS, WriteRequest, snappy};
use crate::support::sample::Sample;
use crate::support::{assert_contains, becomes, get, gzip, post};

#[test]
fn remote_write_refuses_what_it_cannot_read() {
    let backend = Backend::start();
    let gpupipe = Gpupipe::run(&relay(REMOTE_WRITE_IN, &backend.remote_write()));
    let (url, good) = (gpupipe.remote_write_url(), [Sample::new("good", 1, 1.0)]);
    let plain = WriteRequest::of(&[Sample::new("refused", 1, 1.0)]).encode_to_vec();
    let unknown_version =
        ("content-type", "application/x-protobuf;proto=io.prometheus.write.v3.Request");

    for (headers, body, status) in [
        (HEADERS, b"not snappy".to_vec(), 400),
        (HEADERS, snappy(b"\xffnot protobuf"), 400),
        (HEADERS, snappy(&[&plain[..], &plain[..plain.len() - 1]].concat()), 400),
        ([unknown_version, HEADERS[1]], snappy(&plain), 415),
        ([HEADERS[0], ("content-encoding", "br")], snappy(&plain), 415),
    ] {
        assert_eq!(post(&url, &headers, &body).0, status, "{}", body.escape_ascii());
    }
    assert_eq!((get(&url).0, post(&format!("{url}x"), &HEADERS, &snappy(&plain)).0), (405, 404));
    assert_eq!(gpupipe.self_metric("gpupipe_requests_refused_total"), 7.0);

    // Invalid series are dropped, and the valid series in the same request is delivered.
    let mixed = [Sample::new("no=name", 1, 1.0), good[0].clone(), Sample::new("old", -1, 1.0)];
    assert_eq!(prompb::write(&url, &mixed), 400);
    gpupipe.assert_drained();
    assert_eq!(backend.samples().0, good);
    assert_eq!(gpupipe.self_metric("gpupipe_points_received_total"), 3.0);
}

#[test]
fn otlp_refuses_what_it_cannot_read() {
    let backend = Backend::start();
    let gpupipe = Gpupipe::run(&relay(OTLP_IN, &backend.otlp()));
    let (url, json) = (gpupipe.otlp_http_url(), every_type_json(1));
    let gzipped = [JSON[0], ("content-encoding", "gzip")];

    for (headers, body, status, cause) in [
        (&PROTOBUF[..], b"\x0a\x7fshort".to_vec(), 400, "cut short"),
        (&JSON, json[..200].into(), 400, "bad OTLP/JSON"),
        (&JSON, json.replace("409.692", "[]").into(), 400, "asDouble"),
        (&JSON, "[".repeat(100_000).into(), 400, "bad OTLP/JSON"),
        (&gzipped, json.clone().into(), 400, "bad gzip"),
        (&gzipped, gzip(&vec![b' '; 1 << 20]).repeat(65), 413, "64 MiB"),
        (&[("content-type", "text/plain")], json.clone().into(), 415, "Content-Type"),
    ] {
        let (found, message) = post(&url, headers, &body);
        assert_eq!(found, status, "{cause}");
        assert_contains(&String::from_utf8_lossy(&message), &[cause]);
    }
    let mut garbage = TcpStream::connect(gpupipe.process.logged("OTLP/http on ")).unwrap();
    garbage.write_all(b"\x16\x03\x01 this is not HTTP\r\n\r\n").unwrap();
    let mut answer = String::new();
    garbage.read_to_string(&mut answer).unwrap();
    assert_contains(&answer, &["400 Bad Request"]);

    assert_eq!(post(&url, &gzipped, &gzip(json.as_bytes())).0, 200);
    becomes(|| flatten(&backend.export()).len(), 5);
    assert_eq!(send_http(&url, &Export::default()).partial_success, None);
}

#[test]
fn otlp_reports_points_that_it_left_out() {
    let gpupipe = Gpupipe::run(&relay(OTLP_IN, "[exporters.out]\ntype = 'file'"));
    let json = every_type_json(1).replacen("\"1000000\"", "0", 1).replace("[0.5, 10]", "[0.5]");
    let (status, body) = post(&gpupipe.otlp_http_url(), &JSON, json.as_bytes());
    assert_eq!(status, 200);
    assert_contains(str::from_utf8(&body).unwrap(), &[r#""rejectedDataPoints":"2""#]);

    let protobuf = gpupipe_wire::otlp::json::to_protobuf(json.as_bytes()).unwrap();
    let response = send_grpc(&gpupipe.otlp_grpc_url(), &Export::decode(&*protobuf).unwrap());
    let partial = response.unwrap().partial_success.unwrap();
    assert_eq!((partial.rejected_data_points, &*partial.error_message), (2, "a point has no time"));
    gpupipe.assert_drained();
    assert_eq!(gpupipe.process.read("stdout").matches("hw.energy").count(), 2);
}
