//! How active a card and each of its partitions are during one span of time.

use gpupipe_gpu::activity::{Activity, is_silent};
use gpupipe_gpu::catalogue::Field;
use smallvec::SmallVec;

use super::accounts::Accounts;
use super::device::{Device, Span};
use super::progress::AccountId;
use super::usage::Usage;

/// A device's activity ratios during one span of time.
#[derive(Clone, Copy, Default)]
pub(super) struct Load {
    kernel: Option<f64>,
    sm: Option<f64>,
    tensor: Option<f64>,
    /// The signals that decide whether the device is billed as busy or idle.
    pub activity: Activity,
}

impl Load {
    fn of_device(device: &Device, span: Span<'_>) -> Self {
        let kernel = span.field(device, Field::KernelActive);
        let engine = span.field(device, Field::EngineActive);
        let sm = span.field(device, Field::SmActive);
        let activity = Activity::new(kernel, engine, sm, device.is_mig);
        let is_profiling_silent = !device.is_mig && is_silent(kernel, engine, sm);
        let tensor =
            if is_profiling_silent { None } else { span.field(device, Field::TensorActive) };
        Self { kernel: activity.kernel(), sm: activity.sm(), tensor, activity }
    }

    /// The load of a whole card: the sum of its partitions' `loads`, weighted by their sizes.
    fn of_partitions(loads: &[Self], partitions: &[Device]) -> Self {
        let sum = |ratio_of: fn(&Self) -> Option<f64>| {
            let mut total = None;
            for (load, partition) in loads.iter().zip(partitions) {
                if let Some(ratio) = ratio_of(load) {
                    *total.get_or_insert(0.0) += ratio * partition.size;
                }
            }
            total
        };
        let kernel = sum(|load| load.kernel);
        let sm = sum(|load| load.sm);
        let best = sum(|load| load.activity.best().map(|(ratio, _)| ratio));
        let activity = Activity::new(kernel, best, sm.and(best), false);
        Self { kernel, sm, tensor: sum(|load| load.tensor), activity }
    }

    /// Adds `seconds` of card time, weighted by each activity signal, to an account.
    pub(super) fn charge(
        self,
        account: AccountId,
        seconds: f64,
        span: Span<'_>,
        accounts: &mut Accounts,
    ) {
        for (usage, ratio) in
            [(Usage::Kernel, self.kernel), (Usage::Sm, self.sm), (Usage::Tensor, self.tensor)]
        {
            if let Some(ratio) = ratio {
                accounts.add(account, usage, ratio * seconds, span.range());
            }
        }
    }
}

/// The loads of all of a card's devices.
pub(super) struct CardLoad {
    /// The whole card's load first, and then each partition's.
    pub devices: SmallVec<[Load; 8]>,
    /// The partitions report their own activity, and the whole card's load is their sum.
    pub is_per_partition: bool,
}

impl CardLoad {
    /// Works out each device's load. When no partition reports activity, partitions other than MIG
    /// instances get the whole card's load.
    pub(super) fn of(devices: &[Device], span: Span<'_>) -> Self {
        let mut loads: SmallVec<[Load; 8]> =
            devices.iter().map(|device| Load::of_device(device, span)).collect();
        let is_per_partition = loads[1..].iter().any(|load| load.activity.best().is_some());
        if is_per_partition {
            loads[0] = Load::of_partitions(&loads[1..], &devices[1..]);
        } else {
            let card_load = loads[0];
            for (load, device) in loads.iter_mut().zip(devices).skip(1) {
                if !device.is_mig {
                    *load = card_load;
                }
            }
        }
        Self { devices: loads, is_per_partition }
    }
}
