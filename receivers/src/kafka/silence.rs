//! Tells a partition whose senders are silent from one that they cannot reach.

use std::time::{Duration, Instant};

use gpupipe_model::Timestamp;

use super::progress::Senders;

/// Follows the look-ups of one partition's end offset.
pub(super) struct Silence {
    sender_timeout: Duration,
    /// When the partition last had a sender's message, or a look-up.
    last_contact: Instant,
    /// Since when every look-up has been answered, and no sender has written.
    since: Option<Instant>,
    /// Whether this silence has been [taken](Self::take) before.
    is_known: bool,
    /// The wall-clock time up to which the silence is confirmed, until that is taken.
    confirmed_at: Option<Timestamp>,
}

impl Silence {
    pub(super) fn new(sender_timeout: Duration) -> Self {
        let last_contact = Instant::now();
        Self { sender_timeout, last_contact, since: None, is_known: false, confirmed_at: None }
    }

    /// Records that a sender's message has arrived.
    pub(super) fn end(&mut self) {
        *self = Self::new(self.sender_timeout);
    }

    /// Whether it is time to ask the broker if there really are no messages.
    pub(super) fn wants_look_up(&self) -> bool {
        self.last_contact.elapsed() >= self.sender_timeout / 4
    }

    /// Takes the result of a look-up: whether the partition has been read to its end, or `None` if
    /// the broker did not answer.
    pub(super) fn observe(&mut self, is_read: Option<bool>) {
        // Two look-ups show that senders were silent only if they are close together. In a longer
        // gap, Kafka might have been down.
        if is_read.is_none() || self.last_contact.elapsed() >= self.sender_timeout * 3 / 4 {
            self.end();
        }
        self.last_contact = Instant::now();
        if is_read == Some(true)
            && self.since.get_or_insert(self.last_contact).elapsed() >= self.sender_timeout
        {
            self.confirmed_at = Some(Timestamp::now());
        }
    }

    /// Returns the silence that has been confirmed since the last call, and the time of that.
    pub(super) fn take(&mut self) -> Option<(Senders, Timestamp)> {
        let time = self.confirmed_at.take()?;
        let was_known = std::mem::replace(&mut self.is_known, true);
        Some((if was_known { Senders::StillSilent } else { Senders::Silent }, time))
    }
}
