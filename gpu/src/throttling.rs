//! Why a GPU's clocks are held down.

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
