//! Tests of delivery when the backend fails, refuses requests or is replaced.

use std::time::{Duration, Instant};

use prost::Message;

use super::*;
use crate::support::backend::{Backend, OTLP_IN};
use crate::support::otlp::{Export, every_type_json, flatten, numbers};
use crate::support::peers::Collector;
use crate::support::{becomes, now_millis, post};

/// Tests that each series arrives in order when a backlog from the disk is sent on four lanes, and
/// a third of all requests fail.
#[test]
fn series_stay_in_order_through_parallel_sending_retries_and_replay() {
    for is_otlp in [false, true] {
        let state = StateDir::new();
        let backend = Backend::start();
        let exporter = if is_otlp {
            backend.otlp() + "compression = 'zstd'\n"
        } else {
            backend.remote_write()
        };
        backend.refuse_with(Some(503));
        let first = state.run(&exporter);
        for nth in 1..60 {
            assert_eq!(write(&first.remote_write_url(), &padded(nth, 100, 4000)), 204);
        }
        drop(first);

        let mut random = fastrand::Rng::with_seed(1);
        backend.refuse_by_rule(move |_| [503, 0, 0][random.usize(..3)]);
        let gpupipe = state.run(&(exporter + "concurrency = 4"));
        assert_eq!(write(&gpupipe.remote_write_url(), &padded(60, 100, 4000)), 204);
        gpupipe.assert_drained();
        let samples = if is_otlp { numbers(&backend.export()) } else { backend.samples() };
        assert_series(&samples, 100, 1..61);
        assert!(!samples.0.is_sorted_by_key(|sample| sample.millis), "no lanes were used");
        assert_eq!(gpupipe.self_metric("gpupipe_points_sent_total"), 6000.0);
    }
}

#[test]
fn retry_after_is_obeyed_and_an_endless_429_is_ended_by_age() {
    let backend = Backend::start();
    let (times, attempts) = std::sync::mpsc::channel();
    backend.refuse_by_rule(move |_| times.send(Instant::now()).map_or(0, |()| 429));
    let state = StateDir::new();
    let gpupipe = state.run(&(backend.remote_write() + "max_queue_age = '5s'"));
    send(&gpupipe, 1..3, 5);
    becomes(|| gpupipe.self_metric("gpupipe_points_dropped_total reason=too_old"), 10.0);
    let times: Vec<_> = attempts.try_iter().collect();
    assert!(
        times.len() > 1 && times.windows(2).all(|pair| pair[1] - pair[0] >= Duration::from_secs(1))
    );

    drop(attempts);
    send(&gpupipe, 3..4, 5);
    gpupipe.assert_drained();
    assert_series(&backend.samples(), 5, 3..4);
}

#[test]
fn a_batch_that_gets_413_is_split_down_to_what_can_never_fit() {
    let state = StateDir::new();
    let backend = Backend::start();
    backend.refuse_by_rule(|request| if request.body.len() > 500 { 413 } else { 0 });
    let gpupipe = state.run(&backend.remote_write());
    send(&gpupipe, 1..3, 100);
    let giant = Sample::new(&format!("giant a={}", "x".repeat(600)), 3, 0.0);
    write(&gpupipe.remote_write_url(), &[samples_at(3, 100), vec![giant]].concat());
    gpupipe.assert_drained();
    assert_series(&backend.samples(), 100, 1..4);
    assert_eq!(gpupipe.self_metric("gpupipe_points_dropped_total reason=too_large"), 1.0);
}

#[test]
fn splitting_otlp_alters_no_point_of_any_type() {
    let json = every_type_json(now_millis());
    let whole = Backend::start();
    let split = Backend::start();
    split.refuse_by_rule(|request| {
        if flatten(&Export::decode(&*request.body).unwrap()).len() > 1 { 413 } else { 0 }
    });
    for backend in [&whole, &split] {
        let gpupipe = Gpupipe::run(&relay(OTLP_IN, &backend.otlp()));
        post(&gpupipe.otlp_http_url(), &[("content-type", "application/json")], json.as_bytes());
        gpupipe.assert_drained();
    }
    assert!(split.requests().len() >= 5);
    assert_eq!(flatten(&split.export()), flatten(&whole.export()));
}

#[test]
fn a_batch_over_the_collectors_limit_is_split_down_to_what_can_never_fit() {
    let state = StateDir::new();
    let backend = Backend::start();
    let Some(collector) = Collector::forwarding_to(&backend.url) else { return };
    let agent =
        state.run(&format!("[exporters.out]\ntype = 'otlp'\nendpoint = '{}'", collector.grpc));
    let giant = Sample::new(&format!("giant a={}", "x".repeat(5 << 20)), 1, 0.0);
    assert_eq!(
        write(&agent.remote_write_url(), &[padded(1, 100, 50_000), vec![giant]].concat()),
        204
    );
    agent.assert_drained();
    becomes(|| numbers(&backend.export()).select("m").count(), 100);
    assert_eq!(agent.self_metric("gpupipe_points_dropped_total reason=too_large"), 1.0);
}

#[test]
fn a_sample_that_a_backend_always_fails_on_does_not_block_the_rest() {
    for (is_otlp, status) in [(false, 500), (false, 504), (true, 502)] {
        let state = StateDir::new();
        let backend = Backend::start();
        backend.refuse_by_rule(move |request| {
            if request.body.windows(6).any(|bytes| bytes == b"poison") { status } else { 0 }
        });
        let exporter = if is_otlp { backend.otlp() } else { backend.remote_write() };
        let gpupipe = state.run(&(exporter + "give_up_after = '2s'"));
        let poisoned = [vec![Sample::new("poison", 1, 0.0)], samples_at(1, 20)].concat();
        write(&gpupipe.remote_write_url(), &poisoned);
        send(&gpupipe, 2..4, 20);
        gpupipe.assert_drained();
        let samples = if is_otlp { numbers(&backend.export()) } else { backend.samples() };
        assert_series(&samples, 20, 1..4);
        assert_eq!(gpupipe.self_metric("gpupipe_points_dropped_total reason=undeliverable"), 1.0);
        assert!(is_otlp || samples.history("gpupipe_delivery_probe") == "stale");
    }
}

#[test]
fn a_file_that_replaces_a_backend_leaves_its_queue_alone() {
    let state = StateDir::new();
    let backend = Backend::start();
    let gpupipe = state.run(&unreachable_exporter());
    send(&gpupipe, 1..4, 10);
    let file = state.config("[exporters.file]").replace("['out']", "['file']");
    assert!(gpupipe.reload(&file));
    becomes(|| gpupipe.self_metric("gpupipe_points_dropped_total reason=exporter_removed"), 30.0);
    assert!(gpupipe.reload(&state.config(&backend.remote_write())));
    gpupipe.assert_drained();
    assert_series(&backend.samples(), 10, 1..4);
}

#[test]
fn a_queue_whose_folder_is_removed_makes_a_new_one() {
    let state = StateDir::new();
    let backend = Backend::start();
    let gpupipe = state.run(&unreachable_exporter());
    std::fs::remove_dir_all(state.queue()).unwrap();
    send(&gpupipe, 1..4, 10);
    drop(gpupipe);
    state.run(&backend.remote_write()).assert_drained();
    assert_series(&backend.samples(), 10, 1..4);
}

#[test]
fn only_the_backend_that_fails_is_sent_anything_again() {
    let state = StateDir::new();
    let healthy = Backend::start();
    let failing = Backend::start();
    failing.refuse_with(Some(401));
    let exporters = healthy.remote_write() + &failing.remote_write().replace(".out]", ".sick]");
    let config = state.config(&exporters).replace("['out']", "['out', 'sick']");
    let mut gpupipe = Gpupipe::run(&config);
    send(&gpupipe, 1..6, 10);
    becomes(|| gpupipe.self_metric("gpupipe_send_retries_total exporter=sick") > 1.0, true);
    let metrics = ["gpupipe_points_sent_total exporter=out", "gpupipe_queue_points exporter=sick"];
    becomes(|| metrics.map(|metric| gpupipe.self_metric(metric)), [50.0; 2]);
    gpupipe.process.signal("TERM");
    gpupipe.process.exit_code();

    failing.refuse_with(None);
    Gpupipe::run(&config).assert_drained();
    for backend in &[healthy, failing] {
        assert_series(&backend.samples(), 10, 1..6);
    }
}

#[test]
fn the_queue_of_a_removed_backend_is_routed_to_the_one_that_replaces_it() {
    let state = StateDir::new();
    let backend = Backend::start();
    backend.refuse_with(Some(503));
    let gpupipe = state.run(&unreachable_exporter());
    send(&gpupipe, 1..4, 10);
    let config = state.config(&backend.otlp()).replace(".out]", ".new]").replace("'out'", "'new'");
    assert!(gpupipe.reload(&config));
    send(&gpupipe, 4..6, 10);
    gpupipe.assert_points_add_up(Some(50.0));
    assert_eq!(
        gpupipe.self_metric("gpupipe_points_dropped_total component=out reason=rerouted"),
        30.0
    );
    drop(gpupipe);

    backend.refuse_with(None);
    Gpupipe::run(&config).assert_drained();
    assert_series(&numbers(&backend.export()), 10, 1..6);
}

#[test]
fn a_queue_that_nothing_replaces_is_counted_kept_and_reported() {
    let state = StateDir::new();
    let backend = Backend::start();
    let late = Backend::start();
    let both = |other: &str| {
        let exporters = backend.remote_write() + &other.replace(".out]", ".other]");
        state.config(&exporters).replace("['out']", "['out', 'other']")
    };
    let gpupipe = Gpupipe::run(&both(&unreachable_exporter()));
    send(&gpupipe, 1..4, 10);
    assert!(gpupipe.reload(&state.config(&backend.remote_write())));
    becomes(|| gpupipe.self_metric("gpupipe_points_dropped_total reason=exporter_removed"), 30.0);
    drop(gpupipe);

    let gpupipe = state.run(&backend.remote_write());
    gpupipe.process.logged("other is the queue of no exporter");
    assert!(gpupipe.reload(&both(&late.remote_write())));
    gpupipe.assert_drained();
    for backend in &[backend, late] {
        assert_series(&backend.samples(), 10, 1..4);
    }
}

#[test]
fn a_probe_is_no_newer_than_the_backlog() {
    let state = StateDir::new();
    let backend = Backend::start();
    backend.refuse_by_rule(|request| {
        if request.body.windows(5).any(|bytes| bytes == b"probe") { 0 } else { 413 }
    });
    let gpupipe = state.run(&backend.remote_write());
    send(&gpupipe, 7..8, 1);
    gpupipe.assert_drained();
    let times: BTreeSet<_> = backend.samples().0.iter().map(|probe| probe.millis).collect();
    assert_eq!(times, [7].into());
}
