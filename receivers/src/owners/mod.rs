//! Turns reports of which pod or job holds which GPU into `gpu_allocation_ratio`. The `kubelet` and
//! `hpc_jobs` receivers and the `owner` key of `nvml` all use this module.
//!
//! A [`Source`] reports [`Claim`]s, and `resolve` matches the claims to the cards that the GPU
//! receivers have found.
//!
//! Invariants:
//! - A card's shares add up to 1 at most, so sources that feed the same pipelines report to one
//!   [`AllocationTable`](table::AllocationTable).
//! - When a device changes hands, the old allocation's stale marker has the same timestamp as the
//!   new allocation's first point.
//! - A device is free only if every source says so. Otherwise the device has a holder, or a series
//!   that says that its owner is unknown.

mod claim;
mod id;
mod poller;
mod resolve;
mod source;
mod stored;
mod table;
#[cfg(test)]
mod tests;

pub(crate) use claim::{
    Claim, Holder, JOB_LABEL, MAX_CLAIMS, Statement, Unresolved, Usage, remove_blank_labels,
};
pub(crate) use id::{CardId, DeviceId, Form, PartId};
pub(crate) use poller::{disabled, start, start_with_state};
pub(crate) use source::{Answer, Fixed, HOLD, INTERVAL, OWNERS, Settings, Source};
