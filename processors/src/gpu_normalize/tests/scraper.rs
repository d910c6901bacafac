//! A simulated scraper and backend for the tests of `gpu_normalize`.

use crate::gpu_normalize::Config;
use crate::testing::{FakeBackend, Harness, STALE};

pub(super) const CARD: &str = "gpu=0 UUID=U modelName=H100 Hostname=n";
pub(super) const NONE: [&str; 0] = [];

/// The processor between a scraper and a backend. Like Prometheus, the scraper sends a stale marker
/// for each line that has left the page.
pub(super) struct Scraper {
    pub harness: Harness,
    pub out: FakeBackend,
    last: Vec<String>,
    pub time: i64,
}

impl Scraper {
    pub(super) fn new() -> Self {
        Self::with("")
    }

    pub(super) fn with(config: &str) -> Self {
        Self {
            harness: Harness::new::<Config>(config),
            out: FakeBackend::default(),
            last: Vec::new(),
            time: 0,
        }
    }

    /// The samples of the next scrape, 10 s after the last. Each line of `page` is
    /// `name key=value… number`, and gets the `common` labels. Names that begin with `DEV_` or
    /// `PROF_` get the prefix `DCGM_FI_`.
    pub(super) fn samples(&mut self, common: &str, page: &str) -> Vec<(String, i64, f64)> {
        self.time += 10;
        let sample = |line: &str| {
            let (series, value) = line.trim().rsplit_once(' ')?;
            let (name, labels) = series.split_once(' ').unwrap_or((series, ""));
            let prefix =
                if name.starts_with("DEV_") || name.starts_with("PROF_") { "DCGM_FI_" } else { "" };
            let words: Vec<_> =
                [common, labels].into_iter().flat_map(str::split_whitespace).collect();
            Some((
                format!("{prefix}{name} {}", words.join(" ")).trim().to_owned(),
                self.time,
                value.parse().unwrap(),
            ))
        };
        let values: Vec<_> = page.lines().filter_map(sample).collect();
        let last = std::mem::replace(
            &mut self.last,
            values.iter().map(|(series, ..)| series.clone()).collect(),
        );
        let ended = last.into_iter().filter(|series| !self.last.contains(series));
        ended.map(|series| (series, self.time, STALE)).chain(values).collect()
    }

    pub(super) fn scrape(&mut self, common: &str, page: &str) -> &FakeBackend {
        let samples = self.samples(common, page);
        self.out.add(self.harness.submit(self.time, true, &samples));
        // The store is swept after every third scrape, so the next scrape's series are planned again.
        if self.time % 30 == 20 {
            self.harness.sweep();
        }
        &self.out
    }

    pub(super) fn holders(&self) -> Vec<String> {
        self.out.live(
            "gpu_allocation_ratio",
            "gpu gpu_instance namespace pod container hpc_job app sharing",
        )
    }
}

/// The lines of a card that these pods share by time-slicing.
pub(super) fn shared(pods: &[&str]) -> String {
    let lines = |(nth, pod): (usize, &&str)| {
        let owner = format!("namespace=t{nth} pod={pod} container=c vgpu={nth}");
        format!("DEV_POWER_USAGE {owner} 400\nDEV_GPU_UTIL {owner} 80\nDEV_GPU_TEMP {owner} 60\n")
    };
    pods.iter().enumerate().map(lines).collect()
}
