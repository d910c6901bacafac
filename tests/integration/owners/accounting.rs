//! Tests that the counters of `gpu_accounting` continue across restarts.

use std::path::Path;

use crate::support::backend::{Backend, REMOTE_WRITE_IN};
use crate::support::process::Gpupipe;
use crate::support::sample::Sample;
use crate::support::{assert_contains, becomes, prompb};

const FILE: &str = "checkpoints/main.gpu_accounting";
/// The time of the first sample in `tests/samples/accounting-v1`.
const EPOCH: i64 = 1_790_000_000_000;

fn config(state: &Path, backend: &Backend) -> String {
    format!(
        "state_dir = '{}'\n[receivers.in]\n{REMOTE_WRITE_IN}\n[processors.gpu_accounting]\ninterval = '100ms'\n{}\n\
         [pipelines.main]\nreceivers = ['in']\nprocessors = ['gpu_accounting']\nexporters = ['out']",
        state.display(),
        backend.remote_write()
    )
}

/// Sends a 700 W card's samples for each of `seconds`. The tenant `ml` holds 3/7 of the card, and
/// keeps that part half busy.
fn send(gpupipe: &Gpupipe, seconds: impl Iterator<Item = i64>) {
    let card = "gpu_uuid=U node=n model=H100";
    let instance = "gpu_instance=1 mig_profile=3g.40gb";
    let samples_at = |second: i64| {
        [
            (format!("gpu_energy_joules_total {card}"), 9e9 + 700.0 * second as f64),
            (format!("gpu_sm_active_ratio {card} {instance}"), 0.5),
            (
                format!("gpu_allocation_ratio {card} {instance} namespace=ml pod=p sharing=mig"),
                3.0 / 7.0,
            ),
        ]
        .map(|(series, value)| Sample::new(&series, EPOCH + 1000 * second, value))
    };
    assert_eq!(
        prompb::write(
            &gpupipe.remote_write_url(),
            &seconds.flat_map(samples_at).collect::<Vec<_>>()
        ),
        204
    );
}

/// Waits until the usage counters have the values expected after `seconds` seconds of the samples
/// that [`send`] sends.
#[track_caller]
fn counts(backend: &Backend, seconds: f64) {
    let selectors = [
        "state=busy namespace=ml",
        "state=unallocated",
        "signal=sm",
        "gpu_usage_energy_joules_total namespace=ml",
    ];
    let read = || {
        selectors.map(|selector| {
            (backend.samples().current(selector).values().sum::<f64>() * 1e3).round() / 1e3
        })
    };
    becomes(
        read,
        [3.0, 4.0, 1.5, 2100.0].map(|per_seven_seconds| per_seven_seconds * seconds / 7.0),
    );
}

#[test]
fn counters_go_on_across_a_stop_and_a_kill() {
    let (state, backend) = (tempfile::tempdir().unwrap(), Backend::start());
    for (nth, signal) in (0..).zip(["TERM", "KILL", "TERM"]) {
        let mut gpupipe = Gpupipe::run(&config(state.path(), &backend));
        // Each run repeats the previous run's last samples, like a sender that got no response.
        send(&gpupipe, (70 * nth..=70 * (nth + 1)).step_by(10));
        if signal == "KILL" {
            counts(&backend, 140.0);
        }
        gpupipe.process.signal(signal);
        gpupipe.process.exit_code();
        counts(&backend, 70.0 * (nth + 1) as f64);
    }
    let samples = backend.samples();
    let busy: Vec<_> =
        samples.select("state=busy").map(|sample| (sample.millis, sample.value)).collect();
    assert!(busy[0].1 == 0.0 && busy.is_sorted_by(|a, b| a.0 < b.0 && a.1 <= b.1), "{busy:?}");
}

/// Makes a state folder whose accounting checkpoint holds `bytes`.
fn state_with_checkpoint(bytes: &[u8]) -> tempfile::TempDir {
    let state = tempfile::tempdir().unwrap();
    std::fs::create_dir(state.path().join("checkpoints")).unwrap();
    std::fs::write(state.path().join(FILE), bytes).unwrap();
    state
}

/// An accounting checkpoint in format version 1. Its samples up to second 70 are counted, and those
/// up to second 140 are still waiting to be counted.
const VERSION_1: &[u8] = include_bytes!("../../samples/accounting-v1");

#[test]
fn a_checkpoint_of_version_1_opens() {
    let (state, backend) = (state_with_checkpoint(VERSION_1), Backend::start());
    let gpupipe = Gpupipe::run(&config(state.path(), &backend));
    counts(&backend, 140.0);
    send(&gpupipe, [210].into_iter());
    counts(&backend, 210.0);
}

#[test]
fn a_checkpoint_that_cannot_be_read_is_set_aside() {
    let flipped = [&VERSION_1[..40], &[!VERSION_1[40]], &VERSION_1[41..]].concat();
    for bytes in [&flipped[..], &VERSION_1[..99], &[], &[9; 9]] {
        let (state, backend) = (state_with_checkpoint(bytes), Backend::start());
        let gpupipe = Gpupipe::run(&config(state.path(), &backend));
        send(&gpupipe, [140, 210].into_iter());
        counts(&backend, 70.0);
        assert_contains(&gpupipe.process.log(), &["damaged"]);
        assert_eq!(gpupipe.self_metric("gpupipe_checkpoint_errors_total"), 1.0);
        assert_eq!(std::fs::read(state.path().join(format!("{FILE}.unread"))).unwrap(), bytes);
    }
}
