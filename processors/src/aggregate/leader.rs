//! Chooses which of several senders of one card's metric counts.

use super::input::{Input, Reading};
use super::sample::Sample;

/// Decides whether a reading counts, and makes its input the leader if so. A new leader's increase
/// becomes what it has gained since the old leader's last sample.
///
/// `position` is 0 for a reading of the leader, and counts the standbys from 1. `is_newest` says that
/// no later reading has had its turn.
pub(super) fn choose_leader(
    leader: &mut Input,
    standbys: &mut [Input],
    position: usize,
    is_newest: bool,
    reading: &mut Reading,
) -> bool {
    let Reading { sample, baseline, increase } = reading;
    for standby in standbys.iter_mut() {
        standby.is_live &= standby.interval.usual().is_none() || standby.is_next(sample.time);
    }
    if !sample.has_value() {
        return !leader.is_live && !standbys.iter().any(|standby| standby.is_live);
    }
    if let Some(standby) = position.checked_sub(1).and_then(|index| standbys.get_mut(index)) {
        if let (Some(counter), Some(increase)) = (&mut standby.counter, increase) {
            counter.uncounted += uncounted_part(leader, *baseline, *sample, increase.number);
            increase.number = counter.uncounted;
        }
        let interval = leader.interval.usual().or(standby.interval.usual()).unwrap_or_default();
        let is_due = sample.time > leader.last_time + (interval - interval / 10);
        let leader_goes_on = leader.is_live && (!is_due || leader.can_release());
        if leader_goes_on || !is_newest {
            return false;
        }
        std::mem::swap(leader, standby);
    }
    for counter in standbys.iter_mut().chain([leader]).filter_map(|input| input.counter.as_mut()) {
        counter.uncounted = 0.0;
    }
    true
}

/// The part of a standby's `increase` from `baseline` to `sample` that the leader has not counted.
fn uncounted_part(leader: &Input, baseline: Sample, sample: Sample, increase: f64) -> f64 {
    let Some(counted) = leader.counter.as_ref().map(|counter| &counter.state) else { return 0.0 };
    if baseline.time >= counted.time() {
        increase
    } else if sample.time <= counted.time() {
        0.0
    } else if baseline.time.0 == 0 {
        if leader.is_live { 0.0 } else { increase }
    } else if (baseline.value..=sample.value).contains(&counted.value) {
        // The two senders read the same counter, so the leader's value says what it has counted.
        sample.value - counted.value
    } else {
        let share =
            sample.time.since(counted.time()).div_duration_f64(sample.time.since(baseline.time));
        increase * share
    }
}
