//! What the page knows of the config that runs.

use super::{Settings, Watch};
use crate::config::{Limits, ProcessState};

/// The board's part of `memory_limit` is one in this many.
const MEMORY_SHARE: usize = 16;

/// A component of a pipeline.
pub(crate) struct Part {
    pub name: String,
    /// Its `type`.
    pub kind: &'static str,
    pub limits: Limits,
}

pub(crate) struct Outline {
    pub name: String,
    pub receivers: Vec<Part>,
    pub processors: Vec<Part>,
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

#[derive(Default)]
pub(crate) struct Layout {
    pub(super) settings: Settings,
    pub(super) pipelines: Vec<Outline>,
}

impl Layout {
    pub(crate) fn new(settings: Settings) -> Self {
        Self { settings, pipelines: Vec::new() }
    }

    /// Returns how the pipeline is to be tapped, if it is.
    pub(crate) fn add(
        &mut self,
        outline: Outline,
        process_state: &ProcessState,
        memory_limit: usize,
    ) -> Option<Watch> {
        let place = outline.watched_at().filter(|_| self.settings.enabled.0);
        let watch = place
            .map(|place| Watch::new(place, &outline, process_state, memory_limit / MEMORY_SHARE));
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
