//! The messages of one partition that have been polled, and not yet processed.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use rdkafka::Message;
use rdkafka::message::{Headers, OwnedMessage};

use super::metadata::{Envelope, catch_invalid_utf8};

/// The memory of a waiting message, beside its payload and headers.
const OVERHEAD_BYTES: usize = 256;

/// A message that waits for its turn.
pub(super) struct Waiting {
    pub message: OwnedMessage,
    pub envelope: Envelope,
    pub bytes: usize,
}

/// A partition's waiting messages, in order.
#[derive(Default)]
pub(super) struct Backlog {
    messages: VecDeque<Waiting>,
    bytes: usize,
    /// Since when the first message has been first.
    moved_at: Option<Instant>,
    /// The offset after the last message that was polled, including the parts of snapshots.
    end: i64,
    /// Whether the client has been told to fetch no more of the partition.
    pub is_paused: bool,
}

impl Backlog {
    pub(super) fn end(&self) -> i64 {
        self.end
    }

    pub(super) fn bytes(&self) -> usize {
        self.bytes
    }

    pub(super) fn is_empty(&self) -> bool {
        self.messages.is_empty()
    }

    /// For how long no waiting message has been taken.
    pub(super) fn stalled_for(&self) -> Duration {
        self.moved_at.map(|time| time.elapsed()).unwrap_or_default()
    }

    pub(super) fn first_offset(&self) -> Option<i64> {
        self.messages.front().map(|waiting| waiting.message.offset())
    }

    pub(super) fn envelopes(&self) -> impl Iterator<Item = Envelope> {
        self.messages.iter().map(|waiting| waiting.envelope)
    }

    /// Records that the message at `offset` has been polled.
    pub(super) fn pass(&mut self, offset: i64) {
        self.end = offset.saturating_add(1);
    }

    pub(super) fn push(&mut self, message: OwnedMessage) {
        let header_bytes = catch_invalid_utf8(|| {
            let values = message.headers()?.iter().filter_map(|header| header.value);
            Some(values.map(<[u8]>::len).sum::<usize>())
        });
        let payload_bytes = message.payload().map_or(0, <[u8]>::len);
        let bytes = OVERHEAD_BYTES + payload_bytes + header_bytes.unwrap_or_default();
        self.bytes += bytes;
        self.moved_at.get_or_insert_with(Instant::now);
        self.messages.push_back(Waiting { envelope: Envelope::of(&message), message, bytes });
    }

    /// Takes the first message, if it lies before `offset`.
    pub(super) fn pop_before(&mut self, offset: i64) -> Option<Waiting> {
        let waiting = self.messages.pop_front_if(|waiting| waiting.message.offset() < offset)?;
        self.bytes -= waiting.bytes;
        self.moved_at = if self.messages.is_empty() { None } else { Some(Instant::now()) };
        Some(waiting)
    }
}
