//! A card's names, partitions and processes, as the receivers that find its holders need them.

use std::sync::Arc;

use gpupipe_gpu::partition;
use gpupipe_model::Labels;

use super::address::PciAddress;

/// A MIG GPU instance. The driver reuses ids, so the profile is part of an instance's identity.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Instance {
    pub id: u32,
    pub profile: Arc<str>,
}

/// A hardware partition that can be given to a pod or a job.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Part {
    /// The partition's MIG instance. `None` on AMD, where every metric is of the whole card.
    pub instance: Option<Instance>,
    pub compute_instance: Option<u32>,
    /// The names that device plugins use for the partition. DCGM reports no such name.
    pub names: Vec<String>,
    /// The partition's share of the card's compute, from 0 to 1.
    pub share: f64,
}

impl Part {
    /// The partition that covers a whole MIG instance on a card of this model.
    pub(crate) fn of(instance: &Instance, model: &str) -> Self {
        let share = partition::share(model, &instance.profile).unwrap_or_default();
        Self { instance: Some(instance.clone()), share, ..Self::default() }
    }
}

/// One process's use of a card or of a MIG instance.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Process {
    pub pid: u32,
    pub instance: Option<Instance>,
    pub bytes: Option<f64>,
    pub kernel_active: Option<f64>,
}

/// A card as it was last seen. A layout outlasts a fault, since a pod goes on holding a lost GPU.
#[derive(Clone, Debug, Default)]
pub(crate) struct Layout {
    /// The device labels of the card's series.
    pub labels: Labels,
    /// The card's `gpu_uuid` label, which no other card of the machine has.
    pub uuid: String,
    /// The UUID that the driver reports, which device plugins use. Several cards can share one.
    pub driver_uuid: String,
    pub index: Option<u32>,
    pub minor: Option<u32>,
    pub address: Option<PciAddress>,
    pub is_amd: bool,
    /// The card's partitions. Empty for a card that is not partitioned.
    pub parts: Vec<Part>,
    /// The processes on the card. `None` unless the last reading listed every process.
    pub processes: Option<Vec<Process>>,
}
