//! Tests that totals go on across a restart, and that nothing counts twice when their state is lost.

use std::process::Command;
use std::time::Duration;

use super::*;
use crate::support::backend::{Backend, OTLP_IN};
use crate::support::process::Process;
use crate::support::sample::counter_increase;
use crate::support::{assert_contains, becomes, eventually, get, needs, now_millis};

const SNAPSHOT_ERRORS: &str = "gpupipe_checkpoint_errors_total";

/// A gateway that adds up the increases of the counter `m_total`, with its state and its backend.
struct Rollup {
    state: StateDir,
    backend: Backend,
}

impl Rollup {
    fn new() -> Self {
        Self { state: StateDir::new(), backend: Backend::start() }
    }

    fn config(&self) -> String {
        format!(
            "{}processors = ['aggregate']\n[processors.aggregate]\nwindow = '200ms'\ngrace = '200ms'\n\
             max_wait = '1s'\nrules = [{{ match = 'm_total', outputs = ['total'] }}]\n",
            self.state.config(&self.backend.remote_write())
        )
    }

    fn run(&self) -> Gpupipe {
        Gpupipe::run(&self.config())
    }

    /// Starts gpupipe, and brings the total to 10.
    fn run_to_ten(&self) -> Gpupipe {
        let gpupipe = self.run();
        report(&gpupipe, 0.0);
        self.report_until(&gpupipe, 10.0, 10.0);
        gpupipe
    }

    /// Reports `value` again and again, until the backend has `total`.
    #[track_caller]
    fn report_until(&self, gpupipe: &Gpupipe, value: f64, total: f64) {
        eventually(|| {
            report(gpupipe, value);
            let totals = self.totals();
            if totals.last() == Some(&total) { Ok(()) } else { Err(totals) }
        });
    }

    /// The total's values in order of time. A request that a kill cut off may have come twice, so this
    /// asserts that no time has two values.
    fn totals(&self) -> Vec<f64> {
        let mut by_time = BTreeMap::new();
        for sample in self.backend.samples().select("m:sum_total").filter(|s| !s.is_stale()) {
            assert_eq!(*by_time.entry(sample.millis).or_insert(sample.value), sample.value);
        }
        by_time.into_values().collect()
    }

    /// The total's growth as a query finds it, to which a fall is a reset.
    fn increase(&self) -> f64 {
        self.totals().windows(2).map(|pair| counter_increase(pair[0], pair[1])).sum()
    }

    /// The newest segment of the input log.
    fn log(&self) -> PathBuf {
        let files = entries(&self.state.path("recovery")).into_iter();
        files.rev().find(|path| path.extension() == Some("log".as_ref())).unwrap()
    }
}

/// Sends a sample of `m_total` until it is acknowledged. The counter is far above `value`, as if it
/// had run for a long time.
#[track_caller]
fn report(gpupipe: &Gpupipe, value: f64) {
    // Samples of one series must differ in time.
    std::thread::sleep(Duration::from_millis(2));
    let sample = [Sample::new("m_total", now_millis(), 1e6 + value)];
    becomes(|| write(&gpupipe.remote_write_url(), &sample), 204);
}

/// Rewrites the file at `path` with `change` made to it.
fn edit(path: &Path, change: impl FnOnce(&mut Vec<u8>)) {
    let mut bytes = std::fs::read(path).unwrap();
    change(&mut bytes);
    std::fs::write(path, bytes).unwrap();
}

#[test]
fn after_a_kill_in_the_middle_of_a_write_every_increase_counts_once() {
    let rollup = Rollup::new();
    let gpupipe = rollup.run_to_ten();
    report(&gpupipe, 20.0);
    stop(gpupipe, "KILL");
    edit(&rollup.log(), |bytes| bytes.extend([200, 0, 0, 0, 1, 2, 3, 4, 5]));

    for value in [30.0, 40.0] {
        let gpupipe = rollup.run();
        rollup.report_until(&gpupipe, value, value);
        assert_eq!(gpupipe.self_metric(SNAPSHOT_ERRORS), 0.0);
    }
    assert_eq!(rollup.increase(), 40.0);
}

#[test]
fn a_stop_keeps_an_open_window_for_the_next_process() {
    let rollup = Rollup::new();
    let config = rollup.config().replace("grace = '200ms'", "grace = '4m'");
    let gpupipe = Gpupipe::run(&config);
    report(&gpupipe, 0.0);
    report(&gpupipe, 10.0);
    stop(gpupipe, "TERM");
    assert_eq!(rollup.backend.samples().history("m_total"), "1000000 1000010");
    assert_eq!(rollup.increase(), 0.0);

    rollup.report_until(&rollup.run(), 20.0, 20.0);
    assert_eq!(rollup.increase(), 20.0);
}

#[test]
fn after_a_kill_the_total_goes_on_under_a_changed_config() {
    let rollup = Rollup::new();
    let gpupipe = rollup.run_to_ten();
    report(&gpupipe, 20.0);
    stop(gpupipe, "KILL");

    let config = rollup
        .config()
        .replace("window = '200ms'", "window = '300ms'")
        .replace("['total']", "['total', 'increase']")
        .replace("['aggregate']", "['aggregate', 'budget']");
    let gpupipe = Gpupipe::run(&(config + "[processors.budget]\nmax_series = 100"));
    rollup.report_until(&gpupipe, 30.0, 30.0);
    assert_eq!(rollup.increase(), 30.0);
    assert_ne!(rollup.backend.samples().history("m_total:increase"), "");
}

#[test]
fn a_deleted_state_dir_is_written_again() {
    let rollup = Rollup::new();
    let gpupipe = rollup.run_to_ten();
    rollup.backend.refuse_with(Some(503));
    report(&gpupipe, 20.0);
    eventually(|| std::fs::remove_dir_all(rollup.state.0.path()));
    report(&gpupipe, 30.0);
    assert!(gpupipe.self_metric("gpupipe_state_errors_total") > 0.0);
    let mut second = Gpupipe::start(&rollup.config(), &[]);
    assert_eq!(second.exit_code(), Some(1));
    assert_contains(&second.log(), &["another gpupipe holds the lock"]);
    stop(gpupipe, "KILL");

    rollup.backend.refuse_with(None);
    rollup.report_until(&rollup.run(), 40.0, 40.0);
    assert_eq!(rollup.increase(), 40.0);
    assert_contains(&rollup.backend.samples().history("m_total"), &["1000020", "1000030"]);
}

#[test]
fn snapshots_that_cannot_be_written_hold_up_nothing_and_lose_nothing() {
    let rollup = Rollup::new();
    let gpupipe = rollup.run_to_ten();
    rollup.state.block_snapshots();
    stop(gpupipe, "TERM");

    let gpupipe = rollup.run();
    gpupipe.process.logged("cannot write a snapshot");
    assert!(gpupipe.self_metric(SNAPSHOT_ERRORS) > 0.0);
    rollup.report_until(&gpupipe, 20.0, 20.0);
    assert_eq!(rollup.increase(), 20.0);
}

/// A program that takes a lease on a file, so that opening the file to write blocks until it ends.
const LEASE: &str = "
import fcntl, os, signal, sys, time
signal.signal(signal.SIGIO, lambda *_: os.write(2, b'blocking a writer\\n'))
fcntl.fcntl(os.open(sys.argv[1], os.O_CREAT, 0o600), fcntl.F_SETLEASE, fcntl.F_RDLCK)
os.write(2, b'holding a lease\\n')
time.sleep(600)
";

#[test]
fn a_snapshot_that_hangs_holds_up_only_a_shutdown() {
    let Some(python) = needs::installed("python3", "python3") else { return };
    let rollup = Rollup::new();
    stop(rollup.run_to_ten(), "TERM");
    let mut command = Command::new(python);
    command.args(["-c", LEASE]).arg(rollup.state.path("recovery/snapshot.new"));
    let lease = Process::start(&mut command, &[]);
    lease.logged("holding a");

    let config = rollup.config().replace("shutdown_timeout = '1s'", "shutdown_timeout = '4m'");
    let mut gpupipe = Gpupipe::run(&config);
    lease.logged("blocking a");
    rollup.report_until(&gpupipe, 20.0, 20.0);
    gpupipe.process.signal("TERM");
    for _ in 0..20 {
        std::thread::sleep(Duration::from_millis(50));
        becomes(|| get(&format!("{}/readyz", gpupipe.admin)).0, 503);
    }
    drop(lease);
    assert_eq!(gpupipe.process.exit_code(), Some(0));

    let gpupipe = rollup.run();
    rollup.report_until(&gpupipe, 30.0, 30.0);
    assert_eq!(rollup.increase(), 30.0);
    assert!(!gpupipe.process.log().contains("recovered from a crash"));
}

/// Kills gpupipe at a total of 10, and does `damage` to its state. Asserts that the next process
/// begins from 0, and says so with `cause`.
fn assert_starts_afresh(cause: &str, damage: impl FnOnce(&Rollup)) {
    let rollup = Rollup::new();
    stop(rollup.run_to_ten(), "KILL");
    damage(&rollup);
    let snapshot = std::fs::read(rollup.state.path("recovery/snapshot")).unwrap();

    let killed_at = now_millis();
    let gpupipe = rollup.run();
    report(&gpupipe, 20.0);
    rollup.report_until(&gpupipe, 23.0, 3.0);
    assert_eq!(rollup.increase(), 13.0);
    assert_eq!(gpupipe.self_metric(SNAPSHOT_ERRORS), 1.0);
    assert_contains(&gpupipe.process.log(), &["starting afresh", cause]);
    assert_eq!(std::fs::read(rollup.state.path("recovery/snapshot.unread")).unwrap(), snapshot);
    let first_ratio = eventually(|| {
        let samples = rollup.backend.samples();
        let mut ratios = samples.select("gpupipe_aggregate_completeness_ratio");
        ratios.find(|ratio| ratio.millis > killed_at).map(|ratio| ratio.value).ok_or("no ratio")
    });
    assert!(first_ratio < 1.0);
}

#[test]
fn after_a_damaged_snapshot_nothing_counts_twice() {
    assert_starts_afresh("damaged", |rollup| {
        edit(&rollup.state.path("recovery/snapshot"), |bytes| bytes[40] ^= 1);
    });
}

#[test]
fn after_a_snapshot_of_a_later_release_nothing_counts_twice() {
    assert_starts_afresh("version 9", |rollup| {
        edit(&rollup.state.path("recovery/snapshot"), |bytes| bytes[0] = 9);
    });
}

#[test]
fn after_a_log_that_is_cut_short_nothing_counts_twice() {
    assert_starts_afresh("cut short", |rollup| edit(&rollup.log(), |bytes| bytes.truncate(200)));
}

#[test]
fn delta_totals_go_on_across_kills_and_a_repeat_counts_once() {
    for processors in ["", "processors = ['delta_to_cumulative']\n[processors.delta_to_cumulative]"]
    {
        let state = StateDir::new();
        let backend = Backend::start();
        let config = state.config(&backend.remote_write()).replace(REMOTE_WRITE_IN, OTLP_IN);
        let start = now_millis() - 60_000;
        for (nth, signal) in (1..).zip(["KILL", "TERM", "KILL", "KILL"]) {
            let gpupipe = Gpupipe::run(&format!("{config}{processors}"));
            for second in [nth - 1, nth] {
                send_metric(&gpupipe.otlp_http_url(), &delta("d", start + 1000 * second, 5.0));
            }
            stop(gpupipe, signal);
        }
        let _gpupipe = Gpupipe::run(&format!("{config}{processors}"));
        let values = || -> BTreeSet<_> {
            backend.samples().select("d_total").map(|s| (s.millis, s.value as u64)).collect()
        };
        becomes(
            || Vec::from_iter(values().into_iter().map(|(_, value)| value)),
            [0, 5, 10, 15, 20, 25],
        );
    }
}

#[test]
fn an_exporter_that_is_renamed_across_a_restart_keeps_its_queue_and_its_totals() {
    for signal in ["TERM", "KILL"] {
        let state = StateDir::new();
        let backend = Backend::start();
        let config = |exporter: &str| state.config(exporter).replace(REMOTE_WRITE_IN, OTLP_IN);
        let start = now_millis() - 60_000;
        let gpupipe = Gpupipe::run(&config(&unreachable_exporter()));
        send_metric(&gpupipe.otlp_http_url(), &delta("d", start, 5.0));
        stop(gpupipe, signal);

        let renamed = config(&backend.remote_write()).replace(".out]", ".new]");
        let gpupipe = Gpupipe::run(&renamed.replace("'out'", "'new'"));
        send_metric(&gpupipe.otlp_http_url(), &delta("d", start + 1000, 2.0));
        becomes(|| backend.samples().history("d_total"), "0 5 7");
        assert_eq!(backend.samples().select("d_total").count(), 3, "after {signal}");
    }
}

#[test]
fn a_snapshot_of_many_pieces_is_recovered() {
    let rollup = Rollup::new();
    let config =
        rollup.config().replace("rules = [", "rules = [{ match = 'm', outputs = ['max'] }, ");
    let gpupipe =
        Gpupipe::run(&config.replace("shutdown_timeout = '1s'", "shutdown_timeout = '1m'"));
    report(&gpupipe, 0.0);
    rollup.report_until(&gpupipe, 10.0, 10.0);
    assert_eq!(write(&gpupipe.remote_write_url(), &padded(now_millis(), 3000, 1000)), 204);
    stop(gpupipe, "TERM");
    assert!(std::fs::metadata(rollup.state.path("recovery/snapshot")).unwrap().len() > 3_000_000);

    let gpupipe = rollup.run();
    rollup.report_until(&gpupipe, 20.0, 20.0);
    assert_eq!(gpupipe.self_metric(SNAPSHOT_ERRORS), 0.0);
}

#[test]
fn a_request_with_no_deltas_does_not_wait_for_the_log() {
    let state = StateDir::new();
    let backend = Backend::start();
    let gpupipe =
        Gpupipe::run(&state.config(&backend.remote_write()).replace(REMOTE_WRITE_IN, OTLP_IN));
    let url = gpupipe.otlp_http_url();
    send_metric(&url, &delta("d", now_millis() - 1000, 5.0));
    // Within a second the log notes that the queue has the delta's total. It writes that note later.
    std::thread::sleep(Duration::from_millis(2500));
    let point =
        serde_json::json!({"timeUnixNano": format!("{}000000", now_millis()), "asDouble": 1.0});
    send_metric(
        &url,
        &serde_json::json!({"name": "g", "gauge": {"dataPoints": [point]}}).to_string(),
    );
    becomes(|| backend.samples().history("g"), "1");
}

#[test]
fn one_timestamp_from_the_future_holds_up_no_merge() {
    let backend = Backend::start();
    let gpupipe = Gpupipe::run(&format!(
        "{}processors = ['relabel']\n[processors.relabel]\non_collision = 'sum'\n\
         rules = [{{ action = 'labeldrop', regex = 'pod' }}]\n",
        relay(REMOTE_WRITE_IN, &backend.remote_write())
    ));
    let start = now_millis() - 20_000;
    for second in 0..8 {
        let time = start + 1000 * second;
        let lead = if second == 3 { 300_000 } else { 0 };
        let samples = [
            Sample::new("g pod=a", time + lead, second as f64),
            Sample::new("g pod=b", time, 10.0),
        ];
        assert_eq!(write(&gpupipe.remote_write_url(), &samples), 204);
    }
    let last =
        || backend.samples().select("g").last().map(|sample| (sample.millis - start, sample.value));
    becomes(last, Some((7000, 17.0)));
}
