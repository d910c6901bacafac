//! The interface that each naming convention implements.

use gpupipe_gpu::catalogue::Field;
use gpupipe_model::Labels;
use gpupipe_model::store::SeriesView;

use super::events::EventFormat;
use super::series::{Input, OutputSpec};

/// A convention for the names, labels and units of GPU metrics.
pub(super) trait Dialect: Send {
    /// Whether the dialect translates this metric. `field` is `None` if the catalogue lacks the metric.
    fn covers(&self, name: &str, field: Option<Field>) -> bool;

    /// The labels that every output series of a card takes from the card's `gpu_info`.
    fn details(&self, info: SeriesView<'_>) -> Labels;

    /// The series that an input series becomes. The input's `value` may affect the result only for
    /// a field for which [`has_value_in_labels`] is true.
    fn outputs(&self, input: Input<'_>, value: Option<f64>) -> Vec<OutputSpec>;

    /// The dialect's name for a holder's label, such as `k8s.pod.name` for `pod`.
    fn holder_label<'a>(&self, key: &'a str) -> &'a str;

    /// How the events of this field are written. `None` if the dialect counts none.
    fn event_format(&self, _field: Field) -> Option<EventFormat> {
        None
    }
}

/// Whether a dialect may put this field's value in a label, as dcgm-exporter does with an XID code.
pub(super) fn has_value_in_labels(field: Option<Field>) -> bool {
    matches!(field, Some(Field::LastXid | Field::PeerStatus))
}
