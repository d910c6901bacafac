//! Membership of the consumer group: polling, commits, and partitions that come and go.

use std::cell::LazyCell;
use std::collections::{BTreeMap, VecDeque};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::{Duration, Instant};

use futures_util::FutureExt;
use gpupipe_model::{Batch, Timestamp};
use gpupipe_net::kafka::{Complaints, SENDER_HEADER, THROUGH_HEADER};
use gpupipe_pipeline::component::{Receipt, StartError, Stop};
use gpupipe_pipeline::engine::Appender;
use gpupipe_pipeline::metrics::Counter;
use gpupipe_pipeline::metrics::Gauge;
use gpupipe_pipeline::throttle::Throttle;
use gpupipe_wire::otlp;
use parking_lot::Mutex;
use rdkafka::config::RDKafkaLogLevel;
use rdkafka::consumer::{BaseConsumer, CommitMode, Consumer, ConsumerContext, RebalanceProtocol};
use rdkafka::error::{KafkaError, KafkaResult};
use rdkafka::message::{Headers, OwnedMessage};
use rdkafka::types::RDKafkaRespErr;
use rdkafka::{ClientContext, Message, Offset, TopicPartitionList};

use super::clock::Stamp;
use super::progress::{Place, Progress};
use super::reader::Reader;
use super::{Settings, Start};
use crate::ingest::Ingest;

const POLL: Duration = Duration::from_millis(100);
/// How often it looks again while it waits for its exporters.
const BREATH: Duration = Duration::from_millis(10);
/// The time between commits, unless reading waits for one.
const ROUND: Duration = Duration::from_secs(1);
/// Pausing throws away what has been fetched, so a shorter wait does without.
const PAUSE_AFTER: Duration = Duration::from_secs(2);
/// How long a partition that is leaving waits for its output to be delivered.
const HANDOVER: Duration = Duration::from_millis(1500);
const LOOKUP: Duration = Duration::from_secs(10);

type Client = BaseConsumer<Callbacks>;

pub(super) struct Member(Client);

struct Callbacks {
    complaints: Complaints,
    state: Mutex<State>,
}

struct Gauges {
    partitions: Gauge,
    senders: Gauge,
    lag: Gauge,
}

struct State {
    settings: Settings,
    ingest: Ingest,
    readers: BTreeMap<i32, Reader>,
    /// Polled, and not yet taken. Polling stops or is paused while there are any.
    held: VecDeque<OwnedMessage>,
    held_since: Option<Instant>,
    is_paused: bool,
    /// Each reader's place, and the delivery of all output up to there.
    underway: Option<(BTreeMap<i32, Place>, Receipt)>,
    round: Instant,
    /// A commit has failed, so the next waits for its turn.
    has_failed: bool,
    /// It has partitions that it cannot read, and must join the group again.
    is_broken: bool,
    hasher: ahash::RandomState,
    invalid: (Counter, Throttle),
    gauges: Gauges,
}

impl ClientContext for Callbacks {
    fn log(&self, _: RDKafkaLogLevel, _: &str, _: &str) {}

    fn error(&self, error: KafkaError, reason: &str) {
        self.complaints.error(error, reason);
    }
}

impl ConsumerContext for Callbacks {
    fn rebalance(&self, client: &Client, event: RDKafkaRespErr, list: &mut TopicPartitionList) {
        let is_cooperative = matches!(client.rebalance_protocol(), RebalanceProtocol::Cooperative);
        let mut state = self.state.lock();
        let outcome = if event == RDKafkaRespErr::RD_KAFKA_RESP_ERR__ASSIGN_PARTITIONS {
            if let Err(cause) = state.open(client, list) {
                self.complaints.add(cause);
                state.is_broken = true;
            }
            // A pause outlasts the assignment that it was made in.
            let assigned =
                if is_cooperative { client.incremental_assign(list) } else { client.assign(list) };
            assigned.and_then(|()| client.resume(list))
        } else {
            state.hand_over(
                client,
                &list.elements().iter().map(|own| own.partition()).collect::<Vec<_>>(),
            );
            if is_cooperative { client.incremental_unassign(list) } else { client.unassign() }
        };
        if let Err(error) = outcome {
            self.complaints.add(error);
            state.is_broken = true;
        }
    }
}

impl Member {
    /// It joins the group once it runs.
    pub(super) fn open(settings: Settings, appender: Appender) -> Result<Self, StartError> {
        let (meter, connection) = (appender.meter().clone(), settings.connection.clone());
        let gauge = |name, help| meter.gauge(name, help, &[]);
        let invalid = meter.counter(
            "gpupipe_kafka_invalid_messages_total",
            "Messages that were skipped, as no OTLP or too large.",
            &[],
        );
        let state = State {
            settings,
            ingest: Ingest::new(appender),
            readers: BTreeMap::new(),
            held: VecDeque::new(),
            held_since: None,
            is_paused: false,
            underway: None,
            round: Instant::now(),
            has_failed: false,
            is_broken: false,
            hasher: Default::default(),
            invalid: (invalid, Throttle::default()),
            gauges: Gauges {
                partitions: gauge("gpupipe_kafka_partitions", "Partitions that this member reads."),
                senders: gauge(
                    "gpupipe_kafka_senders",
                    "Senders that the partitions' windows wait for.",
                ),
                lag: gauge(
                    "gpupipe_kafka_lag_seconds",
                    "How far the slowest sender's time is behind the present.",
                ),
            },
        };
        connection
            .open(Callbacks { complaints: Complaints::new(&meter), state: Mutex::new(state) })
            .map(Self)
    }

    pub(super) fn run(mut self, stop: &Stop) {
        loop {
            self.take_part(stop);
            let state = self.0.context().state.lock();
            let (settings, appender) = (state.settings.clone(), state.ingest.appender.clone());
            drop(state);
            // Closing hands every partition over.
            drop(self);
            if stop.is_cancelled() {
                return;
            }
            std::thread::sleep(ROUND);
            let name = appender.meter().name().to_owned();
            match Self::open(settings, appender) {
                Ok(member) => self = member,
                Err(error) => {
                    return tracing::error!(
                        "receiver `{name}`: cannot join Kafka's group again: {error}"
                    );
                }
            }
        }
    }

    fn take_part(&self, stop: &Stop) {
        let (client, Callbacks { complaints, state }) = (&self.0, &**self.0.context());
        let topic = state.lock().settings.topic.clone();
        if let Err(error) = client.subscribe(&[&topic]) {
            return complaints.add(error);
        }
        while !stop.is_cancelled() && !state.lock().is_broken {
            let (may_poll, wait) = state.lock().pace();
            // The state must be free, for the callbacks.
            let polled = if may_poll { client.poll(wait) } else { None };
            let mut state = state.lock();
            match polled {
                Some(Ok(message)) => state.hold(message.detach()),
                Some(Err(KafkaError::MessageConsumptionFatal(error))) => {
                    return complaints.add(error);
                }
                Some(Err(error))
                    if error.rdkafka_error_code()
                        == Some(rdkafka::error::RDKafkaErrorCode::AllBrokersDown) => {}
                Some(Err(error)) => complaints.add(format_args!("reading `{topic}`: {error}")),
                None if !may_poll => std::thread::sleep(wait),
                None => {}
            }
            if let Err(error) = state.step(client) {
                complaints.add(error);
            }
        }
    }
}

/// The library panics on a header's name or a commit's metadata that is not UTF-8, and other programs
/// write those too.
fn unless_garbled<T>(read: impl FnOnce() -> Option<T>) -> Option<T> {
    catch_unwind(AssertUnwindSafe(read)).ok()?
}

/// The end of each of the topic's partitions. `None` unless all of their leaders answer.
fn ends(client: &Client, topic: &str, patience: Duration) -> Option<TopicPartitionList> {
    let (metadata, mut all) =
        (client.fetch_metadata(Some(topic), patience).ok()?, TopicPartitionList::new());
    for partition in metadata.topics().first()?.partitions() {
        all.add_partition_offset(topic, partition.id(), Offset::End).ok()?;
    }
    let ends = client.offsets_for_times(all, patience).ok()?;
    let is_whole = ends
        .elements()
        .iter()
        .all(|own| own.error().is_ok() && matches!(own.offset(), Offset::Offset(_)));
    is_whole.then_some(ends)
}

impl State {
    /// Makes readers for the partitions in `list`, and sets the offsets at which they begin.
    fn open(&mut self, client: &Client, list: &mut TopicPartitionList) -> Result<(), String> {
        if list.count() == 0 {
            return Ok(());
        }
        let Settings { topic, start, sender_timeout, .. } = &self.settings;
        let unread = |error| format!("cannot read the group's offsets: {error}");
        let mut news = Vec::new();
        for commit in client.committed_offsets(list.clone(), LOOKUP).map_err(unread)?.elements() {
            commit.error().map_err(unread)?;
            let (partition, closed) = (commit.partition(), commit.offset());
            let inherited = unless_garbled(|| Progress::parse(closed.to_raw()?, commit.metadata()));
            let offset = match (inherited, closed, start) {
                (Some(progress), ..) => Offset::Offset(progress.replay),
                (None, Offset::Offset(_), _) => closed,
                (None, _, Start::Earliest) => Offset::Beginning,
                (None, _, Start::Latest) => Offset::End,
            };
            list.set_partition_offset(topic, partition, offset).map_err(unread)?;
            let processors = self.ingest.appender.partition(&format!("{topic}-{partition}"));
            let processors = processors.map_err(|error| error.0)?;
            self.readers.insert(partition, Reader::new(processors, inherited, *sender_timeout));
            let replayed = inherited.map_or(0, |own| own.delivered.offset - own.replay);
            news.push(format!("{partition} (replaying {replayed} messages)"));
        }
        let name = self.ingest.appender.meter().name();
        tracing::info!("receiver `{name}`: reading `{topic}`, partitions {}", news.join(", "));
        Ok(())
    }

    /// Commits what can be delivered soon, and forgets the `partitions`.
    fn hand_over(&mut self, client: &Client, partitions: &[i32]) {
        if !client.assignment_lost() {
            let deadline = Instant::now() + HANDOVER;
            self.await_delivery();
            while !self.is_delivered() && Instant::now() < deadline {
                std::thread::sleep(BREATH);
            }
            if let Err(error) = self.commit(client, false) {
                client.context().complaints.add(format_args!("cannot commit: {error}"));
            }
        }
        self.readers.retain(|partition, _| !partitions.contains(partition));
        self.held.retain(|message| !partitions.contains(&message.partition()));
        if let Some((places, _)) = &mut self.underway {
            places.retain(|partition, _| !partitions.contains(partition));
        }
        self.publish();
        let (name, topic) = (self.ingest.appender.meter().name(), &self.settings.topic);
        tracing::info!("receiver `{name}`: leaving `{topic}`, partitions {partitions:?}");
    }

    /// Whether to poll, and how long to wait.
    fn pace(&self) -> (bool, Duration) {
        let is_free = self.held.is_empty();
        (is_free || self.is_paused, if is_free || self.is_paused { POLL } else { BREATH })
    }

    fn hold(&mut self, message: OwnedMessage) {
        self.held.push_back(message);
        // It is of a partition that has come since the pause.
        self.is_paused &= self.held.len() == 1;
    }

    fn step(&mut self, client: &Client) -> Result<(), String> {
        while let Some(message) = self.held.front()
            && self.readers.get(&message.partition()).is_none_or(|reader| !reader.is_ahead())
            && self.ingest.appender.has_room()
            && let Some(message) = self.held.pop_front()
        {
            self.take(&message);
        }
        self.push_back(client).map_err(|error| format!("cannot pause or resume: {error}"))?;
        let is_waited_for = !self.held.is_empty() && !self.has_failed;
        if !is_waited_for && self.round.elapsed() < ROUND.min(self.settings.sender_timeout / 4) {
            return Ok(());
        }
        self.publish();
        if !self.is_delivered() || !self.ingest.appender.has_room() {
            return Ok(());
        }
        self.round = Instant::now();
        self.look_up_quiet(client);
        let committed = self.commit(client, true);
        self.has_failed = committed.is_err();
        self.readers.values_mut().for_each(Reader::keep_promise);
        self.await_delivery();
        committed.map_err(|error| format!("cannot commit, so windows wait: {error}"))
    }

    /// A member must go on polling, however long its backend is down.
    fn push_back(&mut self, client: &Client) -> KafkaResult<()> {
        if self.held.is_empty() {
            self.is_paused = false;
            if self.held_since.take().is_some_and(|since| since.elapsed() > PAUSE_AFTER) {
                client.resume(&client.assignment()?)?;
            }
        } else if self.held_since.get_or_insert_with(Instant::now).elapsed() > PAUSE_AFTER
            && !self.is_paused
        {
            self.is_paused = true;
            client.pause(&client.assignment()?)?;
        }
        Ok(())
    }

    fn stamp(&self, message: &OwnedMessage, batch: &Batch) -> Stamp {
        let header = |name: &str| {
            unless_garbled(|| message.headers()?.iter().find(|own| own.key == name)?.value)
        };
        let now = Timestamp::now();
        let written = message.timestamp().to_millis().filter(|&millis| millis > 0);
        let written = written.and_then(Timestamp::from_millis).map_or(now, |own| own.min(now));
        let newest = batch.iter().map(|point| point.time).max().unwrap_or_default().min(written);
        let through =
            header(THROUGH_HEADER).and_then(|text| str::from_utf8(text).ok()?.parse().ok());
        let through =
            through.and_then(Timestamp::from_millis).map_or(newest, |own| own.min(written));
        let sender = header(SENDER_HEADER).map_or(0, |name| self.hasher.hash_one(name));
        Stamp { sender, written, newest, through }
    }

    fn take(&mut self, message: &OwnedMessage) {
        let (partition, offset, mut batch) =
            (message.partition(), message.offset(), self.ingest.appender.batch());
        let decoded = otlp::decode(message.payload().unwrap_or_default(), &mut batch);
        let stamp = self.stamp(message, &batch);
        let Some(reader) = self.readers.get_mut(&partition) else { return };
        match decoded {
            Ok(decoded) => {
                let rejections = reader
                    .take((offset, stamp), batch, |batch, store| decoded.intern(batch, store));
                self.ingest.account(&rejections, "a message");
            }
            Err(error) => {
                reader.skip(offset);
                self.invalid.0.add(1);
                if self.invalid.1.allows() {
                    let name = self.ingest.appender.meter().name();
                    tracing::warn!(
                        "receiver `{name}`: skipping offset {offset} of partition {partition}: {error}. \
                         Messages must be OTLP protobuf"
                    );
                }
            }
        }
    }

    fn await_delivery(&mut self) {
        let current = self.readers.iter().filter(|(_, reader)| reader.is_current());
        let places = current.map(|(&partition, reader)| (partition, reader.place())).collect();
        self.underway = Some((places, self.ingest.appender.delivery()));
    }

    /// Whether nothing is underway any more.
    fn is_delivered(&mut self) -> bool {
        let Some((_, receipt)) = &mut self.underway else { return true };
        let Some(has_arrived) = receipt.now_or_never() else { return false };
        let places = self.underway.take().filter(|_| has_arrived).map(|(places, _)| places);
        for (partition, place) in places.unwrap_or_default() {
            self.readers.entry(partition).and_modify(|reader| reader.deliver(place));
        }
        // Otherwise a queue has gone with its points, which must be read again.
        self.is_broken |= !has_arrived;
        has_arrived
    }

    fn commit(&mut self, client: &Client, goes_on: bool) -> KafkaResult<()> {
        let due =
            self.readers.iter_mut().filter_map(|(&at, own)| Some((at, own.progress(goes_on)?)));
        let (due, mut list) = (due.collect::<Vec<_>>(), TopicPartitionList::new());
        for (partition, progress) in &due {
            let mut entry = list.add_partition(&self.settings.topic, *partition);
            entry.set_offset(Offset::Offset(progress.closed))?;
            entry.set_metadata(progress.metadata());
        }
        if !due.is_empty() && !self.is_broken {
            client.commit(&list, CommitMode::Sync)?;
            for (partition, progress) in due {
                self.readers.entry(partition).and_modify(|reader| reader.note_commit(progress));
            }
        }
        Ok(())
    }

    /// A partition may be quiet because a broker is down, even one that leads only another: its
    /// senders may be waiting for that. Its windows must then stay open.
    fn look_up_quiet(&mut self, client: &Client) {
        let Settings { topic, sender_timeout, .. } = &self.settings;
        let is_held = |partition| self.held.iter().any(|own| own.partition() == partition);
        let ends = LazyCell::new(|| ends(client, topic, ROUND.min(*sender_timeout / 8)));
        for (&partition, reader) in
            self.readers.iter_mut().filter(|own| own.1.is_quiet() && !is_held(*own.0))
        {
            let offset = |list: &TopicPartitionList| {
                list.find_partition(topic, partition)?.offset().to_raw()
            };
            let read = client.position().ok().as_ref().and_then(offset);
            reader.note_end(ends.as_ref().and_then(offset), read.unwrap_or_default());
        }
    }

    fn publish(&self) {
        let (Gauges { partitions, senders, lag }, now) = (&self.gauges, Timestamp::now());
        partitions.set(self.readers.len() as u64);
        senders.set(self.readers.values().map(Reader::senders).sum::<usize>() as u64);
        let times =
            self.readers.values().map(|reader| reader.place().time).filter(|time| time.0 > 0);
        lag.set(times.min().map_or(0, |time| now.since(time).as_secs()));
    }
}
