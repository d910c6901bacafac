//! The interface of a source of owners, such as the kubelet or a directory of job files.

use std::time::Duration;

use super::claim::{Claim, Holder, Statement};
use super::id::{CardId, DeviceId};
use crate::devices::Hardware;

/// The name, in messages, of what the `kubelet` and `hpc_jobs` receivers read.
pub(crate) const OWNERS: &str = "who holds the GPUs";

/// The default time between two look-ups of the owners.
pub(crate) const INTERVAL: Duration = Duration::from_secs(10);
/// The default time for which the last known owners are kept while look-ups fail.
pub(crate) const HOLD: Duration = Duration::from_secs(30);

/// The result of one look-up of the owners.
pub(crate) enum Answer {
    Known(Statement),
    /// The source answered, but its answer cannot be trusted yet, as just after a kubelet restart.
    Unsure,
    /// The look-up failed. The text says what is wrong and what to do.
    Failed(String),
}

/// Something that knows which pods or jobs hold the GPUs.
pub(crate) trait Source: Send + 'static {
    /// Looks up the current owners. The future must complete within seconds.
    fn ask(&mut self, hardware: &Hardware) -> impl Future<Output = Answer> + Send;
}

/// The settings that all sources of owners have in common.
pub(crate) struct Settings {
    pub interval: Duration,
    /// How long the last known owners are kept while look-ups fail.
    pub hold: Duration,
    /// The `node` label of series that belong to no known card.
    pub node: String,
    /// Whether the source reports a `gpu_source_up` series.
    pub reports_health: bool,
    /// Whether the source's allocations end when gpupipe shuts down.
    pub ends_at_exit: bool,
}

/// The source for a sidecar: one configured holder has every GPU that the sidecar can see.
pub(crate) struct Fixed(pub Holder);

impl Source for Fixed {
    async fn ask(&mut self, _: &Hardware) -> Answer {
        let claim = Claim::new(self.0.clone(), "all", Ok(DeviceId::whole(CardId::Every)));
        Answer::Known(vec![Claim { is_gpu: false, ..claim }].into())
    }
}
