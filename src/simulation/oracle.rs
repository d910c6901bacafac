//! Compares a disturbed run with the undisturbed run of the same fleet.
//!
//! Every series must have the same samples and markers, at the same times, with three exceptions:
//! - A computed value may differ by [`ROUNDING`], since samples that arrive in another order are added
//!   in another order.
//! - Usage and folds may have extra points between their intervals, which a stop or a reload gives.
//! - A marker may be repeated for a series that has ended, which no query can see. That happens when
//!   the scrape with which it ended arrives after a later one.
//!
//! A failover between replicas that scrape at different moments changes the samples' times, and a
//! reload of a budget's rules changes which series are folded. A run with those is held only to
//! [`compare_totals`].

use std::collections::BTreeSet;

use super::clock::{MINUTE, Millis, SECOND};
use super::fleet::{Content, Fleet, MAX_WATTS};
use super::results::{OVERFLOW, Results, describe, increase, is_computed, select};
use super::world::Outcome;

/// The greatest relative error of a computed value.
const ROUNDING: f64 = 1e-9;
/// The time between the points of usage and of folds.
pub(super) const INTERVAL: Millis = 15 * SECOND;

/// The time up to which all results have gone out when a run ends.
pub(super) fn horizon(fleet: &Fleet) -> Millis {
    fleet.end - 130 * SECOND
}

pub(super) fn is_close(a: f64, b: f64) -> bool {
    (a - b).abs() <= ROUNDING * a.abs().max(b.abs())
}

/// Lists what is wrong with a run by itself: what was seen during the run, and each fall of a computed
/// counter.
pub(super) fn check_invariants(outcome: &Outcome) -> Vec<String> {
    let mut faults = outcome.faults.clone();
    for (labels, samples) in &outcome.results {
        if !is_computed(labels) || !labels["__name__"].ends_with("_total") {
            continue;
        }
        for ((_, before), (time, after)) in samples.iter().zip(samples.iter().skip(1)) {
            if after.is_some() && after < before {
                let series = describe(labels);
                faults.push(format!("{series} at {time} falls from {before:?} to {after:?}"));
            }
        }
    }
    faults
}

/// Lists the first difference in each series. Later samples than the fleet's last are compared too,
/// since they can only have come from the future.
pub(super) fn compare(fleet: &Fleet, expected: &Results, actual: &Results) -> Vec<String> {
    let unfinished = horizon(fleet)..fleet.end + 60 * SECOND;
    let no_samples = Default::default();
    let mut faults = Vec::new();
    for labels in expected.keys().chain(actual.keys()).collect::<BTreeSet<_>>() {
        let [expected, actual] =
            [expected, actual].map(|run| run.get(labels).unwrap_or(&no_samples));
        let is_computed = is_computed(labels);
        let has_intervals =
            labels["__name__"].starts_with("gpu_usage_") || labels.contains_key(OVERFLOW);
        let has_ended =
            |time| actual.range(..time).next_back().is_some_and(|last| last.1.is_none());
        let differs = |time: &&Millis| match (expected.get(time), actual.get(time)) {
            _ if unfinished.contains(time) => false,
            (Some(&Some(a)), Some(&Some(b))) if is_computed => !is_close(a, b),
            (None, Some(Some(_))) if has_intervals => *time % INTERVAL == 0,
            (None, Some(None)) => !has_ended(**time),
            (a, b) => a != b,
        };
        let times: BTreeSet<_> = expected.keys().chain(actual.keys()).filter(differs).collect();
        if let Some(&time) = times.first() {
            let show = |sample: Option<&Option<f64>>| match sample {
                None => "nothing".into(),
                Some(None) => "a marker".into(),
                Some(Some(value)) => value.to_string(),
            };
            faults.push(format!(
                "{} at {time} has {} in place of {} ({} times differ)",
                describe(labels),
                show(actual.get(time)),
                show(expected.get(time)),
                times.len()
            ));
        }
    }
    faults
}

/// Lists the differences in the results that do not depend on the moments of the scrapes: the count of
/// cards and the completeness are equal, and totals differ by one scrape of each card at most.
pub(super) fn compare_totals(fleet: &Fleet, expected: &Results, actual: &Results) -> Vec<String> {
    let [expected_counts, actual_counts] = [expected, actual].map(|run| {
        let mut counts = run.clone();
        let names = ["gpu_up:count", "gpu_up:sum", "gpupipe_aggregate_completeness_ratio"];
        counts.retain(|labels, _| names.contains(&&*labels["__name__"]));
        counts
    });
    let mut faults = compare(fleet, &expected_counts, &actual_counts);
    let mut scrape_seconds = 0.0;
    for target in &fleet.targets {
        if let Content::Node { cards, .. } = &target.content {
            scrape_seconds += (cards.len() as i64 * target.interval / SECOND) as f64;
        }
    }
    let end = horizon(fleet) / MINUTE * MINUTE;
    for (name, tolerance) in [
        ("gpu_usage_seconds_total", 0.001),
        ("gpu_usage_energy_joules_total", scrape_seconds * f64::from(MAX_WATTS)),
        ("gpu_energy_joules:sum_total", scrape_seconds * f64::from(MAX_WATTS)),
        ("requests_total", 0.0),
    ] {
        let [expected, actual] =
            [expected, actual].map(|run| increase(&select(run, name, &[]), -MINUTE, end));
        if (actual - expected).abs() > tolerance {
            faults.push(format!("{name} rises by {actual} in place of {expected}"));
        }
    }
    faults
}
