//! Tests of `state_dir` on a real file system: the disk queue, delivery under faults, and recovery.
//! After each fault, every point must be counted as sent, dropped or queued.

mod backends;
mod crashes;
mod location;
mod restarts;
mod upgrades;

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::path::{Path, PathBuf};

use crate::support::backend::{REMOTE_WRITE_IN, relay};
use crate::support::otlp::JSON;
use crate::support::process::Gpupipe;
use crate::support::prompb::write;
use crate::support::sample::{Sample, Samples};
use crate::support::{free_address, post};

/// A temporary `state_dir` that several gpupipe processes use one after another.
pub(crate) struct StateDir(tempfile::TempDir);

impl StateDir {
    pub(crate) fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    /// A config that uses this `state_dir`, and relays remote write to `exporter`.
    pub(crate) fn config(&self, exporter: &str) -> String {
        format!(
            "state_dir = {:?}\nshutdown_timeout = '1s'\n{}",
            self.0.path(),
            relay(REMOTE_WRITE_IN, exporter)
        )
    }

    pub(crate) fn run(&self, exporter: &str) -> Gpupipe {
        Gpupipe::run(&self.config(exporter))
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    /// Makes every later snapshot fail, by putting a folder in the place of its temporary file.
    fn block_snapshots(&self) {
        std::fs::create_dir(self.path("recovery/snapshot.new")).unwrap();
    }

    fn queue(&self) -> PathBuf {
        self.path("queues/out")
    }

    /// The queue's files, sorted by name: the segments first, and the cursor last.
    fn files(&self) -> BTreeSet<PathBuf> {
        entries(&self.queue())
    }
}

/// The files and folders in `folder`, sorted by name.
fn entries(folder: &Path) -> BTreeSet<PathBuf> {
    std::fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()).collect()
}

/// Copies the files in the folder `from` to the folder `to`, which it creates.
fn copy_files(from: &Path, to: &Path) {
    std::fs::create_dir_all(to).unwrap();
    for file in entries(from).iter().filter(|path| path.is_file()) {
        std::fs::copy(file, to.join(file.file_name().unwrap())).unwrap();
    }
}

/// Sends `signal`, which is `TERM` or `KILL`, and waits for the process to end as it should.
#[track_caller]
fn stop(mut gpupipe: Gpupipe, signal: &str) {
    gpupipe.process.signal(signal);
    assert_eq!(gpupipe.process.exit_code(), (signal == "TERM").then_some(0));
}

/// Sends one metric, which is written in OTLP/JSON, and asserts that it is acknowledged.
#[track_caller]
fn send_metric(url: &str, metric: &str) {
    let json =
        format!(r#"{{"resourceMetrics": [{{"scopeMetrics": [{{"metrics": [{metric}]}}]}}]}}"#);
    assert_eq!(post(url, &JSON, json.as_bytes()).0, 200);
}

/// One point of a delta counter, in OTLP/JSON.
fn delta(name: &str, millis: i64, value: f64) -> String {
    format!(
        r#"{{"name": "{name}", "sum": {{"aggregationTemporality": 1, "isMonotonic": true,
            "dataPoints": [{{"timeUnixNano": "{millis}000000", "asDouble": {value}}}]}}}}"#
    )
}

pub(crate) fn remote_write_to(url: &str) -> String {
    format!("[exporters.out]\ntype = 'remote_write'\nurl = '{url}'\n")
}

/// The config of an exporter `out` whose backend is down.
pub(crate) fn unreachable_exporter() -> String {
    remote_write_to(&format!("http://{}", free_address()))
}

/// One sample for each of `series` series, with `millis` as both its timestamp and its value.
pub(crate) fn samples_at(millis: i64, series: usize) -> Vec<Sample> {
    (0..series).map(|n| Sample::new(&format!("m n={n}"), millis, millis as f64)).collect()
}

/// The samples of [`samples_at`] for each timestamp in `times`.
pub(crate) fn samples_during(times: Range<i64>, series: usize) -> Vec<Sample> {
    times.flat_map(|millis| samples_at(millis, series)).collect()
}

/// Sends one request for each timestamp in `times`, and asserts that each request is acknowledged.
#[track_caller]
pub(crate) fn send(gpupipe: &Gpupipe, times: Range<i64>, series: usize) {
    let url = gpupipe.remote_write_url();
    for millis in times {
        assert_eq!(write(&url, &samples_at(millis, series)), 204);
    }
}

/// The samples of [`samples_at`], each with a label of `bytes` random characters, which compress poorly.
fn padded(nth: i64, series: usize, bytes: usize) -> Vec<Sample> {
    let mut samples = samples_at(nth, series);
    for (sample, seed) in samples.iter_mut().zip(0..) {
        let mut random = fastrand::Rng::with_seed(seed);
        sample.labels.insert("pad".into(), (0..bytes).map(|_| random.alphanumeric()).collect());
    }
    samples
}

/// Asserts that the metric `m` has `series` series, each with exactly these timestamps, in order.
#[track_caller]
fn assert_series(samples: &Samples, series: usize, times: Range<i64>) {
    let mut found = BTreeMap::<_, Vec<_>>::new();
    for sample in samples.select("m") {
        found.entry(&sample.labels["n"]).or_default().push(sample.millis);
    }
    assert_eq!(found.len(), series);
    for found in found.values() {
        assert_eq!(*found, times.clone().collect::<Vec<_>>());
    }
}
