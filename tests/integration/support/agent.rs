//! A running gpupipe with GPU receivers, and the test backend that it writes to.

use std::collections::BTreeMap;
use std::io::Write;

use super::backend::Backend;
use super::nvidia::{FILE, KERNEL_LOG};
use super::process::Gpupipe;
use super::sample::{Labels, labels};
use super::{becomes, eventually};

pub(crate) struct Agent {
    pub gpupipe: Gpupipe,
    pub backend: Backend,
}

impl Agent {
    /// Starts an agent on an NVIDIA test scenario. Each of `receivers` is the TOML keys of one
    /// receiver, starting with its `type`, which also becomes its name.
    pub(crate) fn start(receivers: &[&str], scenario: &str) -> Self {
        Self::start_with(receivers, &[(FILE, scenario), (KERNEL_LOG, "")])
    }

    /// Starts an agent whose working folder holds `files`, given as name and text.
    pub(crate) fn start_with(receivers: &[&str], files: &[(&str, &str)]) -> Self {
        let backend = Backend::start();
        let names: Vec<_> = receivers.iter().map(|keys| keys.split('\'').nth(1).unwrap()).collect();
        let tables =
            names.iter().zip(receivers).map(|(name, keys)| format!("[receivers.{name}]\n{keys}\n"));
        let config = format!(
            "{}{}\n[pipelines.main]\nreceivers = {names:?}\nexporters = ['out']",
            tables.collect::<String>(),
            backend.remote_write()
        );
        Self { gpupipe: Gpupipe::run_with(&config, files), backend }
    }

    /// Replaces the scenario file, which changes the simulated hardware.
    pub(crate) fn change(&self, scenario: &str) {
        self.gpupipe.process.write(FILE, scenario);
    }

    /// Appends text to the simulated kernel log.
    pub(crate) fn log_kernel(&self, text: &str) {
        let log = std::fs::File::options().append(true).open(self.gpupipe.process.path(KERNEL_LOG));
        log.unwrap().write_all(text.as_bytes()).unwrap();
    }

    pub(crate) fn history(&self, selector: &str) -> String {
        self.backend.samples().history(selector)
    }

    pub(crate) fn current(&self, selector: &str) -> BTreeMap<Labels, f64> {
        self.backend.samples().current(selector)
    }

    /// Waits until the live series that match `selector` equal `expected`, in the format of
    /// [`Samples::lines`](super::sample::Samples::lines).
    #[track_caller]
    pub(crate) fn shows(&self, selector: &str, keys: &str, expected: &[&str]) {
        becomes(|| self.backend.samples().lines(selector, keys), expected);
    }

    /// Waits until `points` more samples match `selector`, not counting stale markers.
    #[track_caller]
    pub(crate) fn wait_for_more_points(&self, selector: &str, points: usize) {
        let count = || self.backend.samples().select(selector).filter(|s| !s.is_stale()).count();
        let goal = count() + points;
        eventually(|| if count() >= goal { Ok(()) } else { Err(selector) });
    }

    /// Asserts that the timestamps of each series strictly increase, as real backends require.
    #[track_caller]
    pub(crate) fn assert_in_order(&self) {
        let mut last = BTreeMap::new();
        for sample in self.backend.samples().0 {
            let before = last.insert(sample.labels.clone(), sample.millis);
            assert!(before < Some(sample.millis), "{sample:?} follows {before:?}");
        }
    }
}

/// Parses lines of `name key=value… number` into series and values, adding the `common` labels to
/// each series.
pub(crate) fn table(common: &str, lines: &str) -> BTreeMap<Labels, f64> {
    let row = |line: &str| {
        let (series, value) = line.trim().rsplit_once(' ')?;
        Some((labels(&format!("{common} {series}")), value.parse().expect(line)))
    };
    lines.lines().filter_map(row).collect()
}
