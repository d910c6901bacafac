//! Writes OTLP to a Kafka topic. Each message has the points of one key, which chooses its partition.

use std::collections::{BTreeMap, VecDeque};
use std::path::Path;
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::join_all;
use gpupipe_model::Timestamp;
use gpupipe_net::http::ClientTls;
use gpupipe_net::kafka::{self, Complaints, Keys, SENDER_HEADER, Sasl, THROUGH_HEADER};
use gpupipe_pipeline::component::{self, Context, Exporter};
use gpupipe_pipeline::config::{ConfigError, Flag, Period, Size};
use gpupipe_wire::compress::Compression;
use gpupipe_wire::otlp::OtlpEncoder;
use gpupipe_wire::split::Items;
use gpupipe_wire::{Chunk, DecodeError};
use rdkafka::error::{KafkaError, RDKafkaErrorCode};
use rdkafka::message::{Header, OwnedHeaders};
use rdkafka::producer::{FutureProducer, FutureRecord};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::delivery::{self, Delivery, Format, OnFull, Outcome, Packing, Settings, Transport};
use crate::shard_key::{Request, ShardKey};

/// Of the blocks in the queue. A message is plain, and Kafka compresses its batches.
const QUEUED: Compression = Compression::Zstd;
/// What a message may take beside its points: the key, the headers and Kafka's framing.
const OVERHEAD: usize = 8 << 10;

/// `type = "kafka"`
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Config {
    /// Some of the cluster's brokers, as `host:port`.
    brokers: Vec<String>,
    /// The topic to write to.
    #[serde(default = "kafka::default_topic")]
    topic: String,
    /// The labels that make a message's key, as in `cluster=a,node=n1`. Java's clients would choose
    /// the same partition.
    shard_by: ShardKey,
    /// How each batch of messages is compressed.
    #[serde(default)]
    compression: Codec,
    /// The largest message, before compression. Larger ones are split.
    #[serde(default = "default_message_size")]
    max_message_size: Size,
    /// Added to every message.
    #[serde(default)]
    headers: BTreeMap<String, String>,
    /// Turns TLS on, with the certificates to trust and to show.
    tls: Option<ClientTls>,
    /// SASL's mechanism, user and password.
    #[serde(default)]
    auth: Sasl,
    /// More settings, by librdkafka's names.
    #[serde(default)]
    properties: BTreeMap<String, String>,
    /// The longest that one attempt may take.
    #[serde(default = "delivery::default_timeout")]
    timeout: Period,
    /// The size of the queue, as compressed. On a disk it counts whole blocks of the files, and is
    /// 64 KiB at least.
    #[serde(default = "delivery::default_queue_size")]
    max_queue_size: Size,
    /// `block` pushes back on the receivers, and so holds up their other exporters too.
    /// `drop_oldest` drops and counts instead.
    #[serde(default)]
    on_full: OnFull,
    /// Drops and counts what has waited for longer.
    max_queue_age: Option<Period>,
    /// Acknowledges only what has been synced. It needs a `state_dir`.
    #[schemars(extend("default" = false))]
    fsync: Option<Flag>,
}

/// A broker's own default is just above this.
fn default_message_size() -> Size {
    Size(1_000_000)
}

#[derive(Clone, Copy, Default, Deserialize, JsonSchema, Serialize)]
#[serde(rename_all = "snake_case")]
#[schemars(inline)]
enum Codec {
    #[default]
    Zstd,
    Lz4,
    Snappy,
    Gzip,
    None,
}

impl Config {
    fn keys(&self) -> Keys<'_> {
        let Self { brokers, topic, tls, auth, properties, .. } = self;
        Keys { brokers, topic, tls: tls.as_ref(), auth, properties }
    }
}

impl component::Config<dyn Exporter> for Config {
    fn files(&self) -> Vec<&Path> {
        self.keys().files()
    }

    fn build(self, context: &Context<'_>) -> Result<Box<dyn Exporter>, ConfigError> {
        if !(2 * OVERHEAD..=64 << 20).contains(&self.max_message_size.0) {
            let fix = "write a size from 16KiB to 64MiB, within the topic's `max.message.bytes`";
            return Err(ConfigError::new("max_message_size", "it is out of range", fix));
        } else if !(1..=3600).contains(&self.timeout.0.as_secs()) {
            return Err(ConfigError::new("timeout", "it is out of range", "write 1s to 1h"));
        }
        let codec = match self.compression {
            Codec::Zstd => "zstd",
            Codec::Lz4 => "lz4",
            Codec::Snappy => "snappy",
            Codec::Gzip => "gzip",
            Codec::None => "none",
        };
        let (size, timeout) =
            (self.max_message_size.0.to_string(), self.timeout.0.as_millis().to_string());
        let fixed = [
            // Java's clients choose the same partition for a key.
            ("partitioner", "murmur2"),
            ("compression.codec", codec),
            ("message.max.bytes", &size),
            ("message.timeout.ms", &timeout),
        ];
        let connection = self.keys().build(&[("request.required.acks", "all")], &fixed, context)?;
        let complaints = Complaints::new(&context.meter);
        let mut headers = self.headers;
        headers.insert(SENDER_HEADER.into(), format!("{:016x}", fastrand::u64(..)));
        let connect = move || {
            Ok(Topic {
                producer: connection.open(complaints.clone())?,
                complaints: complaints.clone(),
                name: self.topic.clone(),
                key: self.shard_by.clone(),
                headers: headers.clone(),
                max_bytes: self.max_message_size.0 - OVERHEAD,
                through: Timestamp(0),
                unfinished: None,
            })
        };
        let settings =
            Settings::new(self.max_queue_size, self.max_queue_age, self.on_full, self.fsync);
        let packing = Packing { format: Format::Otlp, compression: QUEUED };
        let encoder = || Box::<OtlpEncoder>::default() as _;
        Ok(Box::new(Delivery::new(&context.meter, settings, encoder, packing, connect)))
    }
}

struct Topic {
    producer: FutureProducer<Complaints>,
    complaints: Complaints,
    name: String,
    key: ShardKey,
    headers: BTreeMap<String, String>,
    max_bytes: usize,
    /// The time of the newest sample of the requests that are done.
    through: Timestamp,
    /// A request of which some messages have yet to arrive. The others must not go again.
    unfinished: Option<Messages>,
}

/// What is left of one request.
struct Messages {
    request: Bytes,
    /// By key, in order.
    waiting: Vec<(String, VecDeque<Chunk>)>,
    /// The times of its oldest and newest samples.
    span: (Timestamp, Timestamp),
    rejected: u64,
    cause: String,
}

/// The two halves of a chunk, unless it is one point.
fn halve(chunk: &Chunk) -> Option<[Chunk; 2]> {
    let items = Items::of_otlp(&chunk.bytes).ok()?;
    let all: Vec<_> = (0..items.series().len()).collect();
    let halves = <[_; 2]>::from(all.split_at(all.len() / 2));
    let half = |own: &[usize]| Chunk { bytes: items.request(own), points: own.len() as u64 };
    (all.len() > 1).then(|| halves.map(half))
}

/// Puts the halves of the first chunk in its place. False if it has none.
fn halve_first(chunks: &mut VecDeque<Chunk>) -> bool {
    let Some([first, second]) = chunks.front().and_then(halve) else { return false };
    chunks[0] = second;
    chunks.push_front(first);
    true
}

impl Topic {
    fn divide(&self, request: Bytes) -> Result<Messages, DecodeError> {
        let decoded = Request::decode(&QUEUED.decompress(request.clone())?)?;
        let now = Timestamp::now();
        let times = || decoded.batch.iter().map(|point| point.time).filter(|&time| time <= now);
        let span = (times().min().unwrap_or_default(), times().max().unwrap_or_default());
        let parts = self.key.divide(&decoded, |key| key);
        let waiting = parts.into_iter().map(|(key, chunks)| (key, chunks.into())).collect();
        Ok(Messages { request, waiting, span, rejected: decoded.lost, cause: String::new() })
    }

    /// Sends one key's messages, one at a time, so that none can overtake another. Returns how many
    /// points Kafka will never take, and the last error.
    async fn send_key(
        &self,
        (key, chunks): &mut (String, VecDeque<Chunk>),
        through: &str,
    ) -> (u64, Option<KafkaError>) {
        use RDKafkaErrorCode::{InvalidRecord, MessageBatchTooLarge, MessageSizeTooLarge};
        let (mut rejected, mut last) = (0, None);
        while let Some(chunk) = chunks.front() {
            let points = chunk.points;
            if chunk.bytes.len() > self.max_bytes && halve_first(chunks) {
                continue;
            }
            let pairs = self.headers.iter().map(|(key, value)| (&**key, &**value));
            let headers = pairs
                .chain([(THROUGH_HEADER, through)])
                .fold(OwnedHeaders::new(), |all, (key, value)| {
                    all.insert(Header { key, value: Some(value) })
                });
            let record = FutureRecord::to(&self.name).key(&**key).payload(&chunks[0].bytes);
            if let Err((error, _)) =
                self.producer.send(record.headers(headers), Duration::ZERO).await
            {
                match last.insert(error).rdkafka_error_code() {
                    Some(MessageSizeTooLarge | MessageBatchTooLarge) if halve_first(chunks) => {
                        continue;
                    }
                    Some(MessageSizeTooLarge | MessageBatchTooLarge | InvalidRecord) => {
                        rejected += points
                    }
                    _ => break,
                }
            }
            chunks.pop_front();
        }
        (rejected, last)
    }
}

impl Transport for Topic {
    async fn send(&mut self, body: Bytes) -> Outcome {
        let unfinished = self.unfinished.take().filter(|own| own.request == body);
        let mut messages = match unfinished.map_or_else(|| self.divide(body), Ok) {
            Ok(messages) => messages,
            Err(error) => return Outcome::Rejected(format!("it cannot be divided: {error}")),
        };
        // Not its newest sample: a reader may get this request's keys in any order.
        let through = self.through.max(messages.span.0).millis().to_string();
        let sends = messages.waiting.iter_mut().map(|key| self.send_key(key, &through));
        for (rejected, error) in join_all(sends).await {
            messages.rejected += rejected;
            messages.cause = error.map_or(messages.cause, |error| error.to_string());
        }
        messages.waiting.retain(|(_, chunks)| !chunks.is_empty());
        if messages.waiting.is_empty() {
            self.through = self.through.max(messages.span.1);
            return Outcome::Accepted { rejected: messages.rejected, message: messages.cause };
        }
        let (topic, earlier) = (&self.name, self.complaints.take_last());
        let cause = format!("cannot write to the topic `{topic}`: {}. {earlier}", messages.cause);
        self.unfinished = Some(messages);
        Outcome::retry(cause.trim_end_matches(['.', ' ']))
    }
}
