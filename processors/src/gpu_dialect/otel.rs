//! The dialect of OpenTelemetry's semantic conventions for hardware, version 1.44. Those conventions
//! are still marked as in development.

use gpupipe_gpu::catalogue::{DETAILS, Field};
use gpupipe_model::store::SeriesView;
use gpupipe_model::{Attribute, Labels, Metric};

use super::dialect::Dialect;
use super::series::{Conversion, Input, OutputSpec};

/// The `otel` dialect, which gives the `hw.*` metrics.
pub(super) struct Otel;

impl Dialect for Otel {
    fn covers(&self, _: &str, field: Option<Field>) -> bool {
        field.is_some_and(|field| field.row().otel.is_some())
    }

    fn details(&self, info: SeriesView<'_>) -> Labels {
        // The UUID is left out here, because a MIG instance's `hw.id` differs from its card's.
        let details = DETAILS.iter().filter(|detail| detail.label != "gpu_uuid");
        let details = details.filter_map(|detail| Some((detail.otel?, info.label(detail.label))));
        Labels::from_pairs(details.chain([("hw.vendor", info.label("vendor"))]))
    }

    fn holder_label<'a>(&self, key: &'a str) -> &'a str {
        match key {
            "namespace" => "k8s.namespace.name",
            "pod" => "k8s.pod.name",
            "container" => "k8s.container.name",
            _ => key,
        }
    }

    fn outputs(&self, input: Input<'_>, _: Option<f64>) -> Vec<OutputSpec> {
        let Some(otel) = input.field.and_then(|field| field.row().otel) else {
            return Vec::new();
        };
        let label = |key| input.series.label(key);
        let mut name = format!("gpu{}", label("gpu"));
        // `hw.id` is required, and a GPU that was lost before its first reading has no UUID.
        let mut id = match label("gpu_uuid") {
            "" => name.clone(),
            uuid => uuid.to_owned(),
        };
        let mut parent = String::new();
        let instance = label("gpu_instance");
        if !instance.is_empty() {
            parent = id;
            id = format!("{parent}/{instance}");
            name = format!("{name}/{instance} {}", label("mig_profile"));
        }
        let device = [
            ("hw.id", &*id),
            ("hw.name", &name),
            ("hw.parent", &parent),
            ("hw.model", label("model")),
        ];

        let mut origin = input.series.origin.clone();
        if !label("node").is_empty() {
            let resource = &mut origin.resource.get_or_insert_default().attributes;
            let given = resource.as_received().map(Attribute::from);
            *resource =
                [Attribute::text("host.name", label("node"))].into_iter().chain(given).collect();
        }
        let metric = Metric {
            name: otel.name.into(),
            kind: otel.kind,
            unit: otel.unit.into(),
            ..Metric::default()
        };
        let output = |state: &str, conversion| OutputSpec {
            metric: metric.clone(),
            labels: input
                .output_labels(&[], &[&device, otel.attributes, &[("hw.state", state)]].concat()),
            origin: Some(origin.clone()),
            conversion,
        };
        if input.field == Some(Field::Up) {
            vec![output("ok", Conversion::UNCHANGED), output("failed", Conversion::Complement)]
        } else {
            vec![output("", Conversion::UNCHANGED)]
        }
    }
}
