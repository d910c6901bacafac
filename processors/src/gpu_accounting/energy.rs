//! Turns a card's energy counter into each account's joules.
//!
//! The counter holds the card's lifetime, so one bad reading taken at its word would charge months
//! of energy to whoever has the card. Three rules guard against that:
//! - No increase counts that the card could not have drawn.
//! - When several sources report the counter, the one that is furthest ahead leads. A lower value
//!   from another source is an older reading, and never a reset.
//! - A counter that is missing, dead at 0 or stuck gives way to power × time.

use std::time::Duration;

use gpupipe_gpu::catalogue::Field;
use gpupipe_model::Timestamp;
use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use super::accounts::Accounts;
use super::progress::AccountId;
use super::total::TimeRange;
use super::usage::Usage;

/// How much older than its sample's timestamp a reading may be, because the exporter caches it.
const MAX_CACHE_AGE: Duration = Duration::from_secs(60);

/// How long a counter may stand still on a card that draws power before it is taken to be stuck.
const STUCK_AFTER: Duration = Duration::from_secs(90);

/// The most sources of the energy counter that are remembered for one card. Past this limit, the
/// source that has been silent longest is forgotten.
const MAX_SOURCES: usize = 8;

/// The id that stands for an unknown series of the energy counter. It is given to readings that are
/// read from a checkpoint of version 1, which does not record their series.
pub(super) const UNKNOWN_SOURCE: u32 = 0;

/// A value of a card's energy counter, and when that value was first read.
#[derive(Clone, Copy, Default, Deserialize, Serialize)]
pub(super) struct CounterValue {
    pub joules: f64,
    pub time: Timestamp,
}

/// How much of a card one account has held since the card's energy counter last moved.
#[derive(Deserialize, Serialize)]
pub(super) struct Weight {
    pub account: AccountId,
    /// From the first to the last moment at which the account held a share.
    pub range: TimeRange,
    /// The account's share of the card × seconds.
    pub seconds: f64,
    /// The part of `seconds` in which the card's power was known, and the joules that power × time
    /// gives for that part.
    pub metered_seconds: f64,
    pub metered_joules: f64,
}

/// One series that reports a card's energy counter.
#[derive(Deserialize, Serialize)]
struct Source {
    id: u32,
    /// The time of the source's first reading.
    first: Timestamp,
    /// Whether energy has been counted from this series before. If so, its values can be compared
    /// with the value up to which the card's energy has been counted.
    has_led: bool,
    /// The source's newest reading.
    last: CounterValue,
    /// Whether this series has appeared, or its value has fallen, since the last reading of the
    /// series from which the card's energy is counted.
    may_have_reset: bool,
}

/// What a reading of the energy counter shows about the source that gave it.
struct SourceChange {
    /// The source is new, or its value has changed.
    has_moved: bool,
    /// Whether this series may show a reset of the energy counter that the series from which energy
    /// is counted has not shown yet.
    may_have_reset: bool,
    /// The mean power since the source's previous reading, if its value has risen since.
    watts: Option<f64>,
}

/// The state that turns one card's energy counter, or its power, into joules for accounts.
#[derive(Default, Deserialize, Serialize)]
pub(super) struct Energy {
    /// The value up to which energy has been counted. `None` while power × time is used.
    pub last: Option<CounterValue>,
    /// The energy counter's value just before it jumped or was reset, kept in case that was one bad
    /// reading. It is cleared at the next ordinary increase.
    pub before_jump: Option<CounterValue>,
    /// How long each account has held the card. The energy counter's next increase is split between
    /// the accounts in proportion to these times.
    pub weights: Vec<Weight>,
    /// Whether the accounts' times in `weights` have already been used to split an increase of the
    /// energy counter. They are then kept only to split a reading that comes late.
    pub is_spent: bool,
    sources: SmallVec<[Source; 1]>,
    /// The id of the leader: of the series that report the card's energy counter, the one from
    /// which energy is counted.
    leader: Option<u32>,
    /// The time of the reading at which counting from the energy counter began or resumed.
    baseline_at: Timestamp,
    /// When the counter was last reset.
    reset_at: Timestamp,
    /// Whether the newest reading shows that the energy counter has stood still for
    /// [`STUCK_AFTER`]. Only the series from which energy is counted decides this.
    is_stuck: bool,
}

/// The most energy that any card can draw in `span`.
fn max_joules(span: Duration) -> f64 {
    Field::Power.row().valid.end() * span.as_secs_f64()
}

/// The increase from `earlier` to `reading`, if a card could have drawn that much.
fn plausible_increase(earlier: CounterValue, reading: CounterValue) -> Option<f64> {
    let increase = reading.joules - earlier.joules;
    let limit = max_joules(reading.time.since(earlier.time) + MAX_CACHE_AGE);
    (0.0..=limit).contains(&increase).then_some(increase)
}

impl Energy {
    /// Records that `account` has held the card for `seconds` of `range`, which are weighted by its
    /// share. Without a working energy counter, the account is charged at once by `watts`.
    pub(super) fn add_time(
        &mut self,
        account: AccountId,
        seconds: f64,
        range: TimeRange,
        watts: Option<f64>,
        accounts: &mut Accounts,
    ) {
        if std::mem::take(&mut self.is_spent) {
            self.weights.clear();
        }
        if self.last.is_none() {
            if let Some(watts) = watts {
                accounts.add(account, Usage::Energy, watts * seconds, range);
            }
            return;
        }
        let known = self.weights.iter().position(|weight| weight.account == account);
        let position = known.unwrap_or_else(|| {
            self.weights.push(Weight {
                account,
                range,
                seconds: 0.0,
                metered_seconds: 0.0,
                metered_joules: 0.0,
            });
            self.weights.len() - 1
        });
        let weight = &mut self.weights[position];
        weight.range.end = range.end;
        weight.seconds += seconds;
        if let Some(watts) = watts {
            weight.metered_seconds += seconds;
            weight.metered_joules += watts * seconds;
        }
    }

    /// Takes a reading of the energy counter from the series `source`, and charges the increase to
    /// the accounts. Returns false if the reading is implausible.
    pub(super) fn read(
        &mut self,
        source: u32,
        reading: CounterValue,
        accounts: &mut Accounts,
    ) -> bool {
        let SourceChange { has_moved, may_have_reset, watts } = self.record_source(source, reading);
        let new_leader = if source == UNKNOWN_SOURCE { None } else { Some(source) };
        let Some(mut last) = self.last else {
            if has_moved {
                self.baseline_at = reading.time;
                self.last = Some(reading);
                self.leader = new_leader;
            }
            return true;
        };
        let is_leader = self.leader.is_none_or(|leader| leader == source);
        if !is_leader && !self.can_take_lead(last, reading) {
            return true;
        }
        if !is_leader
            && reading.joules < last.joules
            && !may_have_reset
            && let Some(watts) = watts
        {
            // The leader has fallen silent, and this series counts from a later moment. Counting
            // goes on from the value that this series had when the leader last moved.
            last.joules = reading.joules - watts * reading.time.since(last.time).as_secs_f64();
        }
        let mut limit = f64::INFINITY;
        if !is_leader && reading.joules > last.joules && self.may_be_offset(source, reading.time) {
            // Counting is about to switch to a series with a higher value, and the difference may
            // not be real energy. The charge is limited by the power that this series shows, which
            // is known only once the series has risen between two readings.
            let Some(watts) = watts else { return true };
            if self.has_overlapped_leader(source, reading.time) {
                limit = watts * reading.time.since(last.time).as_secs_f64();
            }
        }
        self.leader = new_leader;
        for known in &mut self.sources {
            known.may_have_reset = false;
            known.has_led |= known.id == source;
        }
        if reading.joules == last.joules {
            // An energy counter that has never left 0 does not work, so it counts as stuck at once,
            // without the usual wait.
            let is_dead = reading.joules == 0.0 && self.before_jump.is_none();
            self.is_stuck = is_dead || reading.time.since(last.time) >= STUCK_AFTER;
            return true;
        }
        self.is_stuck = false;
        let Some(increase) = self.increase(last, reading, may_have_reset) else { return false };
        if self.last.is_some_and(|current| current.joules == last.joules) {
            // The reading was an older value, so the counter has not moved. The accounts' times are
            // kept, to split the counter's next real increase.
            return true;
        }
        let mut increase = increase.min(limit);
        // The energy counter may pause too briefly to count as stuck, and then resume without
        // making up for the pause. If its increase is under half of power × time, power × time is
        // charged instead.
        let metered: f64 = self.weights.iter().map(|weight| weight.metered_joules).sum();
        let has_paused = reading.time.since(last.time) > MAX_CACHE_AGE && !self.is_spent;
        if has_paused && increase < metered / 2.0 {
            increase = metered;
        }
        let total: f64 = self.weights.iter().map(|weight| weight.seconds).sum();
        if total > 0.0 {
            for weight in &self.weights {
                let joules = increase * (weight.seconds / total);
                accounts.add(weight.account, Usage::Energy, joules, weight.range);
            }
        }
        self.is_spent = true;
        true
    }

    /// Remembers a source's newest reading, and compares it with the source's previous reading.
    fn record_source(&mut self, id: u32, reading: CounterValue) -> SourceChange {
        if let Some(source) = self.sources.iter_mut().find(|source| source.id == id) {
            let previous = std::mem::replace(&mut source.last, reading);
            source.may_have_reset |= reading.joules < previous.joules;
            let has_moved = reading.joules != previous.joules;
            let seconds = reading.time.since(previous.time).as_secs_f64();
            let has_risen = reading.joules > previous.joules && seconds > 0.0;
            let watts = has_risen.then(|| (reading.joules - previous.joules) / seconds);
            return SourceChange { has_moved, may_have_reset: source.may_have_reset, watts };
        }
        if self.sources.len() == MAX_SOURCES {
            self.sources.sort_by_key(|source| source.last.time);
            self.sources.remove(0);
        }
        self.sources.push(Source {
            id,
            first: reading.time,
            has_led: false,
            last: reading,
            may_have_reset: true,
        });
        SourceChange { has_moved: true, may_have_reset: true, watts: None }
    }

    fn source(&self, id: u32) -> Option<&Source> {
        self.sources.iter().find(|source| source.id == id)
    }

    /// The series from which the card's energy is counted. `None` if there is none, or if it has
    /// fallen silent by `time`.
    fn live_leader(&self, time: Timestamp) -> Option<&Source> {
        self.source(self.leader?).filter(|leader| time.since(leader.last.time) <= MAX_CACHE_AGE)
    }

    /// Whether the series `id` may read higher than the leader (the series from which energy is
    /// counted) by an amount that must not be charged. The leader may have lagged from the start,
    /// or the two series may count from different moments.
    fn may_be_offset(&self, id: u32, time: Timestamp) -> bool {
        self.live_leader(time).is_some() && self.source(id).is_some_and(|source| !source.has_led)
    }

    /// Whether the series `id` reports at the same time as the leader (the series from which energy
    /// is counted), and so is not just the leader under new labels. Soon after counting begins this
    /// is assumed, because a slow leader may not have reported again yet.
    fn has_overlapped_leader(&self, id: u32, time: Timestamp) -> bool {
        let (Some(leader), Some(source)) = (self.live_leader(time), self.source(id)) else {
            return false;
        };
        leader.last.time >= source.first || time.since(self.baseline_at) <= 2 * MAX_CACHE_AGE
    }

    /// Whether the card's energy is to be counted from the series that gave `reading`, in place of
    /// the series that has been used so far.
    fn can_take_lead(&self, last: CounterValue, reading: CounterValue) -> bool {
        if self.live_leader(reading.time).is_none() {
            return true;
        }
        // Just after a reset of the energy counter, a higher value from another series is ignored,
        // because it was cached before the reset.
        reading.joules > last.joules && reading.time.since(self.reset_at) > MAX_CACHE_AGE
    }

    /// Advances the counter from `last` to a different value, and returns the energy that was drawn
    /// in between. `None` if the new value cannot follow from `last`.
    fn increase(
        &mut self,
        last: CounterValue,
        reading: CounterValue,
        may_have_reset: bool,
    ) -> Option<f64> {
        self.last = Some(reading);
        let direct = plausible_increase(last, reading);
        if let Some(before) = self.before_jump
            && (direct.is_none() || last.joules < before.joules)
            && let Some(increase) = plausible_increase(before, reading)
        {
            // The energy counter is back in line with its value before it jumped, so the jump was a
            // bad reading. If that reading was mistaken for a reset, its value has already been
            // charged, and is subtracted here.
            self.before_jump = None;
            let counted = if last.joules < before.joules { last.joules } else { 0.0 };
            let is_counted = counted <= max_joules(last.time.since(before.time) + MAX_CACHE_AGE);
            return Some(if is_counted { (increase - counted).max(0.0) } else { increase });
        }
        if direct.is_some() {
            self.before_jump = None;
            return direct;
        }
        let elapsed = reading.time.since(last.time);
        // Soon after the last reading, a slight fall is more likely an older value than a reset.
        let is_clear_fall = reading.joules < last.joules / 2.0
            || reading.joules < last.joules && elapsed > MAX_CACHE_AGE;
        let limit = max_joules(elapsed + MAX_CACHE_AGE);
        if may_have_reset && is_clear_fall && reading.joules <= limit {
            self.before_jump.get_or_insert(last);
            self.reset_at = reading.time;
            Some(reading.joules)
        } else if (0.0..=limit).contains(&(last.joules - reading.joules)) {
            // The lower value is an older reading, so the counter stays where it was.
            self.last = Some(last);
            self.is_stuck = elapsed >= STUCK_AFTER;
            Some(0.0)
        } else {
            self.before_jump.get_or_insert(last);
            None
        }
    }

    /// The start of the time whose energy waits for the counter's next increase. `None` if there is
    /// no such time, or if the counter is stuck.
    pub(super) fn uncharged_since(&self) -> Option<Timestamp> {
        let first = self.weights.first().filter(|_| !self.is_spent && !self.is_stuck)?;
        Some(first.range.start)
    }

    /// Whether the counter is reported, but has not moved for [`STUCK_AFTER`].
    pub(super) fn is_stuck(&self) -> bool {
        self.is_stuck
    }

    /// Stops using the energy counter until it moves again. The time since the counter last moved
    /// is charged by the power that was read during that time, and by `watts` where no power was
    /// read.
    pub(super) fn fall_back_to_power(&mut self, watts: Option<f64>, accounts: &mut Accounts) {
        self.last = None;
        self.before_jump = None;
        self.leader = None;
        self.is_stuck = false;
        let is_spent = std::mem::take(&mut self.is_spent);
        for weight in self.weights.drain(..) {
            if !is_spent && (watts.is_some() || weight.metered_seconds > 0.0) {
                let unmetered = (weight.seconds - weight.metered_seconds) * watts.unwrap_or(0.0);
                let joules = weight.metered_joules + unmetered;
                accounts.add(weight.account, Usage::Energy, joules, weight.range);
            }
        }
    }
}
