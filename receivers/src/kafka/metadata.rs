//! Reads what Kafka stores beside the payloads: a message's headers and timestamp, a commit's
//! metadata, and the partitions' end offsets.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Duration;

use gpupipe_model::{Batch, Timestamp};
use gpupipe_net::kafka::{SENDER_HEADER, WATERMARK_HEADER};
use rdkafka::consumer::{BaseConsumer, Consumer, ConsumerContext};
use rdkafka::message::Headers;
use rdkafka::topic_partition_list::TopicPartitionListElem;
use rdkafka::{Message, Offset, TopicPartitionList};
use ring::digest::{SHA256, digest};

use super::clock::{MAX_LAG, MessageTimes};
use super::progress::Progress;

/// Runs `read`, and turns a panic into `None`. The `rdkafka` crate panics on a header name or
/// commit metadata that is not UTF-8, and other programs may write either.
pub(super) fn catch_invalid_utf8<T>(read: impl FnOnce() -> Option<T>) -> Option<T> {
    catch_unwind(AssertUnwindSafe(read)).ok()?
}

/// Returns the value of a message's first header that is called `name`.
pub(super) fn header<'a>(message: &'a impl Message, name: &str) -> Option<&'a [u8]> {
    catch_invalid_utf8(|| message.headers()?.iter().find(|header| header.key == name)?.value)
}

/// Parses a header's value as decimal milliseconds since 1970.
fn parse_millis(value: &[u8]) -> Option<Timestamp> {
    Timestamp::from_millis(str::from_utf8(value).ok()?.parse().ok()?)
}

/// Returns a hash of a sender's name that is the same in every process.
fn sender_id(name: &[u8]) -> u64 {
    digest(&SHA256, name).as_ref().first_chunk().map_or(0, |bytes| u64::from_le_bytes(*bytes))
}

/// What a message's headers and timestamp say. None of it has been checked against a clock.
#[derive(Clone, Copy)]
pub(super) struct Envelope {
    sender: u64,
    /// When the message was written. The greatest time if the message does not say.
    pub written: Timestamp,
    through: Option<Timestamp>,
}

impl Envelope {
    pub(super) fn of(message: &impl Message) -> Self {
        let written = message.timestamp().to_millis().filter(|&millis| millis > 0);
        Self {
            sender: header(message, SENDER_HEADER).map_or(0, sender_id),
            written: written.and_then(Timestamp::from_millis).unwrap_or(Timestamp(u64::MAX)),
            through: header(message, WATERMARK_HEADER).and_then(parse_millis),
        }
    }

    /// Returns the sender and the times of the message, whose points are in `batch`. No time is later
    /// than the message's own timestamp, and that timestamp is no later than `latest`.
    pub(super) fn times(self, batch: &Batch, latest: Timestamp) -> MessageTimes {
        let written = self.written.min(latest);
        let newest = batch.iter().map(|point| point.time).max().unwrap_or_default().min(written);
        let through = self.through.map_or(newest, |time| time.min(written));
        MessageTimes { sender: self.sender, written, newest, through }
    }

    /// Returns the latest time to which the message can move a clock, whatever its points.
    pub(super) fn time_bound(self, latest: Timestamp) -> Timestamp {
        let written = self.written.min(latest);
        self.through.map_or(written, |time| time.clamp(written - MAX_LAG, written))
    }
}

/// Returns the progress in a partition's commit, or `None` if gpupipe did not write the commit.
pub(super) fn committed_progress(commit: &TopicPartitionListElem<'_>) -> Option<Progress> {
    catch_invalid_utf8(|| Progress::parse(commit.offset().to_raw()?, commit.metadata()))
}

/// Asks the brokers for the end offset of each of the topic's partitions. Returns `None` unless the
/// leaders of all partitions answer.
pub(super) fn end_offsets(
    client: &BaseConsumer<impl ConsumerContext>,
    topic: &str,
    timeout: Duration,
) -> Option<TopicPartitionList> {
    let metadata = client.fetch_metadata(Some(topic), timeout).ok()?;
    let mut partitions = TopicPartitionList::new();
    for partition in metadata.topics().first()?.partitions() {
        partitions.add_partition_offset(topic, partition.id(), Offset::End).ok()?;
    }
    let ends = client.offsets_for_times(partitions, timeout).ok()?;
    for end in ends.elements() {
        if end.error().is_err() || !matches!(end.offset(), Offset::Offset(_)) {
            return None;
        }
    }
    Some(ends)
}
