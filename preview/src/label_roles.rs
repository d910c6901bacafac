//! Recognises the labels that name a node, a card, a MIG instance or a holder, in any dialect.

use gpupipe_gpu::cards::{self, MACHINE_LABELS, UUID_LABELS};
use gpupipe_model::store::SeriesView;
use gpupipe_processors::gpu_normalize::Reading;

/// The labels that name a card, beside those for its UUID.
const OTHER_CARD_LABELS: [&str; 2] = ["hw.id", "serial_number"];
const INSTANCE_LABELS: [&str; 4] = ["gpu_instance", "mig_profile", "GPU_I_ID", "GPU_I_PROFILE"];
const OTEL_HOLDER_PREFIXES: [&str; 3] = ["k8s.pod.", "k8s.container.", "k8s.namespace."];

/// The name of a series' node. Empty if no label names a node.
pub(crate) fn node(series: SeriesView<'_>) -> &str {
    cards::machine(series)
}

/// The UUID or serial number of a series' card. Empty if no label names a card.
pub(crate) fn card(series: SeriesView<'_>) -> &str {
    cards::usable_uuid(series).unwrap_or_else(|| series.first_label(&OTHER_CARD_LABELS))
}

pub(crate) fn names_node_or_card(key: &str) -> bool {
    MACHINE_LABELS.contains(&key) || UUID_LABELS.contains(&key) || OTHER_CARD_LABELS.contains(&key)
}

/// Whether a label says which MIG instance a series is about.
pub(crate) fn names_instance(key: &str) -> bool {
    INSTANCE_LABELS.contains(&key)
}

/// Whether a label says who holds a card, such as a pod, a namespace or a job.
pub(crate) fn names_holder(key: &str) -> bool {
    Reading::names_holder(key) || OTEL_HOLDER_PREFIXES.iter().any(|prefix| key.starts_with(prefix))
}

/// Whether a series is replaced by a new one each time its pod, job or process is replaced.
pub(crate) fn churns_with_holder(series: SeriesView<'_>) -> bool {
    series.labels().any(|label| {
        let key = label.key;
        let is_pod_or_job = key.contains("pod") || key.contains("job");
        key == "pid" || (names_holder(key) && is_pod_or_job && !key.contains("namespace"))
    })
}

/// Whether a series is a budget's overflow series, into which several others were folded.
pub(crate) fn is_folded(series: SeriesView<'_>) -> bool {
    series.label("otel_metric_overflow") == "true"
}
