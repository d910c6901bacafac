//! The stored form of a node's XID counts. Field names are part of the format.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Instant;

use gpupipe_gpu::xid::Severity;
use gpupipe_model::Timestamp;
use serde::{Deserialize, Serialize};

/// What a node hands to its successor, after a restart or a reload.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct StoredNode {
    /// Rises with every change. Each of a node's receivers stores a copy, and the newest counts.
    pub revision: u64,
    /// The kernel's id of the boot in which this was stored. Empty if it could not be read.
    pub boot_id: String,
    pub cards: Vec<StoredCard>,
    /// How far each receiver has counted its kernel log, by the receiver's name.
    pub log_cursors: BTreeMap<String, LogCursor>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct StoredCard {
    /// The card's `gpu_uuid`, or the PCI address of a card that only the kernel log has mentioned.
    pub id: String,
    pub counts: Vec<StoredCount>,
    pub last_xid: Option<u32>,
    /// The newest events, which another source may still report.
    pub recent: Vec<StoredEvent>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct StoredCount {
    pub code: u32,
    #[serde(with = "SeverityName")]
    pub severity: Severity,
    pub count: u64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct StoredEvent {
    pub code: u32,
    #[serde(with = "SeverityName")]
    pub severity: Severity,
    pub from: Timestamp,
    pub to: Timestamp,
    /// The names of the receivers whose drivers have reported the event.
    pub drivers: Vec<String>,
    /// The names of the receivers whose kernel logs have reported the event.
    pub logs: Vec<String>,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "Severity")]
enum SeverityName {
    Info,
    Warning,
    Critical,
}

/// A place in a kernel log. Every XID before it has been counted, and none after it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct LogCursor {
    pub path: PathBuf,
    pub position: LogPosition,
    /// A time before which nothing after the position was written.
    pub time: Timestamp,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) enum LogPosition {
    /// The sequence number of the next record of `/dev/kmsg`, which starts anew at each boot.
    Record { boot_id: String, next: u64 },
    /// The start of the next line of a text file.
    Line { inode: u64, offset: u64 },
}

/// The kernel's id of this boot, or an empty string if it cannot be read.
pub(super) fn boot_id() -> String {
    let text = std::fs::read_to_string("/proc/sys/kernel/random/boot_id");
    text.unwrap_or_default().trim().to_owned()
}

/// The wall clock's time at a past instant.
pub(super) fn wall_time(instant: Instant) -> Timestamp {
    Timestamp::now() - instant.elapsed()
}

/// The instant of a past time of the wall clock.
pub(super) fn instant(time: Timestamp) -> Instant {
    let now = Instant::now();
    now.checked_sub(Timestamp::now().since(time)).unwrap_or(now)
}
