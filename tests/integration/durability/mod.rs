//! The disk queue and delivery under faults. After each, the ledger must add up.

mod backends;
mod crashes;

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::path::PathBuf;

use crate::support::backend::{REMOTE_WRITE_IN, relay};
use crate::support::free_address;
use crate::support::process::Gpupipe;
use crate::support::prompb::write;
use crate::support::sample::{Sample, Samples};

/// A `state_dir` that outlasts its processes.
pub(crate) struct State(tempfile::TempDir);

impl State {
    pub(crate) fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    /// Remote write in, and `exporter` out.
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

    fn queue(&self) -> PathBuf {
        self.0.path().join("queues/out")
    }

    /// Sorted, so the cursor is last.
    fn files(&self) -> BTreeSet<PathBuf> {
        std::fs::read_dir(self.queue()).unwrap().map(|entry| entry.unwrap().path()).collect()
    }
}

pub(crate) fn remote_write_to(url: &str) -> String {
    format!("[exporters.out]\ntype = 'remote_write'\nurl = '{url}'\n")
}

/// An exporter whose backend is down.
pub(crate) fn dead() -> String {
    remote_write_to(&format!("http://{}", free_address()))
}

/// A sample of each of `series`, whose time and value are `round`.
pub(crate) fn round(round: i64, series: usize) -> Vec<Sample> {
    (0..series).map(|n| Sample::new(&format!("m n={n}"), round, round as f64)).collect()
}

pub(crate) fn rounds(rounds: Range<i64>, series: usize) -> Vec<Sample> {
    rounds.flat_map(|nth| round(nth, series)).collect()
}

#[track_caller]
pub(crate) fn send(gpupipe: &Gpupipe, rounds: Range<i64>, series: usize) {
    let url = gpupipe.remote_write_url();
    rounds.for_each(|nth| assert_eq!(write(&url, &round(nth, series)), 204));
}

/// The same, with a label of `bytes` that do not compress.
fn padded(nth: i64, series: usize, bytes: usize) -> Vec<Sample> {
    let mut samples = round(nth, series);
    for (sample, seed) in samples.iter_mut().zip(0..) {
        let mut random = fastrand::Rng::with_seed(seed);
        sample.labels.insert("pad".into(), (0..bytes).map(|_| random.alphanumeric()).collect());
    }
    samples
}

/// Each of `series` must have just these times, in this order.
#[track_caller]
fn assert_series(samples: &Samples, series: usize, times: Range<i64>) {
    let mut found = BTreeMap::<_, Vec<_>>::new();
    samples.select("m").for_each(|own| found.entry(&own.labels["n"]).or_default().push(own.millis));
    assert_eq!(found.len(), series);
    found.values().for_each(|found| assert_eq!(*found, times.clone().collect::<Vec<_>>()));
}
