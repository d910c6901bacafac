//! Builds a series' Prometheus labels from its point attributes, resource and scope.

use std::collections::BTreeMap;
use std::hash::BuildHasher;
use std::sync::LazyLock;

use gpupipe_model::store::SeriesView;
use gpupipe_model::{Label, Labels, NAME_LABEL, Origin};

use super::names::label_name;
use super::options::{LabelStyle, Options};

pub(crate) const SERVICE_NAME: &str = "service.name";
const SERVICE_NAMESPACE: &str = "service.namespace";
pub(crate) const SERVICE_INSTANCE: &str = "service.instance.id";

type LabelMap = BTreeMap<String, String>;

/// Escapes the keys to valid label names. The values of keys that then collide are joined with `;`,
/// in the order of the original keys. Empty keys and values are dropped.
pub(crate) fn escaped<'a>(labels: impl Iterator<Item = Label<'a>>) -> LabelMap {
    let mut out = LabelMap::new();
    for Label { key, value, .. } in labels {
        if key.is_empty() || value.is_empty() {
            continue;
        }
        let joined = out.entry(label_name(key)).or_default();
        if !joined.is_empty() {
            joined.push(';');
        }
        joined.push_str(value);
    }
    out
}

/// Adds a label. If its name is taken by another value, `prefix` is put before the name, since
/// dropping the label could merge two series.
fn add(labels: &mut LabelMap, mut name: String, value: String, prefix: &str) {
    while labels.get(&name).is_some_and(|taken| *taken != value) {
        name.insert_str(0, prefix);
    }
    labels.insert(name, value);
}

/// Splits a resource into two label sets: `job` and `instance`, and all its other attributes.
fn split_resource(resource: &Labels) -> (LabelMap, LabelMap) {
    let get = |key| resource.get(key).filter(|value| !value.is_empty());
    let job = get(SERVICE_NAME).map(|name| match get(SERVICE_NAMESPACE) {
        Some(namespace) => format!("{namespace}/{name}"),
        None => name.to_owned(),
    });
    let used = |key| match key {
        SERVICE_NAME | SERVICE_INSTANCE => true,
        other => other == SERVICE_NAMESPACE && job.is_some(),
    };
    let rest = escaped(resource.iter().filter(|label| !used(label.key)));
    let mut identity = LabelMap::new();
    if let Some(job) = job {
        identity.insert("job".into(), job);
    }
    if let Some(instance) = get(SERVICE_INSTANCE) {
        identity.insert("instance".into(), instance.into());
    }
    (identity, rest)
}

/// The labels of `series` without its name. They are sorted, with no repeated name and no empty
/// value.
pub fn labels(
    series: &SeriesView<'_>,
    style: LabelStyle,
    options: Options,
) -> Vec<(String, String)> {
    if style == LabelStyle::Verbatim {
        return series.labels().map(|label| (label.key.into(), label.value.into())).collect();
    }
    let mut labels = escaped(series.attrs.iter());
    if let Some(resource) = series.origin.attributes() {
        let (identity, rest) = split_resource(resource);
        let rest = rest.into_iter().filter(|_| !options.target_info());
        for (name, value) in identity.into_iter().chain(rest) {
            add(&mut labels, name, value, "resource_");
        }
    }
    if options.scope_labels {
        for (name, value) in scope_labels(series.origin) {
            add(&mut labels, format!("otel_scope_{name}"), value, "scope_");
        }
    }
    finish(labels, style)
}

fn scope_labels(origin: &Origin) -> LabelMap {
    let scope = origin.scope.clone().unwrap_or_default();
    let mut labels = escaped(scope.attributes.iter());
    let schema_url = origin.scope_schema_url.clone();
    for (name, value) in
        [("name", scope.name), ("version", scope.version), ("schema_url", schema_url)]
    {
        labels.insert(name.into(), value);
    }
    labels.retain(|_, value| !value.is_empty());
    labels
}

/// Renames the labels whose names the sample needs for itself: `__name__`, and `le` or `quantile`.
fn finish(mut labels: LabelMap, style: LabelStyle) -> Vec<(String, String)> {
    for reserved in [NAME_LABEL].into_iter().chain(style.bound_label()) {
        if let Some(value) = labels.remove(reserved) {
            add(&mut labels, format!("exported_{reserved}"), value, "exported_");
        }
    }
    labels.into_iter().collect()
}

/// The labels of `origin`'s `target_info` series. `None` if the resource has no `job` or `instance`
/// to join on, or has no other attributes.
pub fn target_info(origin: &Origin) -> Option<Vec<(String, String)>> {
    let (mut labels, rest) = split_resource(origin.attributes()?);
    if labels.is_empty() || rest.is_empty() {
        return None;
    }
    for (name, value) in rest {
        add(&mut labels, name, value, "resource_");
    }
    Some(finish(labels, LabelStyle::Number))
}

/// Identifies a `target_info` series. All origins that share a resource have the same key.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct TargetKey([u64; 2]);

impl TargetKey {
    /// Hashes the resource's attributes twice, with secret keys, so that a collision is very
    /// unlikely.
    pub(crate) fn of(origin: &Origin) -> Self {
        static HASHERS: LazyLock<[std::hash::RandomState; 2]> = LazyLock::new(Default::default);
        Self(HASHERS.each_ref().map(|hasher| hasher.hash_one(origin.attributes())))
    }
}

#[cfg(test)]
mod tests {
    use gpupipe_model::{Metric, Resource, Scope};

    use super::*;
    use crate::translate::ResourceAttributes;

    fn text(labels: Vec<(String, String)>) -> String {
        labels.iter().map(|(name, value)| format!("{name}={value}")).collect::<Vec<_>>().join(" ")
    }

    #[test]
    fn resources_and_scopes_become_labels() {
        let attributes = Labels::from_pairs([
            (SERVICE_NAME, "train"),
            (SERVICE_NAMESPACE, "ml"),
            (SERVICE_INSTANCE, "7"),
            ("host.name", "n1"),
            ("gpu", "all"),
        ]);
        let origin = Origin {
            resource: Some(Resource { attributes, ..Resource::default() }),
            scope: Some(Scope { name: "lib".into(), ..Scope::default() }),
            ..Origin::default()
        };
        let attrs = Labels::from_pairs([("a.b", "1"), ("a_b", "2"), ("gpu", "0"), ("le", "x")]);
        let series = SeriesView { metric: &Metric::default(), origin: &origin, attrs: &attrs };

        let mut options = Options {
            suffixes: true,
            scope_labels: false,
            resource_attributes: ResourceAttributes::Labels,
        };
        assert_eq!(
            text(labels(&series, LabelStyle::Histogram, options)),
            "a_b=1;2 exported_le=x gpu=0 host_name=n1 instance=7 job=ml/train resource_gpu=all"
        );

        options.scope_labels = true;
        options.resource_attributes = ResourceAttributes::TargetInfo;
        assert_eq!(
            text(labels(&series, LabelStyle::Number, options)),
            "a_b=1;2 gpu=0 instance=7 job=ml/train le=x otel_scope_name=lib"
        );
        assert_eq!(
            text(target_info(&origin).unwrap()),
            "gpu=all host_name=n1 instance=7 job=ml/train"
        );
    }
}
