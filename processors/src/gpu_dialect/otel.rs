//! OpenTelemetry's hardware conventions, version 1.44. They are still marked as in development.

use gpupipe_gpu::catalogue::{DETAILS, Field, Scale};
use gpupipe_model::store::SeriesView;
use gpupipe_model::{Attribute, Labels, Metric};

use super::{Convert, Dialect, Input, Target};

pub(super) struct Otel;

impl Dialect for Otel {
    fn covers(&self, _: &str, field: Option<Field>) -> bool {
        field.is_some_and(|field| field.row().otel.is_some())
    }

    fn details(&self, info: SeriesView<'_>) -> Labels {
        // An instance's id is its own, not its card's.
        let details = DETAILS.iter().filter(|detail| detail.label != "gpu_uuid");
        let details = details.filter_map(|detail| Some((detail.otel?, info.label(detail.label))));
        Labels::from_pairs(details.chain([("hw.vendor", info.label("vendor"))]))
    }

    fn owner_label<'a>(&self, key: &'a str) -> &'a str {
        match key {
            "namespace" => "k8s.namespace.name",
            "pod" => "k8s.pod.name",
            "container" => "k8s.container.name",
            _ => key,
        }
    }

    fn targets(&self, input: Input<'_>, _: Option<f64>) -> Vec<Target> {
        let Some((field, otel)) = input.field.and_then(|field| Some((field, field.row().otel?)))
        else {
            return Vec::new();
        };
        let label = |key| input.series.label(key);
        let name = format!("gpu{}", label("gpu"));
        // `hw.id` is required, and a GPU that was lost before its first reading has no UUID.
        let card = Some(label("gpu_uuid")).filter(|uuid| !uuid.is_empty()).unwrap_or(&name);
        let (id, name, parent) = match label("gpu_instance") {
            "" => (card.to_owned(), name.clone(), ""),
            instance => (
                format!("{card}/{instance}"),
                format!("{name}/{instance} {}", label("mig_profile")),
                card,
            ),
        };
        let device = [
            ("hw.id", &*id),
            ("hw.name", &name),
            ("hw.parent", parent),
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
        let same = Convert::Scale(Scale::Base);
        let states = match field {
            Field::Up => &[("ok", same), ("failed", Convert::Complement)][..],
            _ => &[("", same)],
        };
        let target = |&(state, convert): &(&str, Convert)| Target {
            metric: metric.clone(),
            labels: input.labels(&[], &[&device, otel.attributes, &[("hw.state", state)]].concat()),
            origin: Some(origin.clone()),
            convert,
        };
        states.iter().map(target).collect()
    }
}
