//! Why a GPU's clocks are held down.

use serde::{Deserialize, Serialize};

/// A value of the `gpu_throttle_reasons` bit mask. The methods ignore the bits that only say that a
/// GPU is idle or that its clocks were set by hand.
#[derive(Clone, Copy, Deserialize, Serialize)]
pub struct Throttling(pub u64);

impl Throttling {
    /// Whether the power limit holds the clocks down, which is normal under full load.
    pub fn by_power_cap(self) -> bool {
        self.0 & 0x4 != 0
    }

    /// Whether the software or the hardware thermal limit holds the clocks down.
    pub fn by_heat(self) -> bool {
        self.0 & 0x60 != 0
    }

    /// Whether the clocks are held down by the power brake, or by a hardware slowdown that heat
    /// does not explain.
    pub fn by_hardware(self) -> bool {
        self.0 & 0x80 != 0 || self.0 & 0x48 == 0x8
    }
}
