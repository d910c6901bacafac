//! What the engine takes from outside, so that a test can simulate it.

use std::sync::Arc;
use std::time::Duration;

use gpupipe_model::Timestamp;
use tokio::time::Instant;

use super::recipe::ProcessorFactory;
use crate::disk::{Disk, LocalDisk};
use crate::memory::Memory;
use crate::metrics::Registry;
use crate::ticker;

/// Reads the wall clock.
pub type Clock = Arc<dyn Fn() -> Timestamp + Send + Sync>;

/// The engine's surroundings.
#[derive(Clone)]
pub struct Environment {
    /// The wall clock. The engine's timers are tokio's.
    pub clock: Clock,
    /// The instant with which the engine's periodic work aligns.
    pub timer_epoch: Instant,
    /// The file system that holds `state_dir`.
    pub disk: Arc<dyn Disk>,
    /// Gives the id of a new input log, which no earlier log may have had.
    pub new_log_id: Arc<dyn Fn() -> u64 + Send + Sync>,
    /// Names the time since the machine last started. Writes that were not synced outlast a process
    /// only within one boot.
    pub boot_id: String,
    /// The longest time between two snapshots.
    pub snapshot_interval: Duration,
    /// Builds the processors of a snapshot or a log.
    pub processor_factory: ProcessorFactory,
    /// The process's memory limit and usage.
    pub memory: Memory,
    /// The process's own metrics.
    pub registry: Registry,
}

impl Environment {
    /// The real clock and disk.
    pub fn real(processor_factory: ProcessorFactory, memory: Memory, registry: Registry) -> Self {
        Self {
            clock: Arc::new(Timestamp::now),
            timer_epoch: ticker::epoch(),
            disk: Arc::new(LocalDisk),
            new_log_id: Arc::new(|| fastrand::u64(..)),
            boot_id: std::fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default(),
            snapshot_interval: Duration::from_secs(300),
            processor_factory,
            memory,
            registry,
        }
    }

    pub(super) fn now(&self) -> Timestamp {
        (self.clock)()
    }
}
