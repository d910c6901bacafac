//! What the `nvml`, `dcgm` and `amd` receivers share: collection that survives sick hardware.
//!
//! A receiver supplies a [`Driver`], which opens a [`Session`], which has a [`Probe`] for each GPU.
//!
//! Invariants:
//! - A call into a driver can hang and cannot be cancelled. So the session has one thread and each
//!   probe another, a thread that is stuck is given no more work, and async code never calls into a
//!   driver, not even by dropping something.
//! - A reading that is missing or late gives no point, and its series gets a stale marker: never a
//!   0, and never the old value.
//! - Receivers that feed the same pipelines report to one [`Node`](node::Node), so a figure or an
//!   XID that two of them see goes out once.

mod address;
mod card;
mod collector;
mod kernel_log;
mod lane;
mod layout;
mod node;
mod rate;
mod report;
mod series;
mod silence;
mod supervisor;
mod xids;

use std::path::{Path, PathBuf};
use std::sync::Arc;

pub(crate) use address::PciAddress;
pub(crate) use collector::{Settings, node_name, start};
use gpupipe_pipeline::component::Context;
pub(crate) use kernel_log::KernelLog;
pub(crate) use lane::Lane;
pub(crate) use layout::{Census, Hardware, Layout, Part, Process};
use parking_lot::Mutex;
pub(crate) use rate::Rate;
pub(crate) use report::{
    Figure, Identity, Instance, Key, Missing, Profiling, Report, State, sum_of_parts,
};
pub(crate) use series::{Due, Out, Series, Wanted};
pub(crate) use silence::Silence;
pub(crate) use supervisor::{STUCK, Supervisor};
pub(crate) use xids::{Inbox, Sighting};

/// More than any machine has. It bounds the threads.
pub(crate) const MAX_GPUS: usize = 64;

/// What `nvml` and `dcgm` both read.
pub(crate) const NVIDIA_GPUS: &str = "NVIDIA's GPUs";

/// The kinds of receiver, in the order in which their readings are preferred.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Kind {
    Nvml,
    Dcgm,
    Amd,
}

/// Whatever keeps a driver open has a copy of this, and drops it last. While there are copies, the
/// driver has not been let go.
pub(crate) type Hold = Arc<()>;

pub(crate) type SharedProbe = Arc<Mutex<dyn Probe>>;

/// A way to reach GPUs.
pub(crate) trait Driver: Send + 'static {
    /// XIDs go to `inbox` as they are found. The error says what is wrong and what to do.
    fn open(&mut self, hold: &Hold, inbox: &Inbox) -> Result<Box<dyn Session>, String>;
}

/// An open driver. It closes once this and its probes are dropped.
pub(crate) trait Session: Send {
    fn probes(&self) -> &[SharedProbe];

    /// Whether it must be opened anew. Asked once a round.
    fn is_broken(&mut self) -> bool;

    /// Why it gives no readings though it is open.
    fn trouble(&self) -> Option<String> {
        None
    }

    /// Hands over the profiling counters, or takes them back. False if it has no need to.
    fn set_paused(&mut self, _paused: bool) -> Result<bool, String> {
        Ok(false)
    }
}

/// Reads one GPU. When dropped, it hands in the XIDs that it has not yet.
pub(crate) trait Probe: Send {
    fn read(&mut self) -> Report;
}

/// A bare file name is left for the system's loader to find.
pub(crate) fn resolve_library(library: &Path, context: &Context<'_>) -> PathBuf {
    if library.components().count() > 1 { context.resolve(library) } else { library.into() }
}

/// The loader's own words, without those that wrap them.
pub(crate) fn loader_message(error: &libloading::Error) -> String {
    std::error::Error::source(error).unwrap_or(error).to_string()
}

/// The text in a C buffer, which need not end in a NUL.
pub(crate) fn c_text(buffer: &[u8]) -> String {
    let text = buffer.split(|&byte| byte == 0).next().unwrap_or_default();
    String::from_utf8_lossy(text).trim().into()
}
