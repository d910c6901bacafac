//! A card's energy counter, and whose its next rise is.

use std::time::Duration;

use gpupipe_gpu::catalogue::Field;
use gpupipe_pipeline::model::Timestamp;

use super::accounts::{Accounts, Item, Name};

/// An exporter may serve a reading that is this much older than its sample says.
const CACHED: Duration = Duration::from_secs(60);

#[derive(Default)]
pub(super) struct Energy {
    pub last: Option<f64>,
    /// Of the last reading.
    pub time: Timestamp,
    /// The reading before the last, if the last looked like a reset.
    pub before_reset: Option<f64>,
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
            None => self.weights.push((name.clone(), weight)),
        }
    }

    /// The counter holds the card's lifetime, so taking a small fall for a reset would charge
    /// months of energy to whoever has it now.
    fn rise(&mut self, joules: f64, elapsed: Duration) -> f64 {
        let most = Field::Power.row().valid.end() * (elapsed + CACHED).as_secs_f64();
        let before_reset = self.before_reset.take();
        let Some(last) = self.last.replace(joules) else { return 0.0 };
        match before_reset {
            // That was a bad reading, and no reset.
            Some(before) if joules >= before && joules - last > most => {
                (joules - before - last).max(0.0)
            }
            _ if joules >= last => joules - last,
            _ if joules <= most => {
                self.before_reset = Some(last);
                joules
            }
            // An older reading, from a second source.
            _ if last - joules <= most => {
                self.last = Some(last);
                0.0
            }
            _ => 0.0,
        }
    }

    pub(super) fn read(&mut self, joules: f64, time: Timestamp, accounts: &mut Accounts) {
        let elapsed = time.since(std::mem::replace(&mut self.time, time));
        let had_reading = self.last.is_some();
        let rise = self.rise(joules, elapsed);
        let total: f64 = self.weights.iter().map(|(_, weight)| weight).sum();
        for (name, weight) in self.weights.iter().filter(|_| had_reading && total > 0.0) {
            accounts.add(name, Item::Energy, rise * (weight / total));
        }
        self.is_spent = true;
    }
}
