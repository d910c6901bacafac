//! The `kafka` exporter: writes OTLP to a Kafka topic.
//!
//! Each message holds the points of one `shard_by` key, and that key chooses its partition.

use std::collections::{BTreeMap, VecDeque};
use std::path::Path;
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::join_all;
use gpupipe_model::Timestamp;
use gpupipe_net::kafka::{ErrorReporter, SENDER_HEADER, WATERMARK_HEADER};
use gpupipe_pipeline::component::{self, Context, Exporter};
use gpupipe_pipeline::config::{ConfigError, Size};
use gpupipe_wire::compress::Compression;
use gpupipe_wire::otlp::OtlpEncoder;
use gpupipe_wire::split::Items;
use gpupipe_wire::{Chunk, DecodeError};
use rdkafka::error::{KafkaError, RDKafkaErrorCode};
use rdkafka::message::{Header, OwnedHeaders};
use rdkafka::producer::{FutureProducer, FutureRecord};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::delivery::{Delivery, Format, Outcome, Packing, Transport};
use crate::shard_key::{Request, ShardKey};
use crate::shared_keys::with_shared_keys;

/// The compression of queued blocks. Messages are sent uncompressed, and Kafka compresses its
/// batches.
const QUEUED: Compression = Compression::Zstd;
/// The bytes of a message that are set aside for its key, its headers and Kafka's framing.
const OVERHEAD: usize = 8 << 10;

with_shared_keys! {
    [timeout, queue, kafka]
    /// `type = "kafka"`
    #[derive(Deserialize, JsonSchema)]
    #[serde(deny_unknown_fields)]
    pub struct Config {
        /// The labels that make a message's key, as in `cluster=a,node=n1`. A key gets the same
        /// partition as Kafka's Java clients would give it.
        shard_by: ShardKey,
        /// How each batch of messages is compressed.
        #[serde(default)]
        compression: Codec,
        /// The largest message, before compression. Larger messages are split.
        #[serde(default = "default_message_size")]
        max_message_size: Size,
        /// Kafka headers to add to every message.
        #[serde(default)]
        headers: BTreeMap<String, String>,
    }
}

/// The default `max_message_size`, which is just below a broker's default limit.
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

impl component::Config<dyn Exporter> for Config {
    fn files(&self) -> Vec<&Path> {
        self.keys().files()
    }

    fn build(self, context: &Context<'_>) -> Result<Box<dyn Exporter>, ConfigError> {
        if !(2 * OVERHEAD..=64 << 20).contains(&self.max_message_size.0) {
            let fix = "write a size from 16KiB to 64MiB, within the topic's `max.message.bytes`";
            return Err(ConfigError::new("max_message_size", "it is out of range", fix));
        }
        if !(1..=3600).contains(&self.timeout.0.as_secs()) {
            return Err(ConfigError::new("timeout", "it is out of range", "write 1s to 1h"));
        }
        let codec = match self.compression {
            Codec::Zstd => "zstd",
            Codec::Lz4 => "lz4",
            Codec::Snappy => "snappy",
            Codec::Gzip => "gzip",
            Codec::None => "none",
        };
        let settings = self.queue_settings();
        let size = self.max_message_size.0.to_string();
        let timeout = self.timeout.0.as_millis().to_string();
        let fixed = [
            // With murmur2, a key gets the same partition as Kafka's Java clients give it.
            ("partitioner", "murmur2"),
            ("compression.codec", codec),
            ("message.max.bytes", &size),
            ("message.timeout.ms", &timeout),
        ];
        let connection = self.keys().build(&[("request.required.acks", "all")], &fixed, context)?;
        let error_reporter = ErrorReporter::new(&context.meter);
        let mut headers = self.headers;
        headers.insert(SENDER_HEADER.into(), format!("{:016x}", fastrand::u64(..)));
        let connect = move || {
            Ok(Topic {
                producer: connection.open(error_reporter.clone())?,
                error_reporter: error_reporter.clone(),
                name: self.topic.clone(),
                key: self.shard_by.clone(),
                headers: headers.clone(),
                max_bytes: self.max_message_size.0 - OVERHEAD,
                watermark: Timestamp(0),
                unfinished: None,
            })
        };
        let packing = Packing { format: Format::Otlp, compression: QUEUED };
        let encoder = || Box::<OtlpEncoder>::default() as _;
        Ok(Box::new(Delivery::new(&context.meter, settings, encoder, packing, connect)))
    }
}

/// The transport to a Kafka topic, which sends a request as one or more messages for each key.
struct Topic {
    producer: FutureProducer<ErrorReporter>,
    error_reporter: ErrorReporter,
    name: String,
    key: ShardKey,
    headers: BTreeMap<String, String>,
    max_bytes: usize,
    /// The time of the newest sample in any request that has been fully delivered.
    watermark: Timestamp,
    /// A request that is only partly delivered. Its delivered messages must not be sent again.
    unfinished: Option<Messages>,
}

/// The undelivered messages of one request.
struct Messages {
    /// The whole request, to recognise its retry.
    request: Bytes,
    /// Each key with its messages, in order.
    waiting: Vec<(String, VecDeque<Chunk>)>,
    /// The time of the request's oldest sample.
    oldest: Timestamp,
    /// The time of the request's newest sample that is not in the future.
    newest: Timestamp,
    rejected: u64,
    cause: String,
}

/// Splits a chunk in two. Returns `None` if the chunk is a single point.
fn halve(chunk: &Chunk) -> Option<[Chunk; 2]> {
    let items = Items::of_otlp(&chunk.bytes).ok()?;
    let all: Vec<_> = (0..items.series().len()).collect();
    if all.len() <= 1 {
        return None;
    }
    let (first, second) = all.split_at(all.len() / 2);
    let half =
        |indexes: &[usize]| Chunk { bytes: items.request(indexes), points: indexes.len() as u64 };
    Some([half(first), half(second)])
}

/// Replaces the first chunk with its two halves. Returns false if that chunk cannot be split.
fn halve_first(chunks: &mut VecDeque<Chunk>) -> bool {
    let Some([first, second]) = chunks.front().and_then(halve) else { return false };
    chunks[0] = second;
    chunks.push_front(first);
    true
}

impl Topic {
    /// Divides a queued request into messages by key.
    fn divide(&self, request: Bytes) -> Result<Messages, DecodeError> {
        let decoded = Request::decode(&QUEUED.decompress(request.clone())?)?;
        let now = Timestamp::now();
        let times = || decoded.batch.iter().map(|point| point.time).filter(|&time| time <= now);
        let oldest = times().min().unwrap_or_default();
        let newest = times().max().unwrap_or_default();
        let parts = self.key.divide(&decoded, |key| key);
        let waiting = parts.into_iter().map(|(key, chunks)| (key, chunks.into())).collect();
        Ok(Messages {
            request,
            waiting,
            oldest,
            newest,
            rejected: decoded.lost,
            cause: String::new(),
        })
    }

    /// Sends one key's messages, one at a time so that they stay in order. Returns how many points
    /// Kafka will never accept, and the last error.
    async fn send_key(
        &self,
        key: &str,
        chunks: &mut VecDeque<Chunk>,
        watermark: &str,
    ) -> (u64, Option<KafkaError>) {
        use RDKafkaErrorCode::{InvalidRecord, MessageBatchTooLarge, MessageSizeTooLarge};
        let mut rejected = 0;
        let mut last = None;
        while let Some(chunk) = chunks.front() {
            let points = chunk.points;
            if chunk.bytes.len() > self.max_bytes && halve_first(chunks) {
                continue;
            }
            let mut headers = OwnedHeaders::new();
            for (name, value) in &self.headers {
                headers = headers.insert(Header { key: name, value: Some(value) });
            }
            headers = headers.insert(Header { key: WATERMARK_HEADER, value: Some(watermark) });
            let record = FutureRecord::to(&self.name).key(key).payload(&chunks[0].bytes);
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
        let unfinished = self.unfinished.take().filter(|last| last.request == body);
        let mut messages = match unfinished.map_or_else(|| self.divide(body), Ok) {
            Ok(messages) => messages,
            Err(error) => return Outcome::Rejected(format!("it cannot be divided: {error}")),
        };
        // The watermark header tells consumers the time up to which this sender has sent
        // everything. It advances only to this request's oldest sample, because a consumer may read
        // the request's keys in any order.
        let watermark = self.watermark.max(messages.oldest).millis().to_string();
        let sends =
            messages.waiting.iter_mut().map(|(key, chunks)| self.send_key(key, chunks, &watermark));
        for (rejected, error) in join_all(sends).await {
            messages.rejected += rejected;
            if let Some(error) = error {
                messages.cause = error.to_string();
            }
        }
        messages.waiting.retain(|(_, chunks)| !chunks.is_empty());
        if messages.waiting.is_empty() {
            self.watermark = self.watermark.max(messages.newest);
            return Outcome::Accepted { rejected: messages.rejected, message: messages.cause };
        }
        let topic = &self.name;
        let earlier = self.error_reporter.take_last();
        let cause = format!("cannot write to the topic `{topic}`: {}. {earlier}", messages.cause);
        self.unfinished = Some(messages);
        Outcome::retry(cause.trim_end_matches(['.', ' ']))
    }
}
