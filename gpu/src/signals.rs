//! What several figures say together, wherever they were read.

/// A GPU whose kernels run for this share of the time cannot have an SM activity of exactly 0.
const BUSY: f64 = 0.5;

/// A job that has just begun looks silent for a round, since the figures cover different spans.
pub const SILENT_ROUNDS: u32 = 3;

/// Whether the profiling counters have stopped without an error: they read exactly 0 while kernels
/// run. Passed on, those zeros would make a busy GPU look idle.
pub fn is_silent(kernel: Option<f64>, engine: Option<f64>, sm: Option<f64>) -> bool {
    let most = engine.into_iter().chain(sm).reduce(f64::max);
    most == Some(0.0) && kernel.is_some_and(|kernel| kernel >= BUSY)
}

/// The bits of `gpu_throttle_reasons` that say more than that a GPU is idle or was set so.
#[derive(Clone, Copy)]
pub struct Throttling(pub u64);

impl Throttling {
    /// By its power limit, which is normal under full load.
    pub fn by_power_cap(self) -> bool {
        self.0 & 0x4 != 0
    }

    /// By either thermal limit.
    pub fn by_heat(self) -> bool {
        self.0 & 0x60 != 0
    }

    /// By the power brake, or by a hardware slowdown that heat does not explain.
    pub fn by_hardware(self) -> bool {
        self.0 & 0x80 != 0 || self.0 & 0x48 == 0x8
    }
}
