//! Decides when a partition's snapshot is due, and follows it until a commit may name it.

use std::time::{Duration, Instant};

use futures_util::FutureExt;
use gpupipe_model::Timestamp;
use gpupipe_pipeline::component::Receipt;
use tokio::sync::oneshot;
use tokio::sync::oneshot::error::TryRecvError;

use super::context::Context;
use super::driver::Driver;
use super::progress::{MAX_NOTES, Position, Stored};
use super::snapshot;

/// The longest and the shortest time between two snapshots of a partition.
const MAX_INTERVAL: Duration = Duration::from_secs(300);
const MIN_INTERVAL: Duration = Duration::from_secs(10);
/// The bytes of messages after which a snapshot is due, which bounds the time of a replay.
const LOG_BYTES: usize = 4 << 20;
/// A large snapshot waits for this many times its size in messages, which bounds the share of the
/// topic that snapshots take.
const LOG_BYTES_PER_BYTE: usize = 32;

/// A snapshot that no commit may name yet.
struct Pending {
    position: Position,
    noted_at: Timestamp,
    /// Completes once the output before the snapshot is delivered. `None` after that.
    receipt: Option<Receipt>,
    written: oneshot::Receiver<Result<Stored, String>>,
}

/// A snapshot whose writing has ended, and before which all output is delivered.
pub(super) struct Finished {
    pub position: Position,
    /// The time of the last note that the snapshot covers.
    pub noted_at: Timestamp,
    pub stored: Stored,
}

/// Writes the snapshots of one partition.
pub(super) struct SnapshotWriter {
    partition: i32,
    pending: Option<Pending>,
    began_at: Instant,
    /// The bytes of the messages since the last snapshot.
    pub log_bytes: usize,
    snapshot_bytes: usize,
    has_failed: bool,
}

impl SnapshotWriter {
    pub(super) fn new(partition: i32) -> Self {
        Self {
            partition,
            pending: None,
            began_at: Instant::now(),
            log_bytes: 0,
            snapshot_bytes: 0,
            has_failed: false,
        }
    }

    pub(super) fn is_busy(&self) -> bool {
        self.pending.is_some()
    }

    /// Whether the last snapshot could not be written.
    pub(super) fn has_failed(&self) -> bool {
        self.has_failed
    }

    /// Whether a snapshot is due, when the last one is followed by this many `notes`.
    pub(super) fn is_due(&self, notes: usize) -> bool {
        let age = self.began_at.elapsed();
        let is_log_long = notes >= MAX_NOTES / 2
            || self.log_bytes >= LOG_BYTES.max(self.snapshot_bytes * LOG_BYTES_PER_BYTE);
        age >= MAX_INTERVAL || age >= MIN_INTERVAL && (is_log_long || self.has_failed)
    }

    /// Takes a snapshot of `driver`, and begins to write it. Processors with no state need no writing.
    pub(super) fn begin(&mut self, driver: &Driver, context: &mut Context) {
        self.began_at = Instant::now();
        self.log_bytes = 0;
        let (sender, written) = oneshot::channel();
        if driver.processors().has_state() {
            match self.encode(driver, context) {
                Ok(write) => drop(tokio::spawn(async { sender.send(write.await) })),
                Err(cause) => drop(sender.send(Err(cause))),
            }
        } else {
            sender.send(Ok(Stored::Nothing)).ok();
        }
        self.pending = Some(Pending {
            position: driver.position(),
            noted_at: driver.noted_at(),
            receipt: Some(context.appender.delivery()),
            written,
        });
    }

    /// Encodes a snapshot, and returns the future that writes it.
    fn encode(
        &mut self,
        driver: &Driver,
        context: &mut Context,
    ) -> Result<impl Future<Output = Result<Stored, String>> + use<>, String> {
        let bytes = driver.save().map_err(|error| error.to_string())?;
        self.snapshot_bytes = bytes.len();
        if bytes.len() > context.max_snapshot_bytes() {
            return Err(format!("it has {} bytes, over half of `memory_limit`", bytes.len()));
        }
        let partition = (context.settings.topic.clone(), self.partition);
        let write =
            snapshot::write(context.producer()?, partition, driver.position().offset, bytes);
        Ok(write.map(|written| written.map(Stored::Snapshot)))
    }

    /// Checks on the snapshot that is being written, without waiting. An error means that output before
    /// it will never be delivered.
    pub(super) fn poll(&mut self, context: &Context) -> Result<Option<Finished>, String> {
        let Some(pending) = &mut self.pending else { return Ok(None) };
        if let Some(receipt) = &mut pending.receipt {
            let Some(is_delivered) = receipt.now_or_never() else { return Ok(None) };
            if !is_delivered {
                self.pending = None;
                return Err("a queue was discarded before it was delivered".into());
            }
            pending.receipt = None;
        }
        let written = match pending.written.try_recv() {
            Ok(written) => written,
            Err(TryRecvError::Empty) => return Ok(None),
            Err(TryRecvError::Closed) => Err("gpupipe is shutting down".into()),
        };
        let Pending { position, noted_at, .. } = *pending;
        self.pending = None;
        self.has_failed = written.is_err();
        let (span, partition) = (context.appender.meter().span(), self.partition);
        tracing::debug!(parent: span, partition, ?written, "finished a snapshot");
        let stored = written.unwrap_or_else(|cause| {
            context.snapshot_errors.add(1);
            if context.snapshot_error_log.allows() {
                tracing::warn!(
                    parent: span,
                    "cannot write a snapshot to partition {partition} of `{}`, so a takeover may \
                     restart its totals: {cause}. Check that this receiver may write to the topic",
                    context.settings.topic
                );
            }
            Stored::Lost
        });
        Ok(Some(Finished { position, noted_at, stored }))
    }
}
