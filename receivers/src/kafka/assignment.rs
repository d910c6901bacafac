//! The partitions that this member reads: passing their messages to the readers, applying
//! backpressure, and committing what is promised and what the exporters have delivered.

use std::cell::LazyCell;
use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use futures_util::FutureExt;
use gpupipe_model::Timestamp;
use gpupipe_net::kafka::ErrorReporter;
use gpupipe_pipeline::component::Receipt;
use gpupipe_pipeline::engine::Appender;
use gpupipe_pipeline::metrics::{Counter, Gauge, Meter};
use gpupipe_pipeline::throttle::Throttle;
use gpupipe_wire::{DecodeError, otlp};
use rdkafka::consumer::{BaseConsumer, CommitMode, Consumer, ConsumerContext};
use rdkafka::error::KafkaResult;
use rdkafka::message::OwnedMessage;
use rdkafka::{Message, Offset, TopicPartitionList};

use super::backlog::Waiting;
use super::clock::Clock;
use super::context::Context;
use super::driver::Driver;
use super::metadata::{committed_progress, end_offsets};
use super::progress::Position;
use super::reader::{Reader, start_offset};
use super::settings::{Settings, Start};
use crate::ingest::Ingest;

/// How often a member that is waiting for its exporters checks on them.
pub(super) const DELIVERY_CHECK_INTERVAL: Duration = Duration::from_millis(10);
/// The time between two commits. They come sooner while the backlog is full.
const COMMIT_INTERVAL: Duration = Duration::from_millis(250);
/// How often quiet partitions are looked for, and the wait after a failed commit.
const CHECK_INTERVAL: Duration = Duration::from_secs(1);
/// The bytes of waiting messages at which polling stops, not counting those of paused partitions.
const MAX_BACKLOG_BYTES: usize = 4 << 20;
/// How long messages may wait before their partitions are paused. Pausing throws away what the
/// client has fetched, so it is not worth doing for a short wait.
const PAUSE_AFTER: Duration = Duration::from_secs(2);
/// How long a revoked partition waits for its output to be delivered, before its last commit.
const REVOKE_TIMEOUT: Duration = Duration::from_millis(1500);
/// The longest wait for the group's committed offsets.
const OFFSET_FETCH_TIMEOUT: Duration = Duration::from_secs(10);

struct Metrics {
    partitions: Gauge,
    senders: Gauge,
    lag: Gauge,
    invalid_messages: Counter,
}

impl Metrics {
    fn new(meter: &Meter) -> Self {
        let gauge = |name, help| meter.gauge(name, help, &[]);
        Self {
            partitions: gauge("gpupipe_kafka_partitions", "Partitions that this member reads."),
            senders: gauge(
                "gpupipe_kafka_senders",
                "Senders that the partitions' windows wait for.",
            ),
            lag: gauge(
                "gpupipe_kafka_lag_seconds",
                "How far the slowest sender's time is behind the present.",
            ),
            invalid_messages: meter.counter(
                "gpupipe_kafka_invalid_messages_total",
                "Messages that were skipped, as no OTLP or too large.",
                &[],
            ),
        }
    }
}

/// Output that the exporters have been given, and have yet to deliver.
struct PendingDelivery {
    /// How far each partition had been processed when the exporters were asked to confirm delivery.
    positions: BTreeMap<i32, Position>,
    receipt: Receipt,
}

/// The partitions that the consumer group has given to this member, with a reader for each.
pub(super) struct Assignment {
    context: Context,
    ingest: Ingest,
    readers: BTreeMap<i32, Reader>,
    pending_delivery: Option<PendingDelivery>,
    last_commit_attempt: Instant,
    last_check: Instant,
    has_commit_failed: bool,
    /// Whether this member must leave the consumer group and join it again, because it cannot go on
    /// reading some partition from its current position.
    pub must_rejoin: bool,
    invalid_log: Throttle,
    metrics: Metrics,
}

impl Assignment {
    pub(super) fn new(settings: Settings, appender: Appender, errors: ErrorReporter) -> Self {
        Self {
            metrics: Metrics::new(appender.meter()),
            ingest: Ingest::new(appender.clone()),
            context: Context::new(settings, appender, errors),
            readers: BTreeMap::new(),
            pending_delivery: None,
            last_commit_attempt: Instant::now(),
            last_check: Instant::now(),
            has_commit_failed: false,
            must_rejoin: false,
            invalid_log: Throttle::default(),
        }
    }

    /// Creates a reader for each partition in `list`, and writes into `list` the offset at which
    /// each partition begins.
    pub(super) fn add_partitions(
        &mut self,
        client: &BaseConsumer<impl ConsumerContext>,
        list: &mut TopicPartitionList,
    ) -> Result<(), String> {
        if list.count() == 0 {
            return Ok(());
        }
        let Settings { topic, start, .. } = &self.context.settings;
        let explain = |error| format!("cannot read the group's offsets: {error}");
        let commits =
            client.committed_offsets(list.clone(), OFFSET_FETCH_TIMEOUT).map_err(explain)?;
        let mut added = Vec::new();
        for commit in commits.elements() {
            commit.error().map_err(explain)?;
            let partition = commit.partition();
            let inherited = committed_progress(&commit);
            let offset = match (&inherited, commit.offset(), start) {
                (Some(progress), ..) => Offset::Offset(start_offset(progress)),
                (None, committed @ Offset::Offset(_), _) => committed,
                (None, _, Start::Earliest) => Offset::Beginning,
                (None, _, Start::Latest) => Offset::End,
            };
            list.set_partition_offset(topic, partition, offset).map_err(explain)?;
            let replayed =
                inherited.as_ref().map_or(0, |last| last.delivered.offset - start_offset(last));
            self.readers.insert(partition, Reader::new(partition, inherited, &self.context)?);
            added.push(format!("{partition} (replaying {replayed} messages)"));
        }
        let added = added.join(", ");
        tracing::info!(parent: self.ingest.span(), "reading `{topic}`, partitions {added}");
        Ok(())
    }

    /// Drops the readers of revoked `partitions`, after committing what can be delivered soon.
    pub(super) fn remove_partitions(
        &mut self,
        client: &BaseConsumer<impl ConsumerContext>,
        partitions: &[i32],
    ) {
        if !client.assignment_lost() {
            let deadline = Instant::now() + REVOKE_TIMEOUT;
            self.track_delivery();
            while !self.poll_delivery() && Instant::now() < deadline {
                std::thread::sleep(DELIVERY_CHECK_INTERVAL);
            }
            if let Err(error) = self.commit(client) {
                self.context.errors.add(format_args!("cannot commit: {error}"));
            }
        }
        self.readers.retain(|partition, _| !partitions.contains(partition));
        if let Some(pending) = &mut self.pending_delivery {
            pending.positions.retain(|partition, _| !partitions.contains(partition));
        }
        self.update_gauges();
        let topic = &self.context.settings.topic;
        tracing::info!(parent: self.ingest.span(), "leaving `{topic}`, partitions {partitions:?}");
    }

    /// Whether so many messages are waiting that the client must not be polled.
    pub(super) fn is_full(&self) -> bool {
        let backlogs = self.readers.values().map(|reader| &reader.backlog);
        let bytes = backlogs.filter(|backlog| !backlog.is_paused).map(|backlog| backlog.bytes());
        bytes.sum::<usize>() >= MAX_BACKLOG_BYTES
    }

    /// Adds a polled message to its partition's backlog, from which [`step`](Self::step) takes it.
    pub(super) fn enqueue(&mut self, message: OwnedMessage) {
        if let Some(reader) = self.readers.get_mut(&message.partition())
            && let Err(cause) = reader.enqueue(message)
        {
            self.context.errors.add(cause);
            self.must_rejoin = true;
        }
    }

    /// Does the work that follows each poll of Kafka. When a commit is due, it promises the waiting
    /// messages, and then processes them while there is room.
    pub(super) fn step(
        &mut self,
        client: &BaseConsumer<impl ConsumerContext>,
    ) -> Result<(), String> {
        let interval = if self.has_commit_failed { CHECK_INTERVAL } else { COMMIT_INTERVAL };
        let is_commit_due = self.last_commit_attempt.elapsed() >= interval
            || self.is_full() && !self.has_commit_failed;
        if self.must_rejoin || !is_commit_due && !self.is_full() {
            return Ok(());
        }
        let has_room = self.process_promised();
        self.advance_readers().inspect_err(|_| self.must_rejoin = true)?;
        let sender_timeout = self.context.settings.sender_timeout;
        if self.last_check.elapsed() >= CHECK_INTERVAL.min(sender_timeout / 8) {
            self.last_check = Instant::now();
            self.check_quiet_partitions(client);
        }
        let mut committed = Ok(());
        if is_commit_due {
            self.last_commit_attempt = Instant::now();
            if has_room {
                self.readers.values_mut().for_each(Reader::promise);
            }
            let is_delivered = self.poll_delivery();
            committed = self.commit(client);
            self.has_commit_failed = committed.is_err();
            self.process_promised();
            if is_delivered {
                self.track_delivery();
            }
            self.update_gauges();
        }
        self.pause_or_resume(client, !has_room || self.has_commit_failed)
            .map_err(|error| format!("cannot pause or resume: {error}"))?;
        committed.map_err(|error| format!("cannot commit, so messages wait: {error}"))
    }

    /// Processes the messages that commits have promised. Returns false if the exporters ran out of
    /// room first.
    fn process_promised(&mut self) -> bool {
        let Self { readers, ingest, metrics, invalid_log, .. } = self;
        for reader in readers.values_mut() {
            loop {
                if !ingest.appender.has_room() {
                    return false;
                }
                let Some(waiting) = reader.next_message() else { break };
                if let Err(error) = process(&waiting, &mut reader.driver, ingest) {
                    metrics.invalid_messages.add(1);
                    let (partition, offset) =
                        (waiting.message.partition(), waiting.message.offset());
                    let span = ingest.span();
                    tracing::debug!(parent: span, partition, offset, %error, "skipped a message");
                    if invalid_log.allows() {
                        tracing::warn!(
                            parent: span,
                            "skipping offset {offset} of partition {partition}: {error}. Messages \
                             must be OTLP protobuf"
                        );
                    }
                }
            }
        }
        true
    }

    /// Moves each reader's takeover and snapshots on. Routine snapshots are written one at a time,
    /// which bounds their memory.
    fn advance_readers(&mut self) -> Result<(), String> {
        let mut is_writing = self.readers.values().any(Reader::is_writing_snapshot);
        for reader in self.readers.values_mut() {
            reader.advance(&mut self.context, !is_writing)?;
            is_writing |= reader.is_writing_snapshot();
        }
        Ok(())
    }

    /// Pauses each partition whose messages have waited for [`PAUSE_AFTER`], and resumes it when they
    /// are gone. With `are_all_blocked`, the other partitions are paused with it. A member must go on
    /// polling to stay in its group, however long its backend is down, and pausing lets it do so.
    fn pause_or_resume(
        &mut self,
        client: &BaseConsumer<impl ConsumerContext>,
        are_all_blocked: bool,
    ) -> KafkaResult<()> {
        let is_stalled = |reader: &Reader| reader.backlog.stalled_for() > PAUSE_AFTER;
        let span = self.ingest.span();
        let pauses_all = are_all_blocked && self.readers.values().any(is_stalled);
        for (&partition, reader) in &mut self.readers {
            let was_paused = reader.backlog.is_paused;
            let pauses =
                pauses_all || is_stalled(reader) || was_paused && !reader.backlog.is_empty();
            if pauses == was_paused {
                continue;
            }
            let mut list = TopicPartitionList::new();
            list.add_partition(&self.context.settings.topic, partition);
            if pauses { client.pause(&list) } else { client.resume(&list) }?;
            reader.backlog.is_paused = pauses;
            tracing::debug!(parent: span, partition, pauses, "paused or resumed");
        }
        Ok(())
    }

    /// Records each reader's position, and asks the exporters to say when they have delivered all
    /// output up to those positions.
    fn track_delivery(&mut self) {
        let live = self.readers.iter().filter(|(_, reader)| reader.is_live());
        let positions =
            live.map(|(&partition, reader)| (partition, reader.driver.position())).collect();
        let receipt = self.ingest.appender.delivery();
        self.pending_delivery = Some(PendingDelivery { positions, receipt });
    }

    /// Checks, without waiting, whether the tracked output has been delivered, and if so tells the
    /// readers. Returns true if no output is being tracked.
    fn poll_delivery(&mut self) -> bool {
        let Some(mut pending) = self.pending_delivery.take() else { return true };
        let Some(is_delivered) = (&mut pending.receipt).now_or_never() else {
            self.pending_delivery = Some(pending);
            return false;
        };
        if !is_delivered {
            // An exporter's queue was discarded before its points were delivered. Join the group
            // again, so that their messages are read again from the last commit.
            self.must_rejoin = true;
            return false;
        }
        for (partition, position) in pending.positions {
            if let Some(reader) = self.readers.get_mut(&partition) {
                reader.mark_delivered(position);
            }
        }
        true
    }

    /// Commits the progress of every partition that has moved since its last commit.
    fn commit(&mut self, client: &BaseConsumer<impl ConsumerContext>) -> KafkaResult<()> {
        let mut list = TopicPartitionList::new();
        let mut due = Vec::new();
        for (&partition, reader) in &mut self.readers {
            if let Some(progress) = reader.next_commit() {
                let mut entry = list.add_partition(&self.context.settings.topic, partition);
                entry.set_offset(Offset::Offset(progress.closed))?;
                entry.set_metadata(progress.metadata());
                due.push(reader);
            }
        }
        if due.is_empty() || self.must_rejoin {
            return Ok(());
        }
        let span = self.ingest.span();
        let started = Instant::now();
        client.commit(&list, CommitMode::Sync).inspect_err(|error| {
            tracing::debug!(parent: span, %error, "a commit failed");
        })?;
        due.into_iter().for_each(Reader::mark_committed);
        let duration = started.elapsed();
        tracing::debug!(parent: span, ?list, ?duration, "committed offsets");
        Ok(())
    }

    /// Asks the brokers whether the partitions with no recent message have really been read to
    /// their end.
    ///
    /// A partition may be quiet only because a broker is down, and its windows must then stay open.
    /// That holds even if the broker leads another partition, since senders may be waiting for it.
    fn check_quiet_partitions(&mut self, client: &BaseConsumer<impl ConsumerContext>) {
        let Settings { topic, sender_timeout, .. } = &self.context.settings;
        let timeout = CHECK_INTERVAL.min(*sender_timeout / 8);
        let ends = LazyCell::new(|| end_offsets(client, topic, timeout));
        for (&partition, reader) in &mut self.readers {
            if !reader.is_quiet() {
                continue;
            }
            let offset_in = |list: &TopicPartitionList| {
                list.find_partition(topic, partition)?.offset().to_raw()
            };
            let read = client.position().ok().as_ref().and_then(offset_in).unwrap_or_default();
            let end = ends.as_ref().and_then(offset_in);
            let span = self.ingest.span();
            tracing::debug!(
                parent: span,
                partition,
                read,
                end,
                "looked up the end of a quiet partition"
            );
            reader.observe_end_offset(end, read);
        }
    }

    fn update_gauges(&self) {
        let drivers = || self.readers.values().map(|reader| &reader.driver);
        let senders: usize = drivers().filter_map(Driver::clock).map(Clock::senders).sum();
        let times = drivers().map(|driver| driver.position().time);
        let oldest = times.filter(|time| time.0 > 0).min();
        self.metrics.partitions.set(self.readers.len() as u64);
        self.metrics.senders.set(senders as u64);
        self.metrics.lag.set(oldest.map_or(0, |time| Timestamp::now().since(time).as_secs()));
    }
}

/// Decodes a message, and passes its points to `driver`. A message that is not valid OTLP is skipped.
fn process(waiting: &Waiting, driver: &mut Driver, ingest: &Ingest) -> Result<(), DecodeError> {
    let Waiting { message, envelope, .. } = waiting;
    let (partition, offset) = (message.partition(), message.offset());
    let payload = message.payload().unwrap_or_default();
    let mut batch = ingest.appender.batch();
    let decoded = otlp::decode(payload, &mut batch)
        .inspect_err(|_| driver.advance_to(offset.saturating_add(1)))?;
    let points = batch.len();
    let rejections =
        driver.submit(offset, *envelope, batch, |batch, store| decoded.intern(batch, store));
    ingest.record_rejections(&rejections, "a message");
    tracing::debug!(
        parent: ingest.span(),
        partition,
        offset,
        bytes = payload.len(),
        points,
        rejected = rejections.total(),
        "processed a message"
    );
    Ok(())
}
