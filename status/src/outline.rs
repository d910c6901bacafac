//! What the status page knows of the running config: its pipelines and their components.

use std::sync::Arc;

use gpupipe_gpu::activity::Thresholds;
use gpupipe_processors::limits::Limits;

use crate::settings::Settings;

/// The processors whose tables set the activity thresholds, in order of precedence.
const THRESHOLD_SOURCES: [&str; 2] = ["gpu_accounting", "gpu_diagnose"];

/// A component of a pipeline.
pub struct ComponentOutline {
    /// The name of the component's table in the config.
    pub name: String,
    /// The component's `type`.
    pub kind: &'static str,
    /// The limits and thresholds that the component's table sets. Most types have none.
    pub limits: Limits,
}

/// The components of one pipeline.
pub struct PipelineOutline {
    /// The pipeline's name.
    pub name: String,
    /// The receivers that feed the pipeline.
    pub receivers: Vec<ComponentOutline>,
    /// The pipeline's processors, in order.
    pub processors: Vec<ComponentOutline>,
    /// The exporters that the pipeline feeds.
    pub exporters: Vec<ComponentOutline>,
}

impl PipelineOutline {
    /// The pipeline's first processor of the type `kind`.
    fn processor(&self, kind: &str) -> Option<&ComponentOutline> {
        self.processors.iter().find(|processor| processor.kind == kind)
    }

    /// Whether the pipeline has a processor of the type `kind`.
    pub(crate) fn has(&self, kind: &str) -> bool {
        self.processor(kind).is_some()
    }

    /// The label of an allocation series that names its tenant.
    pub(crate) fn tenant_label(&self) -> &str {
        let processor = self.processor("gpu_accounting").or_else(|| self.processor("budget"));
        let label = processor.and_then(|processor| processor.limits.tenant_label.as_deref());
        label.unwrap_or("namespace")
    }

    /// The pipeline's activity thresholds. Each comes from the `gpu_accounting` table if it is set
    /// there, else from the `gpu_diagnose` table, else it is the default.
    fn thresholds(&self) -> Thresholds {
        let configured = |key: fn(&Limits) -> Option<f64>| {
            THRESHOLD_SOURCES.iter().find_map(|kind| key(&self.processor(kind)?.limits))
        };
        let default = Thresholds::default();
        Thresholds {
            idle_below: configured(|limits| limits.idle_below).unwrap_or(default.idle_below),
            kernel_busy_above: configured(|limits| limits.kernel_busy_above)
                .unwrap_or(default.kernel_busy_above),
            sm_idle_below: configured(|limits| limits.sm_idle_below)
                .unwrap_or(default.sm_idle_below),
        }
    }

    /// How many processors come before the pipeline's tap. The tap goes where the GPU series are most
    /// complete: after the processors that add series, and so before a rollup, a budget or a dialect
    /// takes any away. `None` if the pipeline is not known to carry GPU series.
    pub(crate) fn tap_position(&self) -> Option<usize> {
        let adds_gpu_series = |processor: &ComponentOutline| {
            matches!(processor.kind, "gpu_normalize" | "gpu_accounting" | "gpu_diagnose")
        };
        if let Some(last) = self.processors.iter().rposition(adds_gpu_series) {
            return Some(last + 1);
        }
        let reads_gpus = |receiver: &ComponentOutline| {
            matches!(receiver.kind, "nvml" | "dcgm" | "amd" | "simulator")
        };
        if self.receivers.iter().any(reads_gpus) { Some(0) } else { None }
    }
}

/// The `[status]` table and the pipelines of the running config.
#[derive(Default)]
pub struct ConfigOutline {
    pub(crate) settings: Settings,
    pub(crate) pipelines: Vec<PipelineOutline>,
}

impl ConfigOutline {
    /// Makes the outline of a config that has these `[status]` settings and no pipelines yet.
    pub fn new(settings: Settings) -> Self {
        Self { settings, pipelines: Vec::new() }
    }

    /// Whether any pipeline has a `simulator` receiver.
    pub(crate) fn is_simulated(&self) -> bool {
        let mut receivers = self.pipelines.iter().flat_map(|pipeline| &pipeline.receivers);
        receivers.any(|receiver| receiver.kind == "simulator")
    }

    /// Whether any pipeline has a processor of the type `kind`.
    pub(crate) fn has(&self, kind: &str) -> bool {
        self.pipelines.iter().any(|pipeline| pipeline.has(kind))
    }

    /// The activity thresholds for a card that passes through the pipelines with these `names`. Among
    /// several pipelines, the first with `gpu_accounting` decides, or else the first with
    /// `gpu_diagnose`.
    pub(crate) fn thresholds(&self, names: &[Arc<str>]) -> Thresholds {
        for kind in THRESHOLD_SOURCES {
            for pipeline in &self.pipelines {
                if pipeline.has(kind) && names.iter().any(|name| **name == pipeline.name) {
                    return pipeline.thresholds();
                }
            }
        }
        Thresholds::default()
    }
}
