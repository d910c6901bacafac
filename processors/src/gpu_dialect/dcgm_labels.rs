//! Writes a device's labels as dcgm-exporter does.

use gpupipe_model::Labels;

use super::series::Input;

/// The choices that dcgm-exporter's versions and flags make about a device's labels.
#[derive(Clone, Copy)]
pub(super) struct LabelStyle {
    /// Whether to use the label names of dcgm-exporter 1.x, such as `uuid` and `pod_name`.
    pub has_old_names: bool,
    /// The name of the label for the node. `None` leaves that label out.
    pub host_label: Option<&'static str>,
    /// Whether hyphens replace the blanks in the model's name.
    pub hyphenates_model: bool,
}

impl LabelStyle {
    /// The labels of an output series: the input's labels without the `consumed` labels, with the
    /// device labels under dcgm-exporter's names, and with the `added` labels.
    pub(super) fn labels(
        self,
        input: Input<'_>,
        consumed: &[&str],
        added: &[(&str, &str)],
    ) -> Labels {
        let label = |key| input.series.label(key);
        let model = if self.hyphenates_model {
            label("model").split_whitespace().collect::<Vec<_>>().join("-")
        } else {
            label("model").into()
        };
        let mut labels = vec![
            ("gpu", label("gpu")),
            (if self.has_old_names { "uuid" } else { "UUID" }, label("gpu_uuid")),
            ("pci_bus_id", label("pci_bus_id")),
            ("modelName", &model),
            ("GPU_I_PROFILE", label("mig_profile")),
            ("GPU_I_ID", label("gpu_instance")),
        ];
        if let Some(key) = self.host_label {
            labels.push((key, label("node")));
        }
        labels.extend_from_slice(added);
        input.output_labels(consumed, &labels)
    }
}
