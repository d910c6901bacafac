//! The completeness ratio, which says how much of its input each rule saw in each window.
//!
//! The ratio is the share of live series that counted in the window, times the share of the window
//! that the rule observed. A rule observes only part of a window after a crash, or when a reload
//! has added it. With 9 of 10 series present, and 30 s of a 60 s window observed, the ratio is
//! 0.45.

use gpupipe_model::store::{SeriesId, Store};
use gpupipe_model::{Batch, FamilyType, Labels, Metric, Point, Timestamp};
use gpupipe_pipeline::metrics::Meter;
use gpupipe_pipeline::shard::REPLICA_LABEL;

use super::output::InputKind;
use super::windows::{Closing, Windows};

const NAME: &str = "gpupipe_aggregate_completeness_ratio";
const HELP: &str = "Series that counted in the window, over those known to be live.";

/// How many live series counted in a window, and how many did not.
#[derive(Clone, Copy, Default)]
struct SeriesCounts {
    present: u64,
    missing: u64,
}

/// What is known of one rule's completeness.
#[derive(Clone, Default)]
pub(super) struct RuleCompleteness {
    /// The rule's series in the closing window, by [`InputKind`]. The kinds are counted apart,
    /// because one series can be in a group of each kind.
    counts: [SeriesCounts; InputKind::ALL.len()],
    /// Whether a completeness ratio was sent for the last window. If so, the ratio's series needs a
    /// stale marker when it stops.
    pub is_emitting: bool,
    /// The time since which the rule has seen all of its input. It missed any earlier samples.
    pub observed_since: Timestamp,
}

impl RuleCompleteness {
    /// Resets the counts, and returns the lowest share of present series among the kinds of input.
    /// `None` if the rule had no live series.
    fn take_present_share(&mut self) -> Option<f64> {
        std::mem::take(&mut self.counts)
            .into_iter()
            .filter(|counts| counts.present + counts.missing > 0)
            .map(|counts| counts.present as f64 / (counts.present + counts.missing) as f64)
            .reduce(f64::min)
    }
}

/// Computes and sends the completeness ratios of all rules.
pub(super) struct Completeness {
    /// The labels that keep these ratios apart from those of other processes with the same config.
    /// A backend refuses a whole request that has a second value for one series and timestamp.
    labels: [(&'static str, String); 3],
    /// One entry for each rule, in the config's order.
    pub rules: Vec<RuleCompleteness>,
    /// When this process found that the previous process had crashed. Windows that start earlier
    /// may have been lost whole, so a rule with no series gives them a ratio of 0.
    pub crash_found_at: Timestamp,
}

impl Completeness {
    pub(super) fn new(rule_count: usize, meter: &Meter, replica: &str) -> Self {
        Self {
            labels: [
                ("pipeline", meter.pipeline().to_owned()),
                ("processor", meter.name().to_owned()),
                (REPLICA_LABEL, replica.to_owned()),
            ],
            rules: vec![RuleCompleteness::default(); rule_count],
            crash_found_at: Timestamp(0),
        }
    }

    /// Adds one group's present and missing series to its rule's counts for the closing window.
    pub(super) fn add(&mut self, rule: usize, input_kind: InputKind, present: u32, missing: u32) {
        let counts = &mut self.rules[rule].counts[input_kind as usize];
        counts.present += u64::from(present);
        counts.missing += u64::from(missing);
    }

    /// Records that every rule has missed the samples that arrived before `now`.
    pub(super) fn mark_unobserved_until(&mut self, now: Timestamp) {
        for rule in &mut self.rules {
            rule.observed_since = now;
        }
    }

    /// Sends each rule's ratio for the oldest window, or a stale marker if the rule has no series
    /// left.
    pub(super) fn close_window(
        &mut self,
        windows: &Windows,
        closing: Closing,
        out: &mut Batch,
        store: &mut Store,
    ) {
        for (index, rule) in self.rules.iter_mut().enumerate() {
            let mut present_share = rule.take_present_share();
            if present_share.is_none() && windows.closed_until() < self.crash_found_at {
                present_share = Some(0.0);
            }
            let was_emitting = std::mem::replace(&mut rule.is_emitting, present_share.is_some());
            if let Some(present_share) = present_share {
                let observed = windows.oldest_end().since(rule.observed_since);
                let observed_share =
                    observed.min(windows.length()).div_duration_f64(windows.length());
                let series = ratio_series(&self.labels, index, store);
                out.push(Point::sample(series, closing.timestamp, present_share * observed_share));
            } else if was_emitting && closing.sends_stale_markers {
                let series = ratio_series(&self.labels, index, store);
                out.push(Point::stale(series, closing.timestamp));
            }
        }
    }
}

/// The series that carries a rule's completeness ratio. Its `rule` label counts from 1.
fn ratio_series(labels: &[(&str, String)], rule_index: usize, store: &mut Store) -> SeriesId {
    let rule_number = (rule_index + 1).to_string();
    let labels = labels.iter().map(|(key, value)| (*key, value.as_str()));
    let labels = Labels::from_pairs(labels.chain([("rule", rule_number.as_str())]));
    let metric = Metric { description: HELP.into(), ..Metric::prometheus(NAME, FamilyType::Gauge) };
    let key = store.plain_key(metric, labels);
    store.series(key)
}
