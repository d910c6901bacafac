//! The settings of `gpu_normalize`, and how the processor is built from them.

use std::collections::BTreeSet;

use gpupipe_gpu::cards::UnplacedCounter;
use gpupipe_gpu::holder;
use gpupipe_pipeline::component::{self, Context, Processor};
use gpupipe_pipeline::config::ConfigError;
use schemars::JsonSchema;
use serde::Deserialize;

use super::state::{Metrics, Normalizer};

/// `type = "gpu_normalize"`
#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    /// More labels that belong to a holder, such as the pod labels that an exporter adds.
    owner_labels: BTreeSet<String>,
}

impl component::Config<dyn Processor> for Config {
    fn build(self, context: &Context<'_>) -> Result<Box<dyn Processor>, ConfigError> {
        holder::check_labels("owner_labels", &self.owner_labels)?;
        crate::cards::require_whole(&context.shard, &self.owner_labels)?;
        let meter = &context.meter;
        let skipped_help = "Points that passed as they were, for want of room to keep their card.";
        let metrics = Metrics {
            repeated: meter.dropped("repeated"),
            blank: meter.dropped("blank"),
            normalized: meter.dropped("normalized"),
            too_far_ahead: meter.dropped("too_far_ahead"),
            produced: meter.produced(),
            skipped: meter.counter("gpupipe_normalize_skipped_total", skipped_help, &[]),
            unplaced: UnplacedCounter::new(meter),
        };
        Ok(Box::new(Normalizer {
            owner_labels: self.owner_labels,
            metrics,
            ..Normalizer::default()
        }))
    }
}
