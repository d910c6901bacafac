//! What a card remembers about each of its holders and partitions.

use gpupipe_gpu::catalogue::Field;
use gpupipe_model::Timestamp;
use gpupipe_model::store::SeriesId;
use serde::{Deserialize, Serialize};

use super::line::Instance;
use super::owner::Owner;
use super::presence::Presence;

/// A device field of which dcgm-exporter can also give each pod's usage.
pub(super) struct UsageField {
    /// The field for the whole device.
    pub device: Field,
    /// The field under which one holder's usage is emitted.
    pub allocation: Field,
}

/// The fields that dcgm-exporter measures for each process on a shared GPU.
pub(super) const USAGE_FIELDS: [UsageField; 2] = [
    UsageField { device: Field::MemoryUsed, allocation: Field::AllocationMemory },
    UsageField { device: Field::KernelActive, allocation: Field::AllocationKernelActive },
];

/// The index of a device field in [`USAGE_FIELDS`]. `None` for a field that is not per process.
pub(super) fn usage_index(field: Option<Field>) -> Option<usize> {
    USAGE_FIELDS.iter().position(|usage| Some(usage.device) == field)
}

/// A MIG instance or an AMD compute partition of a card.
#[derive(Deserialize, Serialize)]
pub(super) struct Partition {
    pub instance: Instance,
    pub presence: Presence,
}

/// The last value that a holder's line gave for one of the [`USAGE_FIELDS`].
#[derive(Clone, Copy, Deserialize, Serialize)]
pub(super) struct Usage {
    /// The position in the card of the output that has the same field for the whole device.
    pub output: usize,
    pub time: Timestamp,
    pub value: f64,
}

/// A cached `gpu_allocation_*` series of a holder.
#[derive(Clone, Copy)]
pub(super) struct AllocationSeries {
    /// The value of the series' `sharing` label. If the way in which the device is shared changes,
    /// the cached series is replaced.
    pub sharing: &'static str,
    pub series: SeriesId,
}

/// A pod or a job that holds a card, or one of the card's partitions.
#[derive(Deserialize, Serialize)]
pub(super) struct Holder {
    pub owner: Owner,
    /// The position in the card of the partition that is held. `None` if the whole card is held.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub partition: Option<usize>,
    pub presence: Presence,
    /// The holder's usage, in the order of [`USAGE_FIELDS`].
    pub usage: [Option<Usage>; 2],
    /// The holder's `gpu_allocation_ratio` series, then its series for each of [`USAGE_FIELDS`].
    #[serde(skip)]
    pub series: [Option<AllocationSeries>; 3],
}

impl Holder {
    pub(super) fn new(owner: Owner, partition: Option<usize>) -> Self {
        Self {
            owner,
            partition,
            presence: Presence::default(),
            usage: [None; 2],
            series: [None; 3],
        }
    }
}
