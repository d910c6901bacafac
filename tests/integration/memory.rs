//! Tests that gpupipe stays within `memory_limit`, whatever is sent and however the backend fails.

use prost::Message;

use crate::durability::unreachable_exporter;
use crate::support::backend::{Backend, OTLP_IN, REMOTE_WRITE_IN, TEXT, relay};
use crate::support::otlp::PROTOBUF;
use crate::support::process::Gpupipe;
use crate::support::prompb::{HEADERS, WriteRequest, snappy, write};
use crate::support::sample::Sample;
use crate::support::{assert_contains, becomes, gzip, post};

const LIMIT: &str = "memory_limit = '96MiB'\n";

/// A remote write body with about a mebibyte of new series that do not compress.
fn noise(seed: u64) -> Vec<u8> {
    let mut random = fastrand::Rng::with_seed(seed);
    let sample = |_| {
        let words = (0..250).map(|_| format!("{:016x}", random.u64(..)));
        Sample::new(&format!("m pad={}", words.collect::<String>()), 1, 0.0)
    };
    snappy(&WriteRequest::of(&(0..250).map(sample).collect::<Vec<_>>()).encode_to_vec())
}

#[test]
fn many_senders_and_a_dead_backend_are_pushed_back_within_the_limit() {
    let exporter = unreachable_exporter() + "max_queue_size = '8GiB'";
    let config =
        |exporter: &str| format!("{LIMIT}state_dir = false\n{}", relay(REMOTE_WRITE_IN, exporter));
    let gpupipe = Gpupipe::run(&config(&exporter));
    let url = &gpupipe.remote_write_url();
    let acknowledged: usize = std::thread::scope(|scope| {
        let send = |sender: u64| {
            let statuses =
                (0..20).map(move |nth| post(url, &HEADERS, &noise(sender * 100 + nth)).0);
            scope.spawn(|| {
                statuses
                    .inspect(|status| assert!([204, 503].contains(status)))
                    .take_while(|&status| status == 204)
                    .count()
            })
        };
        let senders: Vec<_> = (0..16).map(send).collect();
        senders.into_iter().map(|sender| sender.join().unwrap()).sum()
    });
    assert!((10..96).contains(&acknowledged), "{acknowledged}");
    gpupipe.assert_points_add_up(Some(250.0 * acknowledged as f64));
    assert!(gpupipe.process.peak_memory() <= 90, "{}", gpupipe.process.peak_memory());

    let backend = Backend::start();
    assert!(gpupipe.reload(&config(&backend.remote_write())));
    gpupipe.assert_drained();
    assert_eq!(write(url, &[Sample::new("m", 2, 0.0)]), 204);
}

#[test]
fn a_backlog_on_the_disk_and_its_input_log_may_be_larger_than_the_limit() {
    let gpupipe = Gpupipe::run(&format!(
        "{LIMIT}{}processors = ['delta_to_cumulative']\n[processors.delta_to_cumulative]",
        relay(REMOTE_WRITE_IN, &(unreachable_exporter() + "max_queue_size = '8GiB'"))
    ));
    let url = &gpupipe.remote_write_url();
    std::thread::scope(|scope| {
        for sender in 0..16 {
            scope.spawn(move || {
                for nth in 0..7 {
                    let body = noise(sender * 100 + nth);
                    becomes(|| post(url, &HEADERS, &body).0, 204);
                }
            });
        }
    });
    assert!(gpupipe.self_metric("gpupipe_queue_points") >= 16.0 * 7.0 * 250.0);
    assert!(gpupipe.process.peak_memory() <= 90, "{}", gpupipe.process.peak_memory());
}

#[test]
fn a_body_that_is_too_large_for_the_limit_is_refused_by_name() {
    let gpupipe =
        Gpupipe::run(&format!("{LIMIT}{}", relay(OTLP_IN, "[exporters.out]\ntype = 'file'")));
    let zeros = vec![0; 1 << 20];
    for (encoding, part) in
        [("gzip", gzip(&zeros)), ("zstd", zstd::encode_all(&*zeros, 1).unwrap())]
    {
        let headers = [PROTOBUF[0], ("content-encoding", encoding)];
        let (status, answer) = post(&gpupipe.otlp_http_url(), &headers, &part.repeat(200));
        assert_eq!(status, 413);
        assert_contains(&String::from_utf8_lossy(&answer), &["12 MiB", "`memory_limit`"]);
    }
    assert!(gpupipe.process.peak_memory() < 48);
}

#[test]
fn a_small_body_of_too_many_points_for_the_limit_is_refused_by_name() {
    let gpupipe =
        Gpupipe::run(&format!("{LIMIT}{}", relay(REMOTE_WRITE_IN, &unreachable_exporter())));
    let series = |samples: usize| {
        let mut request = Vec::new();
        let name = b"\x0a\x0d\x0a\x08__name__\x12\x01m";
        let entry = [name.to_vec(), b"\x12\x02\x10\x01".repeat(samples)].concat();
        prost::encoding::bytes::encode(1, &entry, &mut request);
        post(&gpupipe.remote_write_url(), &HEADERS, &snappy(&request))
    };
    let (status, answer) = series(1_900_000);
    assert_eq!(status, 413);
    assert_contains(&String::from_utf8_lossy(&answer), &["196608 points", "`memory_limit`"]);
    assert_eq!(series(196_608).0, 204);
    assert!(gpupipe.process.peak_memory() < 64, "{}", gpupipe.process.peak_memory());
}

#[test]
fn targets_do_not_pile_up_their_pages_behind_a_full_queue() {
    let backend = Backend::start();
    let page = format!("# {}\nm 1\n", "x".repeat(2 << 20));
    for nth in 0..60 {
        backend.serve(&format!("/{nth}"), TEXT, &page);
    }
    let targets = (0..60).map(|nth| format!("{}/{nth}", backend.url)).collect::<Vec<_>>();
    let receiver = format!("type = 'scrape'\ninterval = '2s'\ntargets = {targets:?}");
    let gpupipe = Gpupipe::run(&format!(
        "{LIMIT}{}",
        relay(&receiver, &(unreachable_exporter() + "max_queue_size = 1"))
    ));
    becomes(|| gpupipe.self_metric("gpupipe_send_retries_total") > 4.0, true);
    becomes(|| gpupipe.self_metric("gpupipe_memory_used_bytes") < 12e6, true);
    assert!(gpupipe.process.peak_memory() < 96, "{}", gpupipe.process.peak_memory());
}

#[test]
fn a_page_that_is_too_large_for_the_limit_with_its_targets_labels_is_a_failed_scrape() {
    let backend = Backend::start();
    backend.serve(
        "/many",
        TEXT,
        (0..60_000).map(|n| format!("m{{n=\"{n}\"}} 1\n")).collect::<String>(),
    );
    backend.serve("/long", TEXT, "#".repeat(25 << 20));
    let (url, pad) = (&backend.url, "x".repeat(2000));
    let receiver =
        format!("type = 'scrape'\ntargets = ['{url}/many', '{url}/long']\nlabels.pad = '{pad}'");
    let gpupipe = Gpupipe::run(&format!("{LIMIT}{}", relay(&receiver, &backend.remote_write())));
    gpupipe.process.logged("or of 24 MiB with the labels");
    gpupipe.process.logged("over 24 MiB, a quarter of");
    assert!(gpupipe.process.peak_memory() < 96, "{}", gpupipe.process.peak_memory());
}

#[test]
fn a_sender_that_writes_all_before_it_reads_learns_why_it_is_refused() {
    let gpupipe =
        Gpupipe::run(&format!("{LIMIT}{}", relay(REMOTE_WRITE_IN, &unreachable_exporter())));
    let (status, answer) = post(&gpupipe.remote_write_url(), &HEADERS, &vec![0; 13 << 20]);
    assert_eq!(status, 413);
    assert_contains(&String::from_utf8_lossy(&answer), &["12 MiB"]);
}
