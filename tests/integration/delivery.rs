//! Tests that every acknowledged point reaches the backend, or is counted as dropped.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpStream;
use std::ops::Range;

use prost::Message;

use crate::support::backend::{Backend, OTLP_IN, REMOTE_WRITE_IN, relay};
use crate::support::otlp::{Export, numbers, send_grpc};
use crate::support::process::Gpupipe;
use crate::support::prompb::{WriteRequest, snappy, write};
use crate::support::sample::Sample;
use crate::support::{assert_contains, becomes, eventually, free_address, get, now_millis};

/// The key for tests of a queue in memory. A queue on the disk holds at least 64 KiB, and outlasts a stop.
const IN_MEMORY: &str = "state_dir = false\n";

/// Samples of one series, with each number as both the timestamp and the value.
fn numbered(numbers: Range<i64>) -> Vec<Sample> {
    numbers.map(|n| Sample::new("m", n, n as f64)).collect()
}

#[test]
fn an_outage_pushes_back_and_loses_nothing_acknowledged() {
    let address = free_address();
    let exporter = format!(
        "[exporters.out]\ntype = 'remote_write'\nurl = 'http://{address}'\nmax_queue_size = '8KiB'"
    );
    let gpupipe = Gpupipe::run(&relay(REMOTE_WRITE_IN, &exporter));
    let url = gpupipe.remote_write_url();
    let statuses = (0..1000).map(|n| (n * 100, write(&url, &numbered(n * 100..n * 100 + 100))));
    let (acknowledged, status) = statuses.into_iter().find(|&(_, status)| status != 204).unwrap();
    assert!(status == 503 && acknowledged > 100);
    assert_eq!(gpupipe.self_metric("gpupipe_queue_points"), acknowledged as f64);
    assert!(gpupipe.self_metric("gpupipe_queue_age_seconds") > 0.0);

    let backend = Backend::start_at(&address);
    gpupipe.assert_drained();
    assert_eq!(write(&url, &numbered(acknowledged..acknowledged + 100)), 204);
    gpupipe.assert_drained();
    assert!(backend.samples().0 == numbered(0..acknowledged + 100));
}

/// A gateway whose queue is full refuses its agent's requests, and the agent keeps the data.
#[test]
fn pushing_back_works_across_grpc() {
    let backend = Backend::start();
    backend.refuse_with(Some(503));
    let config = relay(OTLP_IN, &format!("{}max_queue_size = 1", backend.otlp()));
    let gateway = Gpupipe::run(&format!("{IN_MEMORY}{config}"));
    let exporter =
        format!("[exporters.out]\ntype = 'otlp'\nendpoint = '{}'", gateway.otlp_grpc_url());
    let agent = Gpupipe::run(&relay(REMOTE_WRITE_IN, &exporter));
    write(&agent.remote_write_url(), &numbered(1..3));
    agent.assert_drained();
    write(&agent.remote_write_url(), &numbered(3..5));
    becomes(|| agent.self_metric("gpupipe_send_retries_total") > 0.0, true);
    let refusal = send_grpc(&gateway.otlp_grpc_url(), &Export::default()).unwrap_err();
    assert_eq!(refusal.code(), tonic::Code::Unavailable);

    backend.refuse_with(None);
    becomes(|| numbers(&backend.export()).0, numbered(1..5));
}

#[test]
fn each_protocol_retries_what_it_should() {
    for (otlp, status, kept) in [
        (false, 500, true),
        (false, 429, true),
        (false, 401, true),
        (false, 400, false),
        (true, 503, true),
        (true, 403, true),
        (true, 500, false),
        (true, 400, false),
    ] {
        let backend = Backend::start();
        backend.refuse_with(Some(status));
        let exporter = if otlp { backend.otlp() } else { backend.remote_write() };
        let gpupipe = Gpupipe::run(&relay(REMOTE_WRITE_IN, &exporter));
        write(&gpupipe.remote_write_url(), &numbered(1..4));
        gpupipe.process.logged(&format!("HTTP {status}"));
        backend.refuse_with(None);
        gpupipe.assert_drained();
        let outcomes =
            ["gpupipe_points_sent_total", "gpupipe_points_dropped_total reason=rejected"];
        assert_eq!(
            outcomes.map(|metric| gpupipe.self_metric(metric)),
            if kept { [3.0, 0.0] } else { [0.0, 3.0] },
            "{status}"
        );
    }
}

#[test]
fn requests_have_the_protocols_headers_and_the_users() {
    let backend = Backend::start();
    let headers = "headers = { X-Scope-OrgID = 'gpu', Content-Type = 'text/plain' }";
    let gpupipe = Gpupipe::run(&relay(REMOTE_WRITE_IN, &(backend.remote_write() + headers)));
    write(&gpupipe.remote_write_url(), &numbered(1..2));
    let headers = eventually(|| backend.requests().pop().ok_or("no request")).headers;
    let names =
        ["content-type", "content-encoding", "x-prometheus-remote-write-version", "x-scope-orgid"];
    assert_eq!(
        names.map(|name| &headers[name]),
        ["application/x-protobuf", "snappy", "0.1.0", "gpu"]
    );
}

#[test]
fn pipelines_share_a_receiver_and_a_dead_backend_need_not_hold_up_another() {
    let backend = Backend::start();
    let gpupipe = Gpupipe::run(&format!(
        "{IN_MEMORY}{}[exporters.dead]\ntype = 'remote_write'\nurl = 'http://{}'\nmax_queue_size = 1\non_full = 'drop_oldest'\n\
         [processors.relabel]\nrules = [{{ target_label = 'only', replacement = 'there' }}]\n\
         [pipelines.first]\nreceivers = ['in']\nprocessors = ['relabel']\nexporters = ['dead']",
        relay(REMOTE_WRITE_IN, &backend.remote_write()),
        free_address()
    ));
    for n in 0..20 {
        assert_eq!(write(&gpupipe.remote_write_url(), &numbered(n..n + 1)), 204);
    }
    becomes(|| backend.samples().0, numbered(0..20));
    let dropped =
        gpupipe.self_metric("gpupipe_points_dropped_total component=dead reason=queue_full");
    assert!(dropped >= 18.0);
    assert_eq!(dropped + gpupipe.self_metric("gpupipe_queue_points exporter=dead"), 20.0);
}

#[test]
fn with_no_state_dir_sigterm_drains_the_queue_and_flushes_open_windows() {
    let backend = Backend::start();
    backend.refuse_with(Some(503));
    let mut gpupipe = Gpupipe::run(&format!(
        "{IN_MEMORY}shutdown_timeout = '1m'\n{}processors = ['aggregate']\n\
         [processors.aggregate]\nwindow = '4m'\nrules = [{{ match = 'm', outputs = ['max'] }}]",
        relay(REMOTE_WRITE_IN, &backend.remote_write())
    ));
    let readiness = format!("{}/readyz", gpupipe.admin);
    write(&gpupipe.remote_write_url(), &[Sample::new("m", now_millis(), 7.0)]);
    assert_eq!(get(&readiness).0, 200);

    gpupipe.process.signal("TERM");
    becomes(|| get(&readiness).0, 503);
    backend.refuse_with(None);
    assert_eq!(gpupipe.process.exit_code(), Some(0));
    assert_eq!(["m", "m:max"].map(|name| backend.samples().history(name)), ["7", "7"]);
}

#[test]
fn what_shutdown_cannot_deliver_is_reported() {
    let exporter =
        format!("[exporters.out]\ntype = 'otlp'\nendpoint = 'http://{}'", free_address());
    let mut gpupipe = Gpupipe::run(&format!(
        "{IN_MEMORY}shutdown_timeout = '500ms'\n{}",
        relay(REMOTE_WRITE_IN, &exporter)
    ));
    write(&gpupipe.remote_write_url(), &numbered(1..4));
    gpupipe.process.signal("TERM");
    assert_eq!(gpupipe.process.exit_code(), Some(1));
    assert_contains(&gpupipe.process.log(), &["3 points undelivered"]);
}

/// Stops a gpupipe that has these `service` keys while a request is arriving, and asserts that the
/// request is refused if it ends after the self-metric `closing` has grown.
fn assert_late_request_is_refused(service: &str, closing: &str) {
    let backend = Backend::start();
    backend.refuse_with(Some(503));
    let gpupipe = Gpupipe::run(&format!(
        "{service}shutdown_timeout = '12s'\n{}processors = ['aggregate']\n[processors.aggregate]\n\
         window = '4m'\ngrace = '4m'\nrules = [{{ match = 'm', outputs = ['max'] }}]",
        relay(REMOTE_WRITE_IN, &backend.remote_write())
    ));
    let url = gpupipe.remote_write_url();
    let samples = [Sample::new("m", now_millis(), 1.0)];
    let body = snappy(&WriteRequest::of(&samples).encode_to_vec());
    let mut slow = TcpStream::connect(url.split('/').nth(2).unwrap()).unwrap();
    write!(slow, "POST /api/v1/write HTTP/1.1\r\ncontent-length: {}\r\n\r\n", body.len()).unwrap();
    assert_eq!(write(&url, &samples), 204);

    let before = gpupipe.self_metric(closing);
    gpupipe.process.signal("TERM");
    becomes(|| gpupipe.self_metric(closing) > before, true);
    slow.write_all(&body).unwrap();
    assert_contains(&BufReader::new(slow).lines().next().unwrap().unwrap(), &["503"]);
}

#[test]
fn a_request_that_ends_after_the_last_flush_is_not_acknowledged() {
    assert_late_request_is_refused(IN_MEMORY, "gpupipe_queue_points");
}

#[test]
fn a_request_that_ends_after_the_last_snapshot_is_not_acknowledged() {
    assert_late_request_is_refused("", "gpupipe_state_snapshot_bytes");
}

#[test]
fn a_login_page_is_no_delivery() {
    let backend = Backend::start();
    backend.serve("/write", &[("content-type", "text/html")], "<html>Sign in</html>");
    let gpupipe = Gpupipe::run(&relay(REMOTE_WRITE_IN, &backend.remote_write()));
    write(&gpupipe.remote_write_url(), &numbered(1..4));
    gpupipe.process.logged("a web page answered");
    backend.withdraw("/write");
    becomes(|| backend.samples().0, numbered(1..4));
}
