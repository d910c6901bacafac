//! The completeness ratio, which says how much of its input each rule had in each window.
//!
//! Each series that belongs in a window has one share, less the part of the window for which it was
//! missing or the rule was not running. With 1 of 10 series missing for half of a window, the ratio is
//! 0.95. A window's ratio goes out when all groups of the rule have closed that window.

use gpupipe_model::store::{SeriesId, Store};
use gpupipe_model::{Batch, FamilyType, Labels, Metric, Point, Timestamp};
use gpupipe_pipeline::metrics::Meter;
use gpupipe_pipeline::shard::REPLICA_LABEL;
use serde::{Deserialize, Serialize};

use super::accumulator::Accumulator;
use super::output::InputKind;
use super::windows::{Window, Windows};

const NAME: &str = "gpupipe_aggregate_completeness_ratio";
const HELP: &str =
    "The share of its series' time that the window has. Below 1, its results are short.";

/// How many series belong in a window, and how many series' worth of samples it has.
#[derive(Clone, Copy, Default, Deserialize, Serialize)]
pub(super) struct Shares {
    expected: f64,
    present: f64,
}

impl Shares {
    /// The shares of one group in a window, of which only the `observed` part was seen.
    pub(super) fn of(accumulator: &Accumulator, window: Window, observed: Window) -> Self {
        let missing = accumulator.missing_seconds / window.length().as_secs_f64();
        let expected = f64::from(accumulator.series + accumulator.absent_series).max(missing);
        let observed_share = observed.length().div_duration_f64(window.length());
        Self { expected, present: (expected - missing) * observed_share }
    }
}

/// The shares of a rule's groups in one window.
#[derive(Clone, Deserialize, Serialize)]
struct Tally {
    timestamp: Timestamp,
    /// The kinds of input are counted apart, because one series can be in a group of each kind.
    by_kind: [Shares; InputKind::ALL.len()],
}

/// What is known of one rule's completeness.
#[derive(Clone, Default, Deserialize, Serialize)]
pub(super) struct Completeness {
    /// The windows that some group has closed and whose ratios have not gone out, oldest first.
    tallies: Vec<Tally>,
    /// The time since which the rule has seen all of its input. It missed any earlier samples.
    pub observed_since: Timestamp,
    /// The time of the last point of the ratio's series.
    pub sent_until: Timestamp,
    /// Whether that point was a ratio, so that the series needs a stale marker when it stops.
    pub is_emitting: bool,
}

impl Completeness {
    /// Adds one group's shares in the window whose results bear `timestamp`. If that window's ratio
    /// has gone out, as it may have before a new group's backlog, a shortfall shows in the next.
    pub(super) fn add(
        &mut self,
        mut timestamp: Timestamp,
        kind: InputKind,
        shares: Shares,
        windows: &Windows,
    ) {
        if timestamp <= self.sent_until {
            if shares.present == shares.expected {
                return;
            }
            timestamp = windows.after(self.sent_until).end;
        }
        if shares.expected == 0.0 {
            return;
        }
        let position = self.tallies.partition_point(|tally| tally.timestamp < timestamp);
        if self.tallies.get(position).is_none_or(|tally| tally.timestamp != timestamp) {
            self.tallies.insert(position, Tally { timestamp, by_kind: Default::default() });
        }
        let sum = &mut self.tallies[position].by_kind[kind as usize];
        sum.expected += shares.expected;
        sum.present += shares.present;
    }

    /// Goes on in another series of the ratio, whose last point was at `sent_until`.
    pub(super) fn continue_series(
        &mut self,
        sent_until: Timestamp,
        is_emitting: bool,
        windows: &Windows,
    ) {
        (self.sent_until, self.is_emitting) = (sent_until, is_emitting);
        for Tally { timestamp, by_kind } in std::mem::take(&mut self.tallies) {
            for (kind, shares) in InputKind::ALL.into_iter().zip(by_kind) {
                self.add(timestamp, kind, shares, windows);
            }
        }
    }

    /// Takes the next point of the ratio's series up to `until`: its time, and its value unless it is
    /// a stale marker.
    pub(super) fn take_point(
        &mut self,
        until: Timestamp,
        windows: &Windows,
    ) -> Option<(Timestamp, Option<f64>)> {
        let next_end = windows.after(self.sent_until).end;
        let next_tally = self.tallies.first().map(|tally| tally.timestamp);
        if self.is_emitting && next_end <= until && next_tally.is_none_or(|time| time > next_end) {
            (self.sent_until, self.is_emitting) = (next_end, false);
            return Some((next_end, None));
        }
        next_tally.filter(|&time| time <= until)?;
        self.take_ratio().map(|(time, ratio)| (time, Some(ratio)))
    }

    /// Takes the oldest ratio: the lowest among the kinds of input.
    pub(super) fn take_ratio(&mut self) -> Option<(Timestamp, f64)> {
        self.tallies.first()?;
        let Tally { timestamp, by_kind } = self.tallies.remove(0);
        (self.sent_until, self.is_emitting) = (timestamp, true);
        let kinds = by_kind.iter().filter(|shares| shares.expected > 0.0);
        Some((timestamp, kinds.map(|shares| shares.present / shares.expected).fold(1.0, f64::min)))
    }
}

/// The labels that keep a processor's ratios apart from those of other processes with the same
/// config. A backend refuses a whole request that has a second value for one series and timestamp.
pub(super) struct RatioLabels([(&'static str, String); 3]);

impl RatioLabels {
    pub(super) fn new(meter: &Meter, replica: &str) -> Self {
        Self([
            ("pipeline", meter.pipeline().to_owned()),
            ("processor", meter.name().to_owned()),
            (REPLICA_LABEL, replica.to_owned()),
        ])
    }

    /// Sends the ratio of the rule with this index, or for `None` a stale marker.
    pub(super) fn send(
        &self,
        rule: usize,
        time: Timestamp,
        ratio: Option<f64>,
        out: &mut Batch,
        store: &mut Store,
    ) {
        let series = self.series(rule, store);
        out.push(
            ratio.map_or(Point::stale(series, time), |ratio| Point::sample(series, time, ratio)),
        );
    }

    /// The series that carries a rule's ratio. Its `rule` label counts from 1.
    fn series(&self, rule: usize, store: &mut Store) -> SeriesId {
        let rule_number = (rule + 1).to_string();
        let labels = self.0.iter().map(|(key, value)| (*key, value.as_str()));
        let labels = Labels::from_pairs(labels.chain([("rule", rule_number.as_str())]));
        let metric =
            Metric { description: HELP.into(), ..Metric::prometheus(NAME, FamilyType::Gauge) };
        let key = store.plain_key(metric, labels);
        store.series(key)
    }
}
