//! One pipeline: its processors, and the receivers and exporters that it connects.

use std::sync::Arc;

use super::activity::Activity;
use super::chain::Chain;

/// Builds another copy of a pipeline's processors, for the [`Partition`](super::Partition) with
/// the given name.
pub type ChainFactory = Arc<dyn Fn(&str) -> Result<Chain, String> + Send + Sync>;

/// A chain of processors, with the receivers that feed it and the exporters that it feeds.
pub struct Pipeline {
    /// The pipeline's name in the config.
    pub name: String,
    /// The pipeline's receivers, as positions in the [`Graph`](super::Graph). The engine replaces
    /// these with receiver ids when the pipeline starts to run.
    pub receivers: Vec<usize>,
    /// The pipeline's processors.
    pub chain: Chain,
    /// Builds copies of the processors for a receiver whose input is partitioned.
    pub chain_factory: Option<ChainFactory>,
    /// The pipeline's exporters, as positions in the [`Graph`](super::Graph).
    pub exporters: Vec<usize>,
    pub(super) activity: Activity,
}

impl Pipeline {
    /// Creates a pipeline with no [`chain_factory`](Self::chain_factory).
    pub fn new(name: String, receivers: Vec<usize>, chain: Chain, exporters: Vec<usize>) -> Self {
        Self {
            name,
            receivers,
            chain,
            chain_factory: None,
            exporters,
            activity: Activity::default(),
        }
    }
}

/// Lists the names of the pipelines that `receiver` feeds.
pub(super) fn names_fed_by(pipelines: &[Pipeline], receiver: usize) -> Vec<String> {
    let fed = pipelines.iter().filter(|pipeline| pipeline.receivers.contains(&receiver));
    fed.map(|pipeline| pipeline.name.clone()).collect()
}

/// Lists the names of the pipelines that feed `exporter`.
pub(super) fn names_feeding(pipelines: &[Pipeline], exporter: usize) -> Vec<String> {
    let feeding = pipelines.iter().filter(|pipeline| pipeline.exporters.contains(&exporter));
    feeding.map(|pipeline| pipeline.name.clone()).collect()
}
