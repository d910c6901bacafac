//! Tests of the disk queue when gpupipe is killed, or its disk is full or damaged.

use std::os::unix::fs::MetadataExt;
use std::process::Command;

use super::*;
use crate::support::backend::Backend;
use crate::support::otlp::numbers;
use crate::support::peers::Prometheus;
use crate::support::process::{GPUPIPE, Process, SERVICE};
use crate::support::{assert_contains, becomes, in_repository, now_millis};

/// Tests that Prometheus stores all of a six-hour backlog, although gpupipe is killed while the
/// samples accumulate, and repeatedly while they are sent. Prometheus refuses samples that are out
/// of order or an hour behind, so the backlog must be sent oldest first.
#[test]
fn prometheus_stores_every_acknowledged_sample_after_kills_and_a_long_outage() {
    const STEP: i64 = 180_000;
    let Some(prometheus) = Prometheus::start("") else { return };
    let state = StateDir::new();
    let start = now_millis() - 121 * STEP;
    for part in [0..60, 60..120] {
        let gpupipe = state.run(&unreachable_exporter());
        for nth in part {
            assert_eq!(
                write(&gpupipe.remote_write_url(), &padded(start + nth * STEP, 200, 1000)),
                204
            );
        }
    }
    let exporter = remote_write_to(&format!("{}/api/v1/write", prometheus.url));
    for _ in 0..3 {
        let gpupipe = state.run(&exporter);
        let sent = "gpupipe_points_sent_total";
        becomes(
            || {
                gpupipe.self_metric(sent) > 0.0
                    || gpupipe.self_metric("gpupipe_queue_points") == 0.0
            },
            true,
        );
    }
    let gpupipe = state.run(&exporter);
    assert_eq!(write(&gpupipe.remote_write_url(), &padded(start + 120 * STEP, 200, 1000)), 204);
    gpupipe.assert_drained();
    assert_eq!(prometheus.values("count_over_time(m[7h])"), [121.0; 200]);
}

#[test]
fn a_stop_keeps_the_queue_and_is_no_failure() {
    let state = StateDir::new();
    let backend = Backend::start();
    let mut gpupipe = state.run(&(unreachable_exporter() + "fsync = true"));
    send(&gpupipe, 1..6, 3);
    gpupipe.assert_points_add_up(Some(15.0));
    gpupipe.process.signal("TERM");
    assert_eq!(gpupipe.process.exit_code(), Some(0));
    assert_contains(&gpupipe.process.log(), &["15 points wait in"]);

    let mut gpupipe = state.run(&backend.remote_write());
    send(&gpupipe, 6..8, 3);
    gpupipe.assert_drained();
    assert_eq!(gpupipe.self_metric("gpupipe_points_recovered_total"), 15.0);
    gpupipe.process.signal("TERM");
    assert_eq!(gpupipe.process.exit_code(), Some(0));
    assert!(backend.samples().0 == samples_during(1..8, 3) && state.files().is_empty());
}

#[test]
fn a_second_process_is_kept_out() {
    let state = StateDir::new();
    let first = state.run(&unreachable_exporter());
    let mut second = Gpupipe::start(&state.config(&unreachable_exporter()), &[]);
    assert_eq!(second.exit_code(), Some(1));
    assert_contains(&second.log(), &["another gpupipe holds the lock", "`state_dir`"]);
    send(&first, 1..2, 1);
}

#[test]
fn damage_costs_only_its_records_and_is_counted() {
    let state = StateDir::new();
    let backend = Backend::start();
    send(&state.run(&unreachable_exporter()), 1000..1010, 50);
    let segment = state.files().pop_first().unwrap();
    let mut bytes = std::fs::read(&segment).unwrap();
    let size = bytes.len();
    bytes[size * 35 / 100] ^= 4;
    std::fs::write(&segment, &bytes[..size - 10]).unwrap();

    let gpupipe = state.run(&backend.remote_write());
    send(&gpupipe, 1010..1011, 50);
    gpupipe.assert_drained();
    assert_eq!(gpupipe.self_metric("gpupipe_points_dropped_total reason=damaged"), 100.0);
    assert!(
        backend.samples().0
            == [1000..1003, 1004..1009, 1010..1011].map(|times| samples_during(times, 50)).concat()
    );
}

/// Sends requests until the queue is full, and returns the timestamp of the first refused request.
fn fill(gpupipe: &Gpupipe, bytes: usize) -> i64 {
    let url = gpupipe.remote_write_url();
    let mut statuses = (1..200).map(|nth| (nth, write(&url, &padded(nth, 10, bytes))));
    let (refused, status) = statuses.find(|&(_, status)| status != 204).unwrap();
    assert_eq!(status, 503);
    refused
}

#[test]
fn the_files_keep_to_the_size() {
    let on_disk = |state: &StateDir| -> u64 {
        state.files().iter().map(|file| file.metadata().unwrap().blocks() * 512).sum()
    };
    let state = StateDir::new();
    let backend = Backend::start();
    backend.refuse_with(Some(503));
    let gpupipe = state.run(&(backend.remote_write() + "max_queue_size = '512KiB'"));
    let refused = fill(&gpupipe, 1000);
    assert!((400 << 10..=512 << 10).contains(&on_disk(&state)));
    gpupipe.assert_points_add_up(Some(10.0 * (refused - 1) as f64));
    backend.refuse_with(None);
    gpupipe.assert_drained();
    assert_series(&backend.samples(), 10, 1..refused);

    let state = StateDir::new();
    let backend = Backend::start();
    backend.refuse_with(Some(503));
    let gpupipe =
        state.run(&(backend.remote_write() + "max_queue_size = '512KiB'\non_full = 'drop_oldest'"));
    for nth in 1..200 {
        assert_eq!(write(&gpupipe.remote_write_url(), &padded(nth, 10, 1000)), 204);
    }
    assert!(on_disk(&state) <= 512 << 10);
    // The batch being sent is dropped only when a retry finds that all of it has been evicted from
    // the queue, so wait for retries.
    let retries = gpupipe.self_metric("gpupipe_send_retries_total");
    becomes(|| gpupipe.self_metric("gpupipe_send_retries_total") >= retries + 2.0, true);
    backend.refuse_with(None);
    gpupipe.assert_drained();
    let samples = backend.samples();
    assert!((100..170).contains(&samples.0[0].millis));
    assert_series(&samples, 10, samples.0[0].millis..200);
}

/// Tests that gpupipe refuses requests that it cannot write to the disk, and loses nothing.
/// `ulimit` caps each file at 16 KiB, so small records continue in new files, and a large record
/// fits in no file.
#[test]
fn a_disk_that_takes_nothing_pushes_back_and_loses_nothing() {
    let state = StateDir::new();
    let backend = Backend::start();
    backend.refuse_with(Some(503));
    let config = format!("{SERVICE}{}", state.config(&backend.remote_write()));
    let mut command = Command::new("bash");
    command.args(["-c", "ulimit -f 16; exec \"$0\" run -c config.toml", GPUPIPE]);
    let gpupipe = Gpupipe::once_ready(Process::start(&mut command, &[("config.toml", &config)]));
    let url = gpupipe.remote_write_url();
    for nth in 1..6 {
        assert_eq!(write(&url, &padded(nth, 10, 1000)), 204);
    }
    assert_eq!([6, 7].map(|nth| write(&url, &padded(nth, 10, 5000))), [503; 2]);
    assert!(gpupipe.self_metric("gpupipe_queue_disk_errors_total") > 0.0);
    gpupipe.assert_points_add_up(Some(60.0));

    // With the backend up, a request that the disk cannot hold is acknowledged once the backend has
    // it.
    backend.refuse_with(None);
    gpupipe.assert_drained();
    assert_eq!(write(&url, &padded(7, 10, 5000)), 204);
    assert_series(&backend.samples(), 10, 1..8);
}

/// Tests that both the remote write and OTLP exporters can deliver the saved queue in
/// `tests/samples/queue-v1`. It has a record in each format and compression, and its first record
/// is marked as already delivered.
#[test]
fn a_queue_of_version_1_opens_whole_for_any_exporter() {
    for keys in [None, Some("compression = 'zstd'"), Some("compression = 'gzip'")] {
        let state = StateDir::new();
        let backend = Backend::start();
        copy_files(&in_repository("tests/samples/queue-v1"), &state.queue());
        let gpupipe = state.run(&keys.map_or(backend.remote_write(), |keys| backend.otlp() + keys));
        gpupipe.assert_drained();
        let mut samples =
            if keys.is_some() { numbers(&backend.export()) } else { backend.samples() };
        for sample in &samples.0 {
            assert_eq!(sample.value, sample.millis as f64);
        }
        samples.0.sort_by_key(|sample| sample.millis);
        assert!(samples.0 == samples_during(2..7, 3), "{samples:?}");
    }
}
