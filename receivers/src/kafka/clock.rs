//! A partition's time: that of its slowest sender.
//!
//! After an outage each sender delivers its backlog in its own time, and the first must not close the
//! windows of the others. While messages come, the time follows from them alone, so a replay has the
//! same. It never goes back.

use std::time::Duration;

use ahash::HashMap;
use gpupipe_model::Timestamp;

/// Bounds the windows that one slow sender keeps open.
pub(super) const MAX_LAG: Duration = Duration::from_secs(3600);
/// Further ones count as one, with those that do not say who they are.
const MAX_SENDERS: usize = 100_000;
/// The senders are walked when either time has moved by this much.
const STEP_MILLIS: u64 = 250;

/// What one message says about time.
#[derive(Clone, Copy)]
pub(super) struct Stamp {
    /// 0 if it does not say.
    pub sender: u64,
    /// When it was written.
    pub written: Timestamp,
    /// Its newest sample.
    pub newest: Timestamp,
    /// Its sender has nothing older to come.
    pub through: Timestamp,
}

struct Sender {
    through: Timestamp,
    /// The activity at its last message.
    heard: Duration,
}

pub(super) struct Clock {
    timeout: Duration,
    time: Timestamp,
    newest: Timestamp,
    written: Timestamp,
    /// How long messages have been written for. A gap counts for little: it may have been an outage.
    activity: Duration,
    senders: HashMap<u64, Sender>,
}

impl Clock {
    /// It stays at `time` for the first `timeout`, in which every sender has had its say.
    pub(super) fn new(time: Timestamp, timeout: Duration) -> Self {
        let (newest, written, activity, senders) = Default::default();
        Self { timeout, time, newest, written, activity, senders }
    }

    pub(super) fn time(&self) -> Timestamp {
        self.time
    }

    /// The time of the newest sample so far.
    pub(super) fn newest(&self) -> Timestamp {
        self.newest
    }

    pub(super) fn senders(&self) -> usize {
        self.senders.len()
    }

    pub(super) fn note(&mut self, stamp: Stamp) {
        let steps = |own: &Self| [own.newest, own.written].map(|time| time.millis() / STEP_MILLIS);
        let before = steps(self);
        if self.written.0 > 0 {
            self.activity += stamp.written.since(self.written).min(self.timeout / 4);
        }
        self.written = self.written.max(stamp.written);
        self.newest = self.newest.max(stamp.newest);
        let has_room = self.senders.len() < MAX_SENDERS || self.senders.contains_key(&stamp.sender);
        let fresh = Sender { through: stamp.through, heard: self.activity };
        let sender = self.senders.entry(if has_room { stamp.sender } else { 0 }).or_insert(fresh);
        (sender.through, sender.heard) = (sender.through.max(stamp.through), self.activity);
        if steps(self) != before {
            self.advance();
        }
    }

    pub(super) fn advance(&mut self) {
        self.senders.retain(|_, sender| self.activity - sender.heard < self.timeout);
        // One that is behind already has nothing to wait for: its clock may be wrong by a year.
        let slowest =
            self.senders.values().map(|own| own.through).filter(|&own| own >= self.time).min();
        let slowest = slowest.filter(|_| self.activity >= self.timeout);
        self.time = slowest.unwrap_or(self.time).max(self.newest - MAX_LAG);
    }

    /// Notes that nobody has written for a whole timeout, although they could have, until `now`.
    pub(super) fn note_silence(&mut self, now: Timestamp) {
        self.time = self.time.max(now - self.timeout);
        // Whoever comes back first must wait for the others again.
        (self.activity, self.senders) = Default::default();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(seconds: u64) -> Timestamp {
        Timestamp((100_000 + seconds) * 1_000_000_000)
    }

    /// The time after `sender` has written, at `written`, its samples up to `through`.
    fn send(clock: &mut Clock, sender: u64, written: u64, through: u64) -> u64 {
        clock.note(Stamp {
            sender,
            written: at(written),
            newest: at(through),
            through: at(through),
        });
        clock.advance();
        clock.time().since(at(0)).as_secs()
    }

    /// Two senders have written every ten seconds until second 100.
    fn running() -> Clock {
        let mut clock = Clock::new(at(0), Duration::from_secs(60));
        for time in (10..=100).step_by(10) {
            let expected = if time < 70 { [0, 0] } else { [time - 10, time] };
            assert_eq!([1, 2].map(|sender| send(&mut clock, sender, time, time)), expected);
        }
        clock
    }

    #[test]
    fn after_an_outage_it_waits_for_each_backlog() {
        let mut clock = running();
        assert_eq!(send(&mut clock, 1, 900, 900), 100);
        assert_eq!(send(&mut clock, 1, 930, 930), 100);
        assert_eq!(send(&mut clock, 2, 935, 500), 500);
        assert_eq!(send(&mut clock, 2, 936, 935), 930);
    }

    #[test]
    fn a_silent_sender_is_waited_for_only_so_long() {
        let mut clock = running();
        let times: Vec<_> =
            (110..=170).step_by(10).map(|time| send(&mut clock, 1, time, time)).collect();
        assert_eq!(times, [100, 100, 100, 100, 100, 160, 170]);
    }

    #[test]
    fn a_wrong_clock_neither_hurries_nor_stops_it() {
        let mut clock = running();
        assert_eq!(send(&mut clock, 3, 105, 600), 100);
        assert_eq!(send(&mut clock, 4, 105, 1), 100);
        assert_eq!([1, 2].map(|sender| send(&mut clock, sender, 110, 110)), [100, 110]);
    }

    #[test]
    fn silence_moves_it_on() {
        let mut clock = running();
        clock.note_silence(at(200));
        assert_eq!(send(&mut clock, 1, 210, 210), 140);
    }
}
