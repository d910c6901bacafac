//! Tests of the exporter's fallback to remote write 1.0, against each known way that backends
//! answer 2.0.

use std::sync::Arc;

use parking_lot::Mutex;
use tiny_http::{Header, Response, Server};

use super::exporter;
use super::reference::{self, Histogram, Series, V2};
use crate::support::backend::{REMOTE_WRITE_IN, relay};
use crate::support::post;
use crate::support::process::Gpupipe;
use crate::support::prompb::snappy;

/// A backend's HTTP status, and its count of written samples if it reports one.
type Answer = (u16, Option<usize>);

/// Sends two samples and a histogram through gpupipe to a scripted backend. `script` is told
/// whether a request is 2.0, and the request's metric names. Returns each request as `version names
/// status`, and the number of points dropped.
fn deliver(mut script: impl FnMut(bool, &str) -> Answer + Send + 'static) -> (Vec<String>, f64) {
    let server = Arc::new(Server::http("127.0.0.1:0").unwrap());
    let log = Arc::new(Mutex::new(vec![]));
    let incoming = server.clone();
    let seen = log.clone();
    std::thread::spawn(move || {
        for mut request in incoming.incoming_requests() {
            let mut body = Vec::new();
            request.as_reader().read_to_end(&mut body).unwrap();
            let body = snap::raw::Decoder::new().decompress_vec(&body).unwrap();
            let has = |value: &str| request.headers().iter().any(|header| header.value == value);
            let is_v2 = has(V2[0].1);
            assert!(has(if is_v2 { "2.0.0" } else { "0.1.0" }));
            let all = if is_v2 { reference::read_v2(&body) } else { reference::read_v1(&body).0 };
            let names: String = all.iter().map(|series| &*series.labels["__name__"]).collect();
            let (status, written) = script(is_v2, &names);
            let version = if is_v2 { 2 } else { 1 };
            seen.lock().push(format!("{version} {names} {status}"));
            let mut response = Response::empty(status);
            if let Some(count) = written {
                let name = "X-Prometheus-Remote-Write-Samples-Written";
                response.add_header(Header::from_bytes(name, count.to_string()).unwrap());
            }
            request.respond(response).unwrap();
        }
    });
    let out = exporter(&format!("http://{}", server.server_addr()), "version = '2.0'");
    let gpupipe = Gpupipe::run(&relay(REMOTE_WRITE_IN, &out));
    let native = Series::native("h", Histogram { millis: 1, ..Histogram::default() });
    let body =
        reference::write_v2(&[Series::sample("a", 1, 1.0), Series::sample("b", 1, 1.0), native]);
    assert_eq!(post(&gpupipe.remote_write_url(), &V2, &snappy(&body)).0, 204);
    gpupipe.assert_drained();
    server.unblock();
    let log = log.lock().clone();
    (log, gpupipe.self_metric("gpupipe_points_dropped_total"))
}

#[test]
fn an_old_backend_gets_everything_in_v1() {
    for (status, expected) in [
        (415, &["2  415", "1 abh 204"][..]),
        (400, &["2  400", "2 abh 400", "1 abh 204"]),
        (200, &["2  200", "2 abh 200", "1 abh 204"]),
    ] {
        let (log, lost) = deliver(move |is_v2, _| (if is_v2 { status } else { 204 }, None));
        assert_eq!((log, lost), (expected.iter().map(ToString::to_string).collect(), 0.0));
    }
}

#[test]
fn what_was_not_written_is_counted_and_not_sent_again() {
    for status in [204, 400] {
        let (log, lost) = deliver(move |_, names| (status, Some(names.len().min(1))));
        assert_eq!((&log[1..], lost), (&[format!("2 abh {status}")][..], 2.0));
    }
}

#[test]
fn an_outage_with_500_costs_no_histogram_and_repeats_no_sample() {
    let mut statuses = [415, 500, 500, 500, 500, 204, 503, 204].into_iter();
    let (log, lost) = deliver(move |_, _| (statuses.next().unwrap(), None));
    assert_eq!(log[3..], ["1 abh 500", "1 ab 500", "1 ab 204", "1 h 503", "1 h 204"]);
    assert_eq!(lost, 0.0);
}
