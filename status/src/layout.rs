//! What the page knows of the config that runs.

use gpupipe_pipeline::metrics::Registry;
use gpupipe_processors::limits::Limits;

use super::{Board, Settings, Watch};

/// The board's part of `memory_limit` is one in this many.
const MEMORY_SHARE: usize = 16;

/// A component of a pipeline.
pub struct Part {
    /// The name of the component's table in the config.
    pub name: String,
    /// Its `type`.
    pub kind: &'static str,
    /// The limits of a `budget` or `gpu_accounting`; empty for other types.
    pub limits: Limits,
}

/// The components of one pipeline.
pub struct Outline {
    /// The pipeline's name.
    pub name: String,
    /// The receivers that feed the pipeline.
    pub receivers: Vec<Part>,
    /// The pipeline's processors, in order.
    pub processors: Vec<Part>,
    /// The exporters that the pipeline feeds.
    pub exporters: Vec<Part>,
}

impl Outline {
    pub(super) fn processor(&self, kind: &str) -> Option<&Part> {
        self.processors.iter().find(|part| part.kind == kind)
    }

    /// The label of an allocation that names its tenant.
    pub(super) fn tenant_label(&self) -> &str {
        let part = self.processor("gpu_accounting").or_else(|| self.processor("budget"));
        part.and_then(|part| part.limits.tenant_label.as_deref()).unwrap_or("namespace")
    }

    /// How many processors come before the place where its GPUs' series are most complete: before
    /// a rollup, a budget or a dialect takes any away. `None` if it is not known to have any.
    pub(super) fn watched_at(&self) -> Option<usize> {
        let adds =
            |part: &Part| matches!(part.kind, "gpu_normalize" | "gpu_accounting" | "gpu_diagnose");
        let reads = |part: &Part| matches!(part.kind, "nvml" | "dcgm" | "amd" | "simulator");
        let after_last = self.processors.iter().rposition(adds).map(|at| at + 1);
        after_last.or_else(|| self.receivers.iter().any(reads).then_some(0))
    }
}

/// The `[status]` table and the pipelines of the running config.
#[derive(Default)]
pub struct Layout {
    pub(super) settings: Settings,
    pub(super) pipelines: Vec<Outline>,
}

impl Layout {
    /// Makes a layout with no pipelines.
    pub fn new(settings: Settings) -> Self {
        Self { settings, pipelines: Vec::new() }
    }

    /// Returns how the pipeline is to be tapped, if it is.
    pub fn add(
        &mut self,
        outline: Outline,
        board: &Board,
        registry: &Registry,
        memory_limit: usize,
    ) -> Option<Watch> {
        let place = outline.watched_at().filter(|_| self.settings.enabled.0);
        let watch = place
            .map(|place| Watch::new(place, &outline, board, registry, memory_limit / MEMORY_SHARE));
        self.pipelines.push(outline);
        watch
    }

    /// Whether any of its data is made up here.
    pub(super) fn is_simulated(&self) -> bool {
        self.pipelines.iter().flat_map(|own| &own.receivers).any(|part| part.kind == "simulator")
    }

    pub(super) fn has(&self, processor: &str) -> bool {
        self.pipelines.iter().any(|own| own.processor(processor).is_some())
    }
}
