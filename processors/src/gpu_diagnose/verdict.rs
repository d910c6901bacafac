//! The verdicts, what to do about each, and how a workload's is reached.

use gpupipe_gpu::signals::is_silent;

use super::Config;

#[derive(Clone, Copy, Debug, PartialEq)]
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
    /// A device has one of these at most: the first that fits.
    const WORKLOAD: [Self; 5] = [
        Self::Idle,
        Self::LooksBusy,
        Self::MemoryBound,
        Self::TensorCoresUnused,
        Self::ComputeBound,
    ];

    /// Its `verdict`, `kind` and `action` labels.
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

/// Compares with thresholds, which give way to a verdict that already holds.
#[derive(Clone, Copy)]
pub(super) struct Judge(f64);

impl Judge {
    pub(super) fn new(holds: bool, config: &Config) -> Self {
        Self(if holds { config.margin } else { 0.0 })
    }

    pub(super) fn above(self, ratio: Option<f64>, threshold: f64) -> bool {
        // Windows keep their sums in single precision.
        ratio.is_some_and(|ratio| ratio > 0.0 && ratio + 1e-6 >= threshold * (1.0 - self.0))
    }

    fn below(self, ratio: Option<f64>, threshold: f64) -> bool {
        ratio.is_some_and(|ratio| ratio + 1e-6 < threshold * (1.0 + self.0))
    }
}

/// A device's mean activities.
#[derive(Clone, Copy)]
pub(super) struct Means {
    pub kernel: Option<f64>,
    pub engine: Option<f64>,
    pub sm: Option<f64>,
    pub tensor: Option<f64>,
    pub dram: Option<f64>,
}

impl Means {
    pub(super) fn are_silent(self) -> bool {
        is_silent(self.kernel, self.engine, self.sm)
    }

    pub(super) fn workload(self, current: Option<Verdict>, config: &Config) -> Option<Verdict> {
        let Self { kernel, engine, sm, tensor, dram } = self;
        let kernel = kernel.or(engine);
        let fits = |verdict: &Verdict| {
            let judge = Judge::new(current == Some(*verdict), config);
            match verdict {
                Verdict::Idle => {
                    judge.below(kernel.into_iter().chain(sm).reduce(f64::max), config.idle_below)
                }
                Verdict::LooksBusy => {
                    judge.above(kernel, config.kernel_busy_above)
                        && judge.below(sm, config.sm_idle_below)
                }
                Verdict::MemoryBound => {
                    judge.above(dram, config.dram_busy_above)
                        && judge.below(tensor.or(Some(0.0)), config.tensor_busy_above)
                }
                Verdict::TensorCoresUnused => {
                    judge.above(sm, config.sm_working_above)
                        && judge.below(tensor, config.tensor_idle_below)
                }
                _ => {
                    judge.above(tensor, config.tensor_busy_above)
                        || judge.above(sm, config.sm_busy_above)
                }
            }
        };
        Verdict::WORKLOAD.into_iter().find(fits).filter(|_| !self.are_silent())
    }
}
