//! What the report needs to know about the config, kept after its processors have been consumed.

use gpupipe_model::store::SeriesView;
use gpupipe_processors::budget;
use gpupipe_processors::limits::Limits;

use crate::config::OfflinePipeline;

const DEFAULT_TENANT_LABEL: &str = "namespace";

/// The facts about the previewed pipeline that shape the report.
pub(crate) struct ConfigSummary {
    pub pipeline: Option<String>,
    /// The names of the pipeline's processors, in order.
    pub processors: Vec<String>,
    /// The names of all processors in the file, which a suggested processor must not reuse.
    pub defined_processors: Vec<String>,
    /// The label that names a tenant: that of a budget, that of `gpu_accounting`, or `namespace`.
    pub tenant_label: String,
    /// The limits of the budgets that hold series back. Budgets that only report are left out.
    pub budgets: Vec<Limits>,
    pub has_gpu_normalize: bool,
    pub has_relabel: bool,
}

impl ConfigSummary {
    pub(crate) fn of(pipeline: &OfflinePipeline) -> Self {
        let stages = &pipeline.stages;
        let of_kind = |kind| stages.iter().filter(move |stage| stage.kind == kind);
        let tenant_label = of_kind("budget")
            .chain(of_kind("gpu_accounting"))
            .filter_map(|stage| stage.limits.tenant_label.as_deref())
            .find(|label| !label.is_empty())
            .unwrap_or(DEFAULT_TENANT_LABEL);
        let mut budgets = Vec::new();
        for stage in of_kind("budget") {
            if stage.limits.overflow.as_deref() != Some("report") {
                let mut limits = stage.limits.clone();
                limits.health_reserve.get_or_insert(budget::HEALTH_RESERVE);
                budgets.push(limits);
            }
        }
        let configured = stages.iter().filter(|stage| !stage.is_implicit);
        Self {
            pipeline: pipeline.name.clone(),
            processors: configured.map(|stage| stage.name.clone()).collect(),
            defined_processors: pipeline.defined_processors.clone(),
            tenant_label: tenant_label.into(),
            budgets,
            has_gpu_normalize: of_kind("gpu_normalize").next().is_some(),
            has_relabel: of_kind("relabel").next().is_some(),
        }
    }

    /// The tenant of a series. Empty if the series has none.
    pub(super) fn tenant<'a>(&self, series: SeriesView<'a>) -> &'a str {
        if self.tenant_label != DEFAULT_TENANT_LABEL {
            return series.label(&self.tenant_label);
        }
        // `exported_namespace` is tried first, since a scraper may have moved the workload's
        // namespace there. `gpu_normalize` moves it back, so the input and the output then agree.
        series.first_label(&["exported_namespace", "namespace", "k8s.namespace.name"])
    }
}
