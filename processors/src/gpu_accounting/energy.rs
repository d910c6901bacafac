//! A card's energy counter, and whose its next rise is.
//!
//! The counter holds the card's lifetime, so one bad reading taken at its word would charge months
//! of energy to whoever has the card. No rise counts that the card could not have drawn.

use std::time::Duration;

use gpupipe_gpu::catalogue::Field;
use gpupipe_model::Timestamp;

use super::accounts::{Accounts, Item, Name};

/// An exporter may serve a reading that is this much older than its sample says.
const CACHED: Duration = Duration::from_secs(60);

/// A value of the counter, and when it was first read.
pub(super) type Mark = (f64, Timestamp);

#[derive(Default)]
pub(super) struct Energy {
    pub last: Option<Mark>,
    /// Where it was before a jump that no ordinary rise has followed yet.
    pub before_jump: Option<Mark>,
    /// Each account's share of the card × seconds, since the last reading.
    pub weights: Vec<(Name, f64)>,
    /// The weights are those up to the last reading, kept for one that comes late.
    pub is_spent: bool,
}

impl Energy {
    pub(super) fn weigh(&mut self, name: &Name, weight: f64) {
        if std::mem::take(&mut self.is_spent) {
            self.weights.clear();
        }
        match self.weights.iter_mut().find(|(known, _)| known == name) {
            Some((_, sum)) => *sum += weight,
            None if self.last.is_some() => self.weights.push((name.clone(), weight)),
            None => {}
        }
    }

    /// `None` for a reading that cannot follow from the last.
    fn rise(&mut self, last: Mark, joules: f64, time: Timestamp) -> Option<f64> {
        let drawn = |span: Duration| Field::Power.row().valid.end() * span.as_secs_f64();
        let most = |since| drawn(time.since(since) + CACHED);
        let rise = |(from, since): Mark| {
            Some(joules - from).filter(|rise| (0.0..=most(since)).contains(rise))
        };
        // While the counter is small, a slight fall may also be an older reading, so it gets no slack.
        let slack = if joules < last.0 / 2.0 { CACHED } else { Duration::ZERO };
        let is_reset = joules < last.0 && joules <= drawn(time.since(last.1) + slack);
        if joules == last.0 {
            return Some(0.0);
        }
        self.last = Some((joules, time));
        if let Some(rise) = rise(last) {
            self.before_jump = None;
            Some(rise)
        } else if let Some(rise) = self.before_jump.and_then(rise) {
            // The jump was a bad reading. If it passed for a reset, that much has been counted.
            self.before_jump = None;
            Some(if last.0 < rise { rise - last.0 } else { rise })
        } else if is_reset {
            self.before_jump.get_or_insert(last);
            Some(joules)
        } else if (0.0..=most(last.1)).contains(&(last.0 - joules)) {
            // An older reading, from a second source.
            self.last = Some(last);
            Some(0.0)
        } else {
            self.before_jump.get_or_insert(last);
            None
        }
    }

    /// False if the reading was not believed.
    pub(super) fn read(&mut self, joules: f64, time: Timestamp, accounts: &mut Accounts) -> bool {
        let Some(last) = self.last else {
            self.last = Some((joules, time));
            return true;
        };
        let Some(rise) = self.rise(last, joules, time) else { return false };
        let total: f64 = self.weights.iter().map(|(_, weight)| weight).sum();
        for (name, weight) in self.weights.iter().filter(|_| total > 0.0) {
            accounts.add(name, Item::Energy, rise * (weight / total));
        }
        self.is_spent = true;
        true
    }

    /// The counter has stopped coming. The time since its last reading is counted at `watts`.
    pub(super) fn abandon(&mut self, watts: Option<f64>, accounts: &mut Accounts) {
        let Self { weights, is_spent, .. } = std::mem::take(self);
        for ((name, weight), watts) in
            weights.iter().filter(|_| !is_spent).zip(watts.into_iter().cycle())
        {
            accounts.add(name, Item::Energy, watts * weight);
        }
    }
}
