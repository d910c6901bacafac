//! A gpupipe with GPU receivers, and the backend that it writes to.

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
    /// Each of `receivers` is the keys of one, which is named after its type.
    pub(crate) fn start(receivers: &[&str], scenario: &str) -> Self {
        Self::start_with(receivers, &[(FILE, scenario), (KERNEL_LOG, "")])
    }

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

    /// Changes the hardware.
    pub(crate) fn change(&self, scenario: &str) {
        self.gpupipe.process.write(FILE, scenario);
    }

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

    /// Waits until the live series that match are these [lines](super::sample::Samples::lines).
    #[track_caller]
    pub(crate) fn shows(&self, selector: &str, keys: &str, expected: &[&str]) {
        becomes(|| self.backend.samples().lines(selector, keys), expected);
    }

    /// Waits for this many more points that match.
    #[track_caller]
    pub(crate) fn goes_on(&self, selector: &str, points: usize) {
        let count = || self.backend.samples().select(selector).filter(|s| !s.is_stale()).count();
        let goal = count() + points;
        eventually(|| (count() >= goal).then_some(()).ok_or(selector));
    }

    /// A backend refuses a series whose times do not rise.
    #[track_caller]
    pub(crate) fn assert_in_order(&self) {
        let mut last = BTreeMap::new();
        for sample in self.backend.samples().0 {
            let before = last.insert(sample.labels.clone(), sample.millis);
            assert!(before < Some(sample.millis), "{sample:?} follows {before:?}");
        }
    }
}

/// Reads lines of `name key=value… number`, adding the `common` labels to each.
pub(crate) fn table(common: &str, lines: &str) -> BTreeMap<Labels, f64> {
    let row = |line: &str| {
        let (series, value) = line.trim().rsplit_once(' ')?;
        Some((labels(&format!("{common} {series}")), value.parse().expect(line)))
    };
    lines.lines().filter_map(row).collect()
}
