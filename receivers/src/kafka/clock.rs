//! A partition's event time, or watermark: the time that the partition's slowest sender has
//! reached.
//!
//! After an outage each sender delivers its backlog at its own pace, and the fastest sender must
//! not close the windows of the others. The time follows from the messages and the recorded silences
//! alone, so a replay computes the same times. The time never goes back.

use std::collections::BTreeSet;
use std::time::Duration;

use ahash::HashMap;
use gpupipe_model::Timestamp;
use serde::{Deserialize, Serialize};

/// The furthest that a partition's time may lag behind its newest sample. This bounds the windows
/// that one slow sender keeps open.
pub(super) const MAX_LAG: Duration = Duration::from_secs(3600);
/// The most senders that are tracked in one partition. Further senders are treated as one sender,
/// together with the senders that give no name.
const MAX_SENDERS: usize = 100_000;
/// How often the senders that have timed out are looked for. Looking means walking all senders, which
/// is too slow to do for each message.
const EXPIRY_STEP: Duration = Duration::from_millis(250);

/// The sender and the times of one Kafka message.
#[derive(Clone, Copy)]
pub(super) struct MessageTimes {
    /// A hash of the sender's name, or 0 if the message names no sender.
    pub sender: u64,
    /// When the message was written to Kafka.
    pub written: Timestamp,
    /// The time of the message's newest sample.
    pub newest: Timestamp,
    /// The time up to which the sender has sent everything: no older sample is still to come.
    pub through: Timestamp,
}

#[derive(Deserialize, Serialize)]
struct Sender {
    /// The latest [`MessageTimes::through`] of the sender's messages.
    through: Timestamp,
    /// The partition's [`Clock::active_time`] at the sender's last message.
    last_seen: Duration,
}

/// Tracks the senders of one partition, and derives the partition's time from the slowest sender.
#[derive(Deserialize, Serialize)]
pub(super) struct Clock {
    /// How long a silent sender is waited for, measured in `active_time`.
    pub timeout: Duration,
    time: Timestamp,
    newest: Timestamp,
    last_written: Timestamp,
    /// For how long messages have been written to the partition. A gap between two messages counts
    /// for at most a quarter of the timeout, because the gap may have been an outage.
    active_time: Duration,
    /// The `active_time` at which timed-out senders were last looked for.
    expired_at: Duration,
    /// When the partition was last found to be silent.
    silent_at: Timestamp,
    senders: HashMap<u64, Sender>,
    /// Each sender's `through`, with the sender's id.
    by_through: BTreeSet<(Timestamp, u64)>,
}

impl Clock {
    /// Creates a clock that stays at `time` for the first `timeout`, so that every sender has been
    /// heard from before any window closes.
    pub(super) fn new(time: Timestamp, timeout: Duration) -> Self {
        Self {
            timeout,
            time,
            newest: Timestamp(0),
            last_written: Timestamp(0),
            active_time: Duration::ZERO,
            expired_at: Duration::ZERO,
            silent_at: Timestamp(0),
            senders: HashMap::default(),
            by_through: BTreeSet::new(),
        }
    }

    pub(super) fn time(&self) -> Timestamp {
        self.time
    }

    /// Returns the time of the partition's newest sample so far.
    pub(super) fn newest(&self) -> Timestamp {
        self.newest
    }

    pub(super) fn senders(&self) -> usize {
        self.senders.len()
    }

    /// Returns for how long before `now` the partition had no message, and was not found silent.
    fn gap_before(&self, now: Timestamp) -> Duration {
        let last = self.last_written.max(self.silent_at);
        if last.0 == 0 { Duration::ZERO } else { now.since(last) }
    }

    /// Records one message's times, which may move the partition's time forward. Returns the length
    /// of the outage that the message ends, which is zero if there was none.
    pub(super) fn observe(&mut self, message: MessageTimes) -> Duration {
        let outage = self.gap_before(message.written).saturating_sub(self.timeout);
        if self.last_written.0 > 0 {
            self.active_time += message.written.since(self.last_written).min(self.timeout / 4);
        }
        self.last_written = self.last_written.max(message.written);
        self.newest = self.newest.max(message.newest);
        let has_room =
            self.senders.len() < MAX_SENDERS || self.senders.contains_key(&message.sender);
        let id = if has_room { message.sender } else { 0 };
        let new_sender = Sender { through: message.through, last_seen: self.active_time };
        let sender = self.senders.entry(id).or_insert(new_sender);
        self.by_through.remove(&(sender.through, id));
        sender.through = sender.through.max(message.through);
        sender.last_seen = self.active_time;
        self.by_through.insert((sender.through, id));
        self.advance();
        outage
    }

    /// Forgets the senders that have timed out, and moves the time up to the slowest of the rest.
    fn advance(&mut self) {
        if self.active_time >= self.expired_at + EXPIRY_STEP {
            self.expired_at = self.active_time;
            let has_timed_out = |_: &u64, sender: &mut Sender| {
                self.active_time.saturating_sub(sender.last_seen) >= self.timeout
            };
            for (id, sender) in self.senders.extract_if(has_timed_out) {
                self.by_through.remove(&(sender.through, id));
            }
        }
        // A sender that is already behind the partition's time is left to the processors' `max_wait`,
        // since its clock may be wrong by as much as a year.
        if self.active_time >= self.timeout
            && let Some(&(slowest, _)) = self.by_through.range((self.time, 0)..).next()
        {
            self.time = slowest;
        }
        self.time = self.time.max(self.newest - MAX_LAG);
    }

    /// Returns the length of the outage before a silence that is first noticed `now`. Noticing takes
    /// under two timeouts.
    pub(super) fn outage_before_silence(&self, now: Timestamp) -> Duration {
        self.gap_before(now).saturating_sub(self.timeout * 2)
    }

    /// Records that no sender wrote in the whole timeout before `now`, although Kafka was up.
    pub(super) fn observe_silence(&mut self, now: Timestamp) {
        // Start afresh, so that the first sender to come back waits for the other senders again.
        *self = Self {
            newest: self.newest,
            last_written: self.last_written,
            silent_at: now,
            ..Self::new(self.time.max(now - self.timeout), self.timeout)
        };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(seconds: u64) -> Timestamp {
        Timestamp((100_000 + seconds) * 1_000_000_000)
    }

    /// Has `sender` write its samples up to second `through`, at second `written`. Returns the
    /// partition's time afterwards.
    fn send(clock: &mut Clock, sender: u64, written: u64, through: u64) -> u64 {
        clock.observe(MessageTimes {
            sender,
            written: at(written),
            newest: at(through),
            through: at(through),
        });
        clock.time().since(at(0)).as_secs()
    }

    /// Returns the clock of a partition to which two senders wrote every ten seconds until second
    /// 100.
    fn running() -> Clock {
        let mut clock = Clock::new(at(0), Duration::from_secs(60));
        for time in (10..=100).step_by(10) {
            let expected = if time < 70 { [0, 0] } else { [time - 10, time] };
            assert_eq!([1, 2].map(|sender| send(&mut clock, sender, time, time)), expected);
        }
        clock
    }

    #[test]
    fn after_an_outage_the_clock_waits_for_each_backlog() {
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
    fn a_sender_with_a_wrong_time_neither_hurries_nor_stops_the_clock() {
        let mut clock = running();
        assert_eq!(send(&mut clock, 3, 105, 600), 100);
        assert_eq!(send(&mut clock, 4, 105, 1), 100);
        assert_eq!([1, 2].map(|sender| send(&mut clock, sender, 110, 110)), [100, 110]);
    }

    #[test]
    fn silence_moves_the_clock_forward() {
        let mut clock = running();
        clock.observe_silence(at(200));
        assert_eq!(send(&mut clock, 1, 210, 210), 140);
    }

    #[test]
    fn a_gap_is_an_outage_unless_it_was_found_silent() {
        let message = |time| MessageTimes {
            sender: 1,
            written: at(time),
            newest: at(time),
            through: at(time),
        };
        let mut clock = running();
        assert_eq!(clock.observe(message(150)), Duration::ZERO);
        assert_eq!(clock.observe(message(1150)), Duration::from_secs(940));
        assert_eq!(clock.outage_before_silence(at(1240)), Duration::ZERO);
        assert_eq!(clock.outage_before_silence(at(2150)), Duration::from_secs(880));
        clock.observe_silence(at(2150));
        assert_eq!(clock.observe(message(2160)), Duration::ZERO);
    }
}
