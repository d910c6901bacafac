//! Tests of the `remote_write` receiver's responses, to valid and invalid requests.

use super::exporter;
use super::reference::{self, Histogram, Series, Span, V2};
use crate::support::backend::{Backend, REMOTE_WRITE_IN, relay};
use crate::support::client;
use crate::support::process::Gpupipe;
use crate::support::prompb::{HEADERS, snappy};
use crate::support::sample::labels;

/// Posts a request. Returns the HTTP status, followed by the response's counts of written samples,
/// histograms and exemplars, if it has them.
fn send(url: &str, headers: [(&str, &str); 2], body: &[u8]) -> String {
    let request = headers.iter().fold(client().post(url), |request, (k, v)| request.header(*k, *v));
    let answer = request.send(body).unwrap();
    let counts = ["samples", "histograms", "exemplars"].into_iter().filter_map(|kind| {
        let count = answer.headers().get(format!("x-prometheus-remote-write-{kind}-written"))?;
        Some(format!(" {}", count.to_str().unwrap()))
    });
    answer.status().as_str().to_owned() + &counts.collect::<String>()
}

fn start() -> (Backend, Gpupipe) {
    let backend = Backend::start();
    let out = exporter(&backend.url, "native_histograms = true");
    (backend, Gpupipe::run(&relay(REMOTE_WRITE_IN, &out)))
}

fn histogram(spans: &[(i32, u32)], positive_deltas: Vec<i64>) -> Histogram {
    let positive_spans = spans.iter().map(|&(offset, length)| Span { offset, length }).collect();
    Histogram { count: 2, millis: 1, positive_spans, positive_deltas, ..Histogram::default() }
}

#[test]
fn every_answer_to_v2_has_the_counts() {
    let (backend, gpupipe) = start();
    let url = gpupipe.remote_write_url();
    let exemplars = vec![(labels("a=b"), 1.0, 1)];
    let all = [
        Series { exemplars: exemplars.clone(), ..Series::sample("m", 1, 1.0) },
        Series { labels: labels("without_a_point"), exemplars, ..Series::default() },
        Series::native("h", histogram(&[(0, 1)], vec![2])),
    ];
    let v1 = reference::write_v1(&all);
    let v2 = reference::write_v2(&all);
    let loose =
        ("content-type", "Application/X-Protobuf; a=b; Proto=\"io.prometheus.write.v2.Request\"");
    let zstd = ("content-encoding", "zstd");
    let compress_zstd = |plain: &[u8]| zstd::encode_all(plain, 3).unwrap();
    let no_symbol = [&v2[..], b"\x2a\x08\x0a\x02\x01\x7f\x12\x02\x10\x01"].concat();
    for (headers, body, expected) in [
        (V2, snappy(&v2), "204 1 1 1"),
        ([loose, zstd], compress_zstd(&v2), "204 1 1 1"),
        (V2, snappy(&no_symbol), "400 1 1 1"),
        (V2, snappy(b""), "204 0 0 0"),
        (V2, snappy(&v2[..v2.len() - 1]), "400 0 0 0"),
        ([V2[0], zstd], snappy(&v2), "400 0 0 0"),
        ([V2[0], ("content-encoding", "br")], v2.clone(), "415 0 0 0"),
        (HEADERS, snappy(&v1), "204"),
        ([HEADERS[0], zstd], compress_zstd(&v1), "204"),
    ] {
        assert_eq!(send(&url, headers, &body), expected);
    }
    gpupipe.assert_drained();
    assert_eq!(backend.samples().sum("m"), 5.0);
    assert_eq!(gpupipe.self_metric("gpupipe_points_sent_total"), 10.0);
    assert_eq!(gpupipe.self_metric("gpupipe_exemplars_dropped_total"), 5.0);
}

#[test]
fn a_histogram_that_cannot_be_held_costs_only_itself() {
    let (_backend, gpupipe) = start();
    let good = || histogram(&[(0, 1)], vec![2]);
    let floats = |counts: Vec<f64>| Histogram {
        float_count: Some(2.0),
        positive_counts: counts,
        ..histogram(&[(0, 2)], vec![])
    };
    let all = [
        good(),
        Histogram { millis: 2, ..floats(vec![1.0, 1.0]) },
        floats(vec![0.5, 1.5]),
        Histogram { reset_hint: 3, ..good() },
        Histogram { schema: 9, ..good() },
        histogram(&[(0, 1), (i32::MAX, 1)], vec![1, 0]),
        histogram(&[(0, u32::MAX)], vec![2]),
        histogram(&[(5, 1), (-3, 1)], vec![1, 0]),
        histogram(&[(0, 2)], vec![2, -3]),
        histogram(&[(i32::MIN, 1)], vec![2]),
        Histogram { count: 3, ..good() },
        Histogram { schema: -53, ..histogram(&[(1, 1)], vec![2]) },
    ];
    let body = reference::write_v2(&all.map(|histogram| Series::native("h", histogram)));
    assert_eq!(send(&gpupipe.remote_write_url(), V2, &snappy(&body)), "400 0 2 0");
    gpupipe.assert_drained();
    let dropped =
        |reason| gpupipe.self_metric(&format!("gpupipe_points_dropped_total reason={reason}"));
    assert_eq!(["unsupported", "malformed"].map(dropped), [4.0, 6.0]);
}

#[test]
fn what_would_expand_hugely_is_refused() {
    let (_backend, gpupipe) = start();
    let wide = Series::native("h", histogram(&[(0, 1), (60_000, 1)], vec![1, 0]));
    let mut long = Series::sample(&format!("m big={}", "x".repeat(100_000)), 1, 1.0);
    long.samples = vec![long.samples[0].clone(); 3000];
    for body in [
        reference::write_v2(&vec![wide; 200]),
        reference::write_v2(&[long]),
        b"\x22\0".repeat(2_000_001),
    ] {
        assert_eq!(send(&gpupipe.remote_write_url(), V2, &snappy(&body)), "413 0 0 0");
    }
}

#[test]
fn empty_entries_never_become_points() {
    let inside = |field: &[u8]| [b"\x0a\x11\x0a\x0d\x0a\x08__name__\x12\x01m", field].concat();
    for entry in
        [b"\x0a\0".to_vec(), b"\x0a\x02\x12\0".to_vec(), inside(b"\x12\0"), inside(b"\x22\0")]
    {
        let mut batch = gpupipe_model::Batch::default();
        gpupipe_wire::remote_write::decode(&entry.repeat(1000), &mut batch).unwrap();
        assert!(batch.is_empty(), "{}", entry.escape_ascii());
    }
}
