//! The verdicts, the advice for each, and the rules that choose a device's workload verdict.

use gpupipe_gpu::activity::{Activity, State, Thresholds, is_silent};
use serde::{Deserialize, Serialize};

use super::config::Config;

/// A finding about a device's workload or health.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize, Serialize)]
pub(super) enum Verdict {
    Idle,
    LooksBusy,
    MemoryBound,
    TensorCoresUnused,
    ComputeBound,
    ThermalThrottling,
    HardwareThrottling,
    PowerCapped,
    EccErrorsRising,
    RemapFailed,
    CriticalXid,
    ProfilingSilent,
}

impl Verdict {
    /// The verdicts about a device's workload. A device has at most one of them at a time.
    const WORKLOAD: [Self; 5] = [
        Self::Idle,
        Self::LooksBusy,
        Self::MemoryBound,
        Self::TensorCoresUnused,
        Self::ComputeBound,
    ];

    /// The `verdict`, `kind` and `action` labels of this verdict's series.
    pub(super) fn labels(self) -> [(&'static str, &'static str); 3] {
        let (name, action) = match self {
            Self::Idle => ("idle", "If it is held, ask its holder to release it."),
            Self::LooksBusy => (
                "looks_busy",
                "Kernels run but use almost none of the GPU: look for a hung collective or a spin-wait, or give the job a smaller device.",
            ),
            Self::MemoryBound => (
                "memory_bound",
                "Nothing is wasted: this is normal for LLM decoding, and only larger batches or smaller weights would speed it up.",
            ),
            Self::TensorCoresUnused => (
                "tensor_cores_unused",
                "If this is deep learning, turn on mixed precision or TF32.",
            ),
            Self::ComputeBound => ("compute_bound", "Nothing to do: the GPU is well used."),
            Self::ThermalThrottling => {
                ("thermal_throttling", "Check the fans, the airflow or coolant, and the heat sink.")
            }
            Self::HardwareThrottling => {
                ("hardware_throttling", "Check the power supplies and their cables.")
            }
            Self::PowerCapped => (
                "power_capped",
                "This is normal at full load; for more speed, raise the power limit if it is below the card's most.",
            ),
            Self::EccErrorsRising => (
                "ecc_errors_rising",
                "Drain the GPU when its job ends, and run the vendor's memory test.",
            ),
            Self::RemapFailed => {
                ("remap_failed", "Take the GPU out of service, and ask the vendor to replace it.")
            }
            Self::CriticalXid => {
                ("critical_xid", "Drain the GPU and reset it; after XID 79, restart the machine.")
            }
            Self::ProfilingSilent => (
                "profiling_silent",
                "Do not trust its SM and tensor figures; restart DCGM or the exporter, and look for another profiler.",
            ),
        };
        let kind = if Self::WORKLOAD.contains(&self) { "workload" } else { "health" };
        [("verdict", name), ("kind", kind), ("action", action)]
    }
}

/// Compares ratios with thresholds, which are relaxed by a margin for a verdict that already holds.
#[derive(Clone, Copy)]
pub(super) struct Hysteresis {
    margin: f64,
}

impl Hysteresis {
    pub(super) fn new(holds: bool, config: &Config) -> Self {
        Self { margin: if holds { config.margin } else { 0.0 } }
    }

    /// Whether `ratio` is known, is not 0, and reaches the relaxed threshold.
    pub(super) fn above(self, ratio: Option<f64>, threshold: f64) -> bool {
        // The tolerance is needed because windows keep their sums in single precision.
        ratio.is_some_and(|ratio| ratio > 0.0 && ratio + 1e-6 >= threshold * (1.0 - self.margin))
    }

    /// Whether `ratio` is known and is under the relaxed threshold.
    fn below(self, ratio: Option<f64>, threshold: f64) -> bool {
        ratio.is_some_and(|ratio| ratio + 1e-6 < threshold * (1.0 + self.margin))
    }
}

/// A device's mean activity ratios over the window.
#[derive(Clone, Copy)]
pub(super) struct Means {
    pub kernel: Option<f64>,
    pub engine: Option<f64>,
    pub sm: Option<f64>,
    pub tensor: Option<f64>,
    pub dram: Option<f64>,
}

impl Means {
    /// Whether the profiling counters read 0 although kernels run.
    pub(super) fn are_silent(self) -> bool {
        is_silent(self.kernel, self.engine, self.sm)
    }

    /// The first workload verdict that fits these means. The thresholds of the `current` verdict
    /// are relaxed by the margin.
    pub(super) fn workload(self, current: Option<Verdict>, config: &Config) -> Option<Verdict> {
        if self.are_silent() {
            return None;
        }
        let Self { kernel, engine, sm, tensor, dram } = self;
        let mut thresholds: Thresholds = config.thresholds();
        if current == Some(Verdict::Idle) {
            thresholds.idle_below *= 1.0 + config.margin;
        } else if current == Some(Verdict::LooksBusy) {
            thresholds.kernel_busy_above *= 1.0 - config.margin;
            thresholds.sm_idle_below *= 1.0 + config.margin;
        }
        match Activity::new(kernel, engine, sm, false).classify(&thresholds) {
            Some(State::Idle) => return Some(Verdict::Idle),
            Some(State::LooksBusy) => return Some(Verdict::LooksBusy),
            Some(State::Working) | None => {}
        }

        let hysteresis = |verdict| Hysteresis::new(current == Some(verdict), config);
        let memory = hysteresis(Verdict::MemoryBound);
        if memory.above(dram, config.dram_busy_above)
            && memory.below(tensor.or(Some(0.0)), config.tensor_busy_above)
        {
            return Some(Verdict::MemoryBound);
        }
        let unused = hysteresis(Verdict::TensorCoresUnused);
        if unused.above(sm, config.sm_working_above)
            && unused.below(tensor, config.tensor_idle_below)
        {
            return Some(Verdict::TensorCoresUnused);
        }
        let compute = hysteresis(Verdict::ComputeBound);
        let is_compute_bound = compute.above(tensor, config.tensor_busy_above)
            || compute.above(sm, config.sm_busy_above);
        if is_compute_bound { Some(Verdict::ComputeBound) } else { None }
    }
}
