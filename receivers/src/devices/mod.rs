//! GPU collection that survives failing hardware, shared by the `nvml`, `dcgm` and `amd` receivers.
//!
//! A receiver supplies a [`Driver`], which opens a [`Session`], which has a [`Probe`] for each GPU.
//! At every interval each probe makes a [`Report`], and the [`Node`](node::Node) turns the reports
//! into series.
//!
//! Invariants:
//! - A call into a driver can hang and cannot be cancelled. So the session has one thread and each
//!   probe another, a thread that is stuck is given no more work, and async code never calls into a
//!   driver, not even by dropping something.
//! - A reading that is missing or late gives no point, and its series gets a stale marker: never a
//!   0, and never the old value.
//! - Receivers that feed the same pipelines report to one node, so a metric or an XID that two
//!   receivers see goes out once.
//! - XID counts outlast a restart and a reload, and the kernel log is read on from the last XID that
//!   was counted.
//! - Each card of a machine gets a different `gpu_uuid`, whatever the driver reports.

mod address;
mod card;
mod checkpoint;
mod collector;
mod driver;
mod ffi;
mod hardware;
mod history;
mod identity;
mod kernel_log;
mod lane;
mod layout;
mod node;
mod rate;
mod report;
mod series;
mod silence;
mod status_log;
mod stored;
mod supervisor;
#[cfg(test)]
mod tests;
mod xids;

pub(crate) use address::PciAddress;
pub(crate) use checkpoint::SharedState;
pub(crate) use collector::{Settings, node_name, start};
pub(crate) use driver::{
    Driver, DriverGuard, Kind, MAX_GPUS, NVIDIA_GPUS, Probe, Session, SharedProbe,
};
pub(crate) use ffi::{c_text, loader_message, resolve_library};
pub(crate) use hardware::{CardList, Hardware};
pub(crate) use identity::Identity;
pub(crate) use kernel_log::KernelLog;
pub(crate) use lane::Lane;
pub(crate) use layout::{Instance, Layout, Part, Process};
pub(crate) use rate::Rate;
pub(crate) use report::{Key, MetricRef, Missing, Profiling, Report, State, sum_counters};
pub(crate) use series::{Due, LiveSeries, Output, WantedSeries};
pub(crate) use silence::SilenceDetector;
pub(crate) use supervisor::{STUCK, Supervisor};
pub(crate) use xids::{XidEvent, XidInbox};
