//! The traits that a GPU receiver implements to reach its vendor's driver.

use std::sync::Arc;

use parking_lot::Mutex;

use super::report::Report;
use super::xids::XidInbox;

/// The most GPUs that a receiver reads, which bounds its threads. No machine has so many.
pub(crate) const MAX_GPUS: usize = 64;

/// The name, in messages, of the hardware that the `nvml` and `dcgm` receivers both read.
pub(crate) const NVIDIA_GPUS: &str = "NVIDIA's GPUs";

/// The kinds of GPU receiver, in the order in which their readings are preferred.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Kind {
    Nvml,
    Dcgm,
    Amd,
}

/// A reference count of the objects that keep a driver open. Each such object holds a clone and
/// drops the clone last, so the driver is closed once only the supervisor's guard is left.
pub(crate) type DriverGuard = Arc<()>;

pub(crate) type SharedProbe = Arc<Mutex<dyn Probe>>;

/// A way to reach GPUs: NVML, DCGM or AMD's sysfs files.
pub(crate) trait Driver: Send + 'static {
    /// Opens the driver and lists its GPUs. The session's probes put XIDs in `inbox` as they find
    /// them. The error says what is wrong and what to do.
    fn open(&mut self, guard: &DriverGuard, inbox: &XidInbox) -> Result<Box<dyn Session>, String>;
}

/// An open driver. The driver closes once the session and all its probes are dropped.
pub(crate) trait Session: Send {
    fn probes(&self) -> &[SharedProbe];

    /// Whether the session must be closed and opened again. Called once in each interval.
    fn is_broken(&mut self) -> bool;

    /// The reason why the driver gives no readings although it is open, if that is so.
    fn problem(&self) -> Option<String> {
        None
    }

    /// Frees the profiling counters for another profiler, or takes the counters back. Returns
    /// false if this driver blocks no profiler, and so has nothing to pause.
    fn set_paused(&mut self, _paused: bool) -> Result<bool, String> {
        Ok(false)
    }
}

/// Reads one GPU. When dropped, a probe puts its remaining XIDs in the inbox.
pub(crate) trait Probe: Send {
    fn read(&mut self) -> Report;
}
