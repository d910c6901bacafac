//! NVIDIA's XID error codes.

/// The codes after which a GPU needs a reset or a repair. Their counters exist at 0 from the
/// start, or `increase()` would miss the first event.
pub const CRITICAL: [u32; 13] = [48, 62, 64, 74, 79, 95, 109, 110, 119, 120, 136, 140, 143];

/// A double-bit memory error.
pub const DOUBLE_BIT_ECC: u32 = 48;
/// The GPU has fallen off the bus.
pub const FELL_OFF_BUS: u32 = 79;
