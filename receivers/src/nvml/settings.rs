//! The settings that the NVML driver and each of its probes work with.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

/// NVML as a [`Driver`](crate::devices::Driver): where its library is, and what to read.
#[derive(Clone)]
pub(crate) struct Nvml {
    pub library: PathBuf,
    pub interval: Duration,
    /// Whether each process on a GPU gets separate series.
    pub processes: bool,
    /// Whether another receiver needs the list of processes, even if `processes` is off.
    pub wants_processes: Arc<AtomicBool>,
}
