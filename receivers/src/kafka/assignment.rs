//! The partitions that this member reads: passing their messages to the readers, applying
//! backpressure, and committing what the exporters have delivered.

use std::cell::LazyCell;
use std::collections::{BTreeMap, VecDeque};
use std::time::{Duration, Instant};

use futures_util::FutureExt;
use gpupipe_model::Timestamp;
use gpupipe_net::kafka::ErrorReporter;
use gpupipe_pipeline::component::Receipt;
use gpupipe_pipeline::engine::Appender;
use gpupipe_pipeline::metrics::{Counter, Gauge, Meter};
use gpupipe_pipeline::throttle::Throttle;
use gpupipe_wire::otlp;
use rdkafka::consumer::{BaseConsumer, CommitMode, Consumer, ConsumerContext};
use rdkafka::error::KafkaResult;
use rdkafka::message::OwnedMessage;
use rdkafka::{Message, Offset, TopicPartitionList};

use super::metadata::{committed_progress, end_offsets, message_times};
use super::progress::Position;
use super::reader::{Promise, Reader};
use super::settings::{Settings, Start};
use crate::ingest::Ingest;

/// How often a member that is waiting for its exporters checks on them.
pub(super) const DELIVERY_CHECK_INTERVAL: Duration = Duration::from_millis(10);
/// The time between two commits. Commits come sooner while reading is waiting for one.
const COMMIT_INTERVAL: Duration = Duration::from_secs(1);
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
    settings: Settings,
    ingest: Ingest,
    readers: BTreeMap<i32, Reader>,
    /// Messages that were polled and that no reader has taken yet. While there are any, polling
    /// stops or the partitions are paused.
    backlog: VecDeque<OwnedMessage>,
    backlog_since: Option<Instant>,
    is_paused: bool,
    pending_delivery: Option<PendingDelivery>,
    last_commit_attempt: Instant,
    /// Whether the last commit failed. If so, the next commit waits for [`COMMIT_INTERVAL`].
    has_commit_failed: bool,
    /// Whether this member must leave the consumer group and join it again, because it cannot go on
    /// reading some partition from its current position.
    pub must_rejoin: bool,
    sender_hasher: ahash::RandomState,
    errors: ErrorReporter,
    invalid_log: Throttle,
    metrics: Metrics,
}

impl Assignment {
    pub(super) fn new(settings: Settings, appender: Appender, errors: ErrorReporter) -> Self {
        Self {
            settings,
            metrics: Metrics::new(appender.meter()),
            ingest: Ingest::new(appender),
            readers: BTreeMap::new(),
            backlog: VecDeque::new(),
            backlog_since: None,
            is_paused: false,
            pending_delivery: None,
            last_commit_attempt: Instant::now(),
            has_commit_failed: false,
            must_rejoin: false,
            sender_hasher: ahash::RandomState::new(),
            errors,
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
        let Settings { topic, start, sender_timeout, .. } = &self.settings;
        let explain = |error| format!("cannot read the group's offsets: {error}");
        let commits =
            client.committed_offsets(list.clone(), OFFSET_FETCH_TIMEOUT).map_err(explain)?;
        let mut added = Vec::new();
        for commit in commits.elements() {
            commit.error().map_err(explain)?;
            let partition = commit.partition();
            let inherited = committed_progress(&commit);
            let offset = match (inherited, commit.offset(), start) {
                (Some(progress), ..) => Offset::Offset(progress.replay),
                (None, committed @ Offset::Offset(_), _) => committed,
                (None, _, Start::Earliest) => Offset::Beginning,
                (None, _, Start::Latest) => Offset::End,
            };
            list.set_partition_offset(topic, partition, offset).map_err(explain)?;
            let processors = self.ingest.appender.partition(&format!("{topic}-{partition}"));
            let processors = processors.map_err(|error| error.0)?;
            self.readers.insert(partition, Reader::new(processors, inherited, *sender_timeout));
            let replayed = inherited.map_or(0, |last| last.delivered.offset - last.replay);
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
            if let Err(error) = self.commit(client, Promise::Unchanged) {
                self.errors.add(format_args!("cannot commit: {error}"));
            }
        }
        self.readers.retain(|partition, _| !partitions.contains(partition));
        self.backlog.retain(|message| !partitions.contains(&message.partition()));
        if let Some(pending) = &mut self.pending_delivery {
            pending.positions.retain(|partition, _| !partitions.contains(partition));
        }
        self.update_gauges();
        let topic = &self.settings.topic;
        tracing::info!(parent: self.ingest.span(), "leaving `{topic}`, partitions {partitions:?}");
    }

    /// Whether the client may be polled: either no message is waiting, or the partitions are paused
    /// and a poll will bring no more messages.
    pub(super) fn may_poll(&self) -> bool {
        self.backlog.is_empty() || self.is_paused
    }

    /// Adds a polled message to the backlog, from which [`step`](Self::step) takes it.
    pub(super) fn enqueue(&mut self, message: OwnedMessage) {
        if !self.backlog.is_empty() {
            // The message is from a partition that was assigned after the pause, so pause again.
            self.is_paused = false;
        }
        self.backlog.push_back(message);
    }

    /// Does the work that follows each poll of Kafka. It processes waiting messages while there is
    /// room. When a commit is due, it commits, and then ticks the processors up to the time that
    /// the commit announced, which closes their aggregation windows.
    pub(super) fn step(
        &mut self,
        client: &BaseConsumer<impl ConsumerContext>,
    ) -> Result<(), String> {
        while let Some(message) = self.backlog.front()
            && self.readers.get(&message.partition()).is_none_or(|reader| !reader.is_ahead())
            && self.ingest.appender.has_room()
            && let Some(message) = self.backlog.pop_front()
        {
            self.process(&message);
        }
        self.pause_or_resume(client).map_err(|error| format!("cannot pause or resume: {error}"))?;

        let is_commit_urgent = !self.backlog.is_empty() && !self.has_commit_failed;
        let interval = COMMIT_INTERVAL.min(self.settings.sender_timeout / 4);
        if !is_commit_urgent && self.last_commit_attempt.elapsed() < interval {
            return Ok(());
        }
        self.update_gauges();
        if !self.poll_delivery() || !self.ingest.appender.has_room() {
            return Ok(());
        }
        self.last_commit_attempt = Instant::now();
        self.check_quiet_partitions(client);
        let committed = self.commit(client, Promise::DueTicks);
        self.has_commit_failed = committed.is_err();
        for reader in self.readers.values_mut() {
            reader.run_promised_ticks();
        }
        self.track_delivery();
        committed.map_err(|error| format!("cannot commit, so windows wait: {error}"))
    }

    /// Pauses the partitions once messages have waited for [`PAUSE_AFTER`], and resumes them when
    /// the backlog is gone. A member must go on polling to stay in its group, however long its
    /// backend is down, and pausing lets it do so.
    fn pause_or_resume(&mut self, client: &BaseConsumer<impl ConsumerContext>) -> KafkaResult<()> {
        if self.backlog.is_empty() {
            self.is_paused = false;
            if self.backlog_since.take().is_some_and(|since| since.elapsed() > PAUSE_AFTER) {
                tracing::debug!(parent: self.ingest.span(), "resuming the partitions");
                client.resume(&client.assignment()?)?;
            }
            return Ok(());
        }
        let waited = self.backlog_since.get_or_insert_with(Instant::now).elapsed();
        if waited > PAUSE_AFTER && !self.is_paused {
            self.is_paused = true;
            tracing::debug!(parent: self.ingest.span(), ?waited, "pausing the partitions");
            client.pause(&client.assignment()?)?;
        }
        Ok(())
    }

    /// Decodes a message, and passes its points to its partition's reader. A message that is not
    /// valid OTLP is counted and skipped.
    fn process(&mut self, message: &OwnedMessage) {
        let partition = message.partition();
        let offset = message.offset();
        let payload = message.payload().unwrap_or_default();
        let Some(reader) = self.readers.get_mut(&partition) else { return };
        let mut batch = self.ingest.appender.batch();
        let decoded = match otlp::decode(payload, &mut batch) {
            Ok(decoded) => decoded,
            Err(error) => {
                reader.advance_past(offset);
                self.metrics.invalid_messages.add(1);
                tracing::debug!(
                    parent: self.ingest.span(),
                    partition,
                    offset,
                    bytes = payload.len(),
                    %error,
                    "skipped a message"
                );
                if self.invalid_log.allows() {
                    tracing::warn!(
                        parent: self.ingest.span(),
                        "skipping offset {offset} of partition {partition}: {error}. Messages \
                         must be OTLP protobuf"
                    );
                }
                return;
            }
        };
        let times = message_times(message, &batch, &self.sender_hasher);
        let points = batch.len();
        let rejections =
            reader.submit(offset, times, batch, |batch, store| decoded.intern(batch, store));
        self.ingest.record_rejections(&rejections, "a message");
        let span = self.ingest.span();
        tracing::debug!(
            parent: span,
            partition,
            offset,
            bytes = payload.len(),
            points,
            rejected = rejections.total(),
            replaying = !reader.is_caught_up(),
            "processed a message"
        );
    }

    /// Records each reader's position, and asks the exporters to say when they have delivered all
    /// output up to those positions.
    fn track_delivery(&mut self) {
        let caught_up = self.readers.iter().filter(|(_, reader)| reader.is_caught_up());
        let positions =
            caught_up.map(|(&partition, reader)| (partition, reader.position())).collect();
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
    fn commit(
        &mut self,
        client: &BaseConsumer<impl ConsumerContext>,
        promise: Promise,
    ) -> KafkaResult<()> {
        let mut due = Vec::new();
        for (&partition, reader) in &mut self.readers {
            if let Some(progress) = reader.next_commit(promise) {
                due.push((partition, progress));
            }
        }
        if due.is_empty() || self.must_rejoin {
            return Ok(());
        }
        let mut list = TopicPartitionList::new();
        for (partition, progress) in &due {
            let mut entry = list.add_partition(&self.settings.topic, *partition);
            entry.set_offset(Offset::Offset(progress.closed))?;
            entry.set_metadata(progress.metadata());
        }
        let started = Instant::now();
        client.commit(&list, CommitMode::Sync).inspect_err(|error| {
            tracing::debug!(parent: self.ingest.span(), %error, "a commit failed");
        })?;
        for (partition, progress) in due {
            if let Some(reader) = self.readers.get_mut(&partition) {
                reader.mark_committed(progress);
            }
            tracing::debug!(
                parent: self.ingest.span(),
                partition,
                offset = progress.closed,
                replay_from = progress.replay,
                delivered = progress.delivered.offset,
                duration = ?started.elapsed(),
                "committed an offset"
            );
        }
        Ok(())
    }

    /// Asks the brokers whether the partitions with no recent message have really been read to
    /// their end.
    ///
    /// A partition may be quiet only because a broker is down, and its windows must then stay open.
    /// That holds even if the broker leads another partition, since senders may be waiting for it.
    fn check_quiet_partitions(&mut self, client: &BaseConsumer<impl ConsumerContext>) {
        let Settings { topic, sender_timeout, .. } = &self.settings;
        let timeout = COMMIT_INTERVAL.min(*sender_timeout / 8);
        let ends = LazyCell::new(|| end_offsets(client, topic, timeout));
        for (&partition, reader) in &mut self.readers {
            let has_backlog = self.backlog.iter().any(|message| message.partition() == partition);
            if !reader.is_quiet() || has_backlog {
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
        let senders: usize = self.readers.values().map(Reader::senders).sum();
        let times = self.readers.values().map(|reader| reader.position().time);
        let oldest = times.filter(|time| time.0 > 0).min();
        self.metrics.partitions.set(self.readers.len() as u64);
        self.metrics.senders.set(senders as u64);
        self.metrics.lag.set(oldest.map_or(0, |time| Timestamp::now().since(time).as_secs()));
    }
}
