//! NVIDIA's XID error codes: what each means, how bad it is, and what to do first.

use serde::{Deserialize, Serialize};

/// The XID codes after which a GPU always needs a reset or a repair. Their counters are reported as
/// 0 before any error, since PromQL's `increase()` could miss the first error of a counter that
/// began at 1.
pub const CRITICAL: [u32; 13] = [48, 62, 64, 74, 79, 95, 109, 110, 119, 120, 136, 140, 143];

/// The XID code for a double-bit memory error.
pub const DOUBLE_BIT_ECC: u32 = 48;
/// The XID code for a GPU that has fallen off the bus.
pub const FELL_OFF_BUS: u32 = 79;
/// The XID code for a change of the driver's recovery action. Unless its message names an action,
/// it is as severe as the error that caused it.
pub const RECOVERY_ACTION: u32 = 154;

/// How bad an XID is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize, Serialize)]
pub enum Severity {
    /// The XID needs no action.
    Info,
    /// An application's fault, or an early sign. The GPU goes on working.
    Warning,
    /// The GPU needs a reset or a repair.
    Critical,
}

impl Severity {
    /// The value of the `severity` label.
    pub fn label_value(self) -> &'static str {
        match self {
            Self::Info => "info",
            Self::Warning => "warning",
            Self::Critical => "critical",
        }
    }
}

/// The severity and meaning of an XID code, and the first thing to do about it.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub struct Xid {
    pub severity: Severity,
    pub meaning: &'static str,
    pub action: &'static str,
}

/// Whether the severity of this XID code can only be read from its line in the kernel log.
pub fn is_graded_in_log(code: u32) -> bool {
    matches!(code, 144..=150 | RECOVERY_ACTION)
}

/// The severity of an XID, from the `message` that follows its code in the kernel log. `None` if
/// the message does not change the code's usual severity.
pub fn grade(code: u32, message: &str) -> Option<Severity> {
    let action = message.rsplit_once(" to ").map_or("", |(_, action)| action);
    match code {
        144..=150 if message.contains("Nonfatal") => Some(Severity::Warning),
        RECOVERY_ACTION if action.contains("None") => Some(Severity::Info),
        RECOVERY_ACTION if action.contains("Reset") || action.contains("Reboot") => {
            Some(Severity::Critical)
        }
        _ => None,
    }
}

/// Describes an XID code. An unknown code is a warning.
pub fn describe(code: u32) -> Xid {
    use Severity::{Critical, Info, Warning};
    const APPLICATION: &str =
        "restart the application, and suspect the GPU if other jobs get it too";
    const RESET: &str = "drain the GPU and reset it";
    const LINK: &str = "drain the GPU, reset it, and inspect the link";
    const WATCH: &str = "report it to the vendor if it goes on";
    const NOTHING: &str = "nothing needs doing";
    let (severity, meaning, action) = match code {
        13 => (Warning, "engine exception", APPLICATION),
        31 => (Warning, "page fault", APPLICATION),
        32 => (Warning, "bad command stream", APPLICATION),
        43 => (Info, "an application stopped", NOTHING),
        45 => (Info, "clean-up after another error", "follow the other XID, if there is one"),
        48 => (Critical, "double-bit memory error", RESET),
        62 => (Critical, "micro-controller halt", RESET),
        63 => (Info, "memory row remapped", "it takes effect at the next reset"),
        64 => (Critical, "row remapping failed", "reset the GPU, and contact the vendor"),
        68 => (Warning, "decoder exception", APPLICATION),
        74 => (Critical, "NVLink error", LINK),
        79 => (Critical, "the GPU fell off the bus", "restart the machine"),
        92 => (Warning, "many single-bit memory errors", WATCH),
        94 => (Warning, "contained memory error", "restart the application"),
        95 => (Critical, "uncontained memory error", RESET),
        109 => (Critical, "context switch timeout", RESET),
        110 => (Critical, "security fault", RESET),
        119 => (Critical, "firmware timeout", RESET),
        120 => (Critical, "firmware error", RESET),
        121 => (Warning, "chip-to-chip link error", WATCH),
        136 => (Critical, "link training failed", RESET),
        140 => (Critical, "unrecovered memory error", RESET),
        143 => (Critical, "initialisation failed", RESET),
        144..=150 => (Critical, "NVLink 5 error", LINK),
        154 => (Warning, "the recovery action changed", "do what its line in `dmesg` names"),
        171 | 172 => (Critical, "detail of a double-bit memory error", RESET),
        _ => (Warning, "unknown error", "look it up in NVIDIA's XID catalogue"),
    };
    Xid { severity, meaning, action }
}
