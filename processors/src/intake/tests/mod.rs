//! Tests of the intake stage.

mod clocks;
mod histories;
mod replicas;

use super::Config;
use crate::testing::{FakeBackend, Harness};

/// The stage, and a backend that refuses points out of order.
struct Run {
    harness: Harness,
    backend: FakeBackend,
}

impl Run {
    fn new() -> Self {
        Self { harness: Harness::new::<Config>(""), backend: FakeBackend::default() }
    }

    /// Sends the lines of one scrape at `time`, which arrive at `now`. Returns the output.
    fn send(&mut self, now: i64, replica: &str, time: i64, lines: &[(&str, f64)]) -> Vec<String> {
        let sample = |&(series, value): &(&str, f64)| match replica {
            "" => (series.to_owned(), time, value),
            _ => (format!("{series} __replica__={replica}"), time, value),
        };
        self.harness.submit(now, false, &lines.iter().map(sample).collect::<Vec<_>>())
    }

    /// Ticks, sends a scrape, and stores the output.
    fn late(&mut self, now: i64, replica: &str, time: i64, lines: &[(&str, f64)]) {
        self.tick(now);
        let output = self.send(now, replica, time, lines);
        self.backend.add(output);
    }

    /// As [`late`](Self::late), for a scrape that arrives at once.
    fn scrape(&mut self, replica: &str, time: i64, lines: &[(&str, f64)]) {
        self.late(time, replica, time, lines);
    }

    fn tick(&mut self, now: i64) {
        self.backend.add(self.harness.tick(now));
    }

    /// The times of a series' stored points.
    fn times(&self, selector: &str) -> Vec<i64> {
        let points = self.backend.select(selector).flat_map(|(_, points)| points);
        points.map(|&(time, _)| time as i64).collect()
    }
}
