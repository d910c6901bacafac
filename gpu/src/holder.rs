//! The labels of `gpu_allocation_ratio`: those that name a device, and those that name its holder.

use gpupipe_pipeline::config::ConfigError;

/// What names a card, and then what a MIG instance adds.
pub const DEVICE_LABELS: [&str; 6] =
    ["node", "gpu", "gpu_uuid", "model", "gpu_instance", "mig_profile"];

/// What names a holder. Chosen pod labels come on top.
pub const OWNER_LABELS: [&str; 4] = ["namespace", "pod", "container", "hpc_job"];

/// The label that says how a device is held.
pub const SHARING_LABEL: &str = "sharing";

/// How a device is held.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Sharing {
    /// A whole card, by one holder.
    Exclusive,
    /// A hardware partition, by one holder.
    Mig,
    /// By several in turn.
    TimeSliced,
    /// By several at once, through NVIDIA's Multi-Process Service.
    Mps,
    /// It may be held or free: there is no telling. Such a series names no holder.
    Unknown,
}

impl Sharing {
    /// The value of its label.
    pub fn word(self) -> &'static str {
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
    id.chars().any(|c| c != '0')
}

/// Why `name` cannot be one more label of a holder, if it cannot.
pub fn refuse_label(name: &str) -> Option<&'static str> {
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

/// Refuses names, under `key` in a config, that a holder's labels cannot have.
pub fn check_labels<'a>(
    key: &'static str,
    names: impl IntoIterator<Item = &'a String>,
) -> Result<(), ConfigError> {
    match names.into_iter().find_map(|name| Some((name, refuse_label(name)?))) {
        Some((name, why)) => Err(ConfigError::new(key, format!("`{name}` {why}"), "rename it")),
        None => Ok(()),
    }
}
