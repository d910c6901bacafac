//! The labels of `gpu_allocation_ratio`: those that name a device, and those that name its holder.

use gpupipe_pipeline::config::ConfigError;
use serde::{Deserialize, Serialize};

/// The labels that identify a device: four for the card, and two more for a MIG instance.
pub const DEVICE_LABELS: [&str; 6] =
    ["node", "gpu", "gpu_uuid", "model", "gpu_instance", "mig_profile"];

/// The labels that identify a holder. A config can add pod labels to these.
pub const OWNER_LABELS: [&str; 4] = ["namespace", "pod", "container", "hpc_job"];

/// The label that says how a device is held.
pub const SHARING_LABEL: &str = "sharing";

/// How a device is held.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize, Serialize)]
pub enum Sharing {
    /// One holder has the whole card.
    Exclusive,
    /// One holder has a hardware partition of the card.
    Mig,
    /// Several holders use the device in turn.
    TimeSliced,
    /// Several holders use the device at once, through NVIDIA's Multi-Process Service.
    Mps,
    /// Whether the device is held or free is not known. Such a series names no holder.
    Unknown,
}

impl Sharing {
    /// The value of the `sharing` label.
    pub fn label_value(self) -> &'static str {
        match self {
            Self::Exclusive => "exclusive",
            Self::Mig => "mig",
            Self::TimeSliced => "time_sliced",
            Self::Mps => "mps",
            Self::Unknown => "unknown",
        }
    }
}

/// Whether `id` names a batch job. Sites write 0 to mark a free GPU, and Slurm never gives that id.
pub fn is_job_id(id: &str) -> bool {
    id.trim().parse::<f64>().map_or(!id.trim().is_empty(), |number| number != 0.0)
}

/// The reason why `name` cannot be used as an extra label of a holder. `None` if the name is
/// allowed.
pub fn label_name_problem(name: &str) -> Option<&'static str> {
    let is_plain = |c: char| c.is_ascii_alphanumeric() || c == '_';
    if !name.chars().all(is_plain)
        || name.starts_with("__")
        || name.chars().next().is_none_or(|first| first.is_ascii_digit())
    {
        Some("is not a label name; use letters, digits and underscores")
    } else if DEVICE_LABELS.contains(&name) || name == SHARING_LABEL {
        Some("is a label that gpupipe sets itself")
    } else {
        None
    }
}

/// Returns an error for the config key `key` if any of `names` cannot be a label of a holder.
pub fn check_labels<'a>(
    key: &'static str,
    names: impl IntoIterator<Item = &'a String>,
) -> Result<(), ConfigError> {
    for name in names {
        if let Some(reason) = label_name_problem(name) {
            return Err(ConfigError::new(key, format!("`{name}` {reason}"), "rename it"));
        }
    }
    Ok(())
}
