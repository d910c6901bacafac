//! Stores a partition's snapshots in the partition itself, and reads them back.
//!
//! A snapshot is cut into chunks. Each is a message with an empty payload, which any other consumer
//! reads as an OTLP request with no points. Two headers hold the chunk's place and its bytes.
//! Writing overwrites nothing, and only a commit makes a snapshot count. So a member that has lost the
//! partition cannot spoil its successor's.

use std::time::{Duration, Instant};

use gpupipe_net::kafka::ErrorReporter;
use rdkafka::config::RDKafkaLogLevel;
use rdkafka::consumer::{BaseConsumer, Consumer, ConsumerContext};
use rdkafka::error::{KafkaError, RDKafkaErrorCode};
use rdkafka::message::{Header, OwnedHeaders};
use rdkafka::producer::{FutureProducer, FutureRecord};
use rdkafka::{ClientContext, Message, Offset, TopicPartitionList};
use ring::digest::{SHA256, digest};

use super::metadata::header;
use super::progress::{Location, Progress, Stored};
use super::settings::Settings;

/// The header with the snapshot's digest, a space, and the number of bytes before this chunk.
const PLACE_HEADER: &str = "gpupipe-snapshot";
const BYTES_HEADER: &str = "gpupipe-snapshot-bytes";
/// The size of a chunk, which is halved while the topic refuses it, down to [`MIN_CHUNK_BYTES`].
const CHUNK_BYTES: usize = 512 << 10;
const MIN_CHUNK_BYTES: usize = 4 << 10;
/// The longest wait for a broker's answer.
const TIMEOUT: Duration = Duration::from_secs(10);

/// A client that writes snapshots.
pub(super) type Producer = FutureProducer<ErrorReporter>;

/// The context of a client that reads a snapshot. The member's own client reports the same errors.
struct Quiet;

impl ClientContext for Quiet {
    fn log(&self, _: RDKafkaLogLevel, _: &str, _: &str) {}

    fn error(&self, _: KafkaError, _: &str) {}
}

impl ConsumerContext for Quiet {}

/// What a partition holds for the member that takes it over.
pub(super) struct Found {
    /// The offset after the partition's last message.
    pub end: i64,
    /// The bytes of the snapshot that the commit names, or why no replay is possible.
    pub snapshot: Result<Vec<u8>, String>,
}

/// Whether a message is part of a snapshot, of this consumer group or of another.
pub(super) fn is_chunk(message: &impl Message) -> bool {
    message.payload().is_none_or(<[u8]>::is_empty) && header(message, PLACE_HEADER).is_some()
}

fn digest_of(bytes: &[u8]) -> String {
    digest(&SHA256, bytes).as_ref().iter().map(|byte| format!("{byte:02x}")).collect()
}

/// Creates the client that writes snapshots.
pub(super) fn open_producer(
    settings: &Settings,
    errors: ErrorReporter,
) -> Result<Producer, String> {
    let timeout = TIMEOUT.as_millis().to_string();
    let connection = settings.connection.with(&[
        ("request.required.acks", "all"),
        ("compression.codec", "zstd"),
        ("message.timeout.ms", &timeout),
    ]);
    connection.open(errors).map_err(|error| error.0)
}

/// Returns a future that writes `bytes`, a snapshot of the messages before `offset`.
pub(super) fn write(
    producer: Producer,
    (topic, partition): (String, i32),
    offset: i64,
    bytes: Vec<u8>,
) -> impl Future<Output = Result<Location, String>> {
    use RDKafkaErrorCode::{MessageBatchTooLarge, MessageSizeTooLarge};
    // The digest is computed by the caller's thread, and not by the runtime's.
    let digest = digest_of(&bytes);
    async move {
        let mut location = Location { offset, first: 0, last: 0, size: 0, digest };
        let mut chunk_bytes = CHUNK_BYTES;
        while location.size < bytes.len() {
            let rest = &bytes[location.size..];
            let chunk = &rest[..rest.len().min(chunk_bytes)];
            let place = format!("{} {}", location.digest, location.size);
            let headers = OwnedHeaders::new()
                .insert(Header { key: PLACE_HEADER, value: Some(&place) })
                .insert(Header { key: BYTES_HEADER, value: Some(chunk) });
            let record = FutureRecord::to(&topic).partition(partition).key(&place).payload("");
            match producer.send(record.headers(headers), Duration::ZERO).await {
                Ok(delivery) => {
                    if location.size == 0 {
                        location.first = delivery.offset;
                    }
                    location.last = delivery.offset;
                    location.size += chunk.len();
                }
                Err((
                    KafkaError::MessageProduction(MessageSizeTooLarge | MessageBatchTooLarge),
                    _,
                )) if chunk_bytes > MIN_CHUNK_BYTES => chunk_bytes /= 2,
                Err((error, _)) => return Err(error.to_string()),
            }
        }
        Ok(location)
    }
}

/// Reads the snapshot that `commit` names, if it has at most `max_bytes`. Blocks the thread. An error
/// means that Kafka did not answer, and that another attempt may succeed.
pub(super) fn read(
    settings: &Settings,
    partition: i32,
    commit: &Progress,
    max_bytes: usize,
) -> Result<Found, String> {
    // Another producer's open transaction must not hide the snapshot.
    let connection = settings.connection.with(&[("isolation.level", "read_uncommitted")]);
    let client: BaseConsumer<_> = connection.open(Quiet).map_err(|error| error.0)?;
    let topic = &settings.topic;
    let offsets = client.fetch_watermarks(topic, partition, TIMEOUT);
    let (start, end) = offsets.map_err(|error| error.to_string())?;
    let snapshot = match &commit.stored {
        Stored::Nothing | Stored::Lost => {
            Err("its last reader stored no snapshot. That is usual once, after an upgrade".into())
        }
        Stored::Snapshot(location) if start > location.offset => {
            Err("Kafka has deleted messages since its snapshot. Raise the topic's retention".into())
        }
        Stored::Snapshot(location) if end <= location.last || end < commit.promised.offset => {
            Err("Kafka has lost its last messages. Check the topic's replication".into())
        }
        Stored::Snapshot(location) if location.size > max_bytes => {
            Err(format!("its snapshot has {} bytes. Raise `memory_limit`", location.size))
        }
        Stored::Snapshot(location) => {
            let bytes = read_chunks(&client, (topic, partition), location)?;
            if digest_of(&bytes) == location.digest {
                Ok(bytes)
            } else {
                Err("its snapshot is damaged. Check that the topic is not compacted".into())
            }
        }
    };
    Ok(Found { end, snapshot })
}

/// Joins the chunks at `location`, and passes over the other messages between them.
fn read_chunks(
    client: &BaseConsumer<Quiet>,
    (topic, partition): (&str, i32),
    location: &Location,
) -> Result<Vec<u8>, String> {
    let mut list = TopicPartitionList::new();
    list.add_partition_offset(topic, partition, Offset::Offset(location.first))
        .and_then(|()| client.assign(&list))
        .map_err(|error| error.to_string())?;
    let mut bytes = Vec::with_capacity(location.size);
    let mut deadline = Instant::now() + TIMEOUT;
    while Instant::now() < deadline {
        let Some(Ok(message)) = client.poll(TIMEOUT / 10) else { continue };
        deadline = Instant::now() + TIMEOUT;
        // A chunk that the producer has sent twice has a place that is already filled.
        let place = format!("{} {}", location.digest, bytes.len());
        if header(&message, PLACE_HEADER) == Some(place.as_bytes())
            && let Some(chunk) = header(&message, BYTES_HEADER)
            && bytes.len() + chunk.len() <= location.size
        {
            bytes.extend_from_slice(chunk);
        }
        if message.offset() >= location.last {
            return Ok(bytes);
        }
    }
    Err("the broker sends no messages".into())
}
