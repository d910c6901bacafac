//! What a source of owners reports: claims that a pod or a job holds a device.

use std::collections::BTreeMap;

use gpupipe_gpu::holder::Sharing;
use gpupipe_gpu::holder::is_job_id;

use super::id::DeviceId;
use crate::devices::Instance;

/// The most claims that one source may make. A source that reports more is broken.
pub(crate) const MAX_CLAIMS: usize = 4096;

/// The label that holds a scheduler's job id.
pub(crate) const JOB_LABEL: &str = "hpc_job";

/// The labels that name a pod or job that holds a device.
pub(crate) type Holder = BTreeMap<String, String>;

/// Removes the labels that name nobody: empty labels, and a job id of 0.
pub(crate) fn remove_blank_labels(holder: &mut Holder) {
    holder.retain(|name, value| {
        let is_blank = value.is_empty() || name == JOB_LABEL && !is_job_id(value);
        !is_blank
    });
}

/// The reason why a claim's device id could not be matched to a device.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Unresolved {
    UnknownForm,
    NotFound,
    Ambiguous,
    NeedsApiServer,
}

impl Unresolved {
    /// The `reason` label of the series that reports an unresolved claim.
    pub(super) fn reason(self) -> &'static str {
        match self {
            Self::UnknownForm => "unknown_form",
            Self::NotFound => "not_found",
            Self::Ambiguous => "ambiguous",
            Self::NeedsApiServer => "needs_api_server",
        }
    }

    /// The explanation of an unresolved claim in the log.
    pub(super) fn advice(self) -> &'static str {
        match self {
            Self::UnknownForm => "this is no form of id that gpupipe knows",
            Self::NotFound => {
                "no GPU receiver lists it. If it is a MIG instance, that takes `nvml` with the \
                 right to see them"
            }
            Self::Ambiguous => "it fits several devices",
            Self::NeedsApiServer => {
                "only the API server can tell which GPU that is, and it has not"
            }
        }
    }
}

/// A source's report that one holder has one device.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Claim {
    pub holder: Holder,
    /// The device's id, as the source wrote it.
    pub id: String,
    pub device: Result<DeviceId, Unresolved>,
    /// Whether other holders may be given the same device.
    pub is_shared: bool,
    /// False if the device could be something else, such as a network card. Such a claim is ignored
    /// if it matches no GPU.
    pub is_gpu: bool,
    /// The reason to report if the claim stays unresolved, when the source knows the root cause.
    pub root_cause: Option<Unresolved>,
}

impl Claim {
    pub(crate) fn new(holder: Holder, id: &str, device: Result<DeviceId, Unresolved>) -> Self {
        Self { holder, id: id.into(), device, is_shared: false, is_gpu: true, root_cause: None }
    }
}

/// The memory and activity of one holder's processes on a shared device.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Usage {
    pub uuid: String,
    pub instance: Option<Instance>,
    pub holder: Holder,
    pub bytes: Option<f64>,
    pub kernel_active: Option<f64>,
}

/// Everything that a source reports in one look-up.
#[derive(Clone, Debug)]
pub(crate) struct Statement {
    pub claims: Vec<Claim>,
    /// How a device with several holders is shared. Device ids do not show the way of sharing.
    pub shared_by: Sharing,
    pub usages: Vec<Usage>,
}

impl From<Vec<Claim>> for Statement {
    fn from(claims: Vec<Claim>) -> Self {
        Self { claims, shared_by: Sharing::TimeSliced, usages: Vec::new() }
    }
}
