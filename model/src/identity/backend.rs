//! The definition of a series' identity as a backend sees it.

use crate::store::SeriesView;
use crate::{FamilyType, Kind, Labels, Metric, Origin, PROMETHEUS_TYPE_KEY, Resource, Scope};

/// The parts of a series by which a backend tells it from other series. Compare or hash this value
/// to find out whether two series are one. Making it allocates nothing.
///
/// It leaves out the metric's description and metadata, the counts of dropped attributes, and the
/// resource's entity references and schema URL.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct BackendSeries<'a> {
    pub(super) name: &'a str,
    /// The kind of an OTLP metric. `None` for a metric that has its final Prometheus name.
    pub(super) kind: Option<Kind>,
    /// The unit of an OTLP metric. Empty for a metric that has its final Prometheus name.
    pub(super) unit: &'a str,
    /// The point attributes; `None` if there are none.
    pub(super) attrs: Option<&'a Labels>,
    /// The resource attributes, even those that a point attribute hides; `None` if there are none.
    pub(super) resource: Option<&'a Labels>,
    pub(super) scope: Option<BackendScope<'a>>,
    pub(super) scope_schema_url: &'a str,
}

/// The parts of an instrumentation scope that identify a series.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct BackendScope<'a> {
    pub name: &'a str,
    pub version: &'a str,
    pub attributes: &'a Labels,
}

impl<'a> BackendSeries<'a> {
    /// The identity of `series`.
    pub fn of(series: &SeriesView<'a>) -> Self {
        let SeriesView { metric, origin, attrs } = *series;
        // A Prometheus name is final. An OTLP name gets suffixes for its kind and unit.
        let has_final_name = matches!(metric.kind, Kind::Prometheus(_))
            || metric.metadata.get(PROMETHEUS_TYPE_KEY).is_some();
        Self {
            name: &metric.name,
            kind: if has_final_name { None } else { Some(metric.kind) },
            unit: if has_final_name { "" } else { &metric.unit },
            attrs: Some(attrs).filter(|labels| !labels.is_empty()),
            resource: origin.attributes().filter(|labels| !labels.is_empty()),
            scope: origin.scope.as_ref().map(|scope| BackendScope {
                name: &scope.name,
                version: &scope.version,
                attributes: &scope.attributes,
            }),
            scope_schema_url: &origin.scope_schema_url,
        }
    }

    /// The identity without its point and resource attributes. A caller can add a hash of each
    /// label to the hash of this value. Subtracting one label's hash then shows which series would
    /// become the same if that label were dropped.
    pub fn without_labels(self) -> Self {
        Self { attrs: None, resource: None, ..self }
    }

    /// Builds a [`Metric`] with only the fields that identify the series: the name, the kind and
    /// the unit.
    pub(super) fn to_metric(self) -> Metric {
        let kind = self.kind.unwrap_or(Kind::Prometheus(FamilyType::Unknown));
        Metric { name: self.name.into(), kind, unit: self.unit.into(), ..Metric::default() }
    }

    /// Builds an [`Origin`] with only the parts of the resource and scope that identify the series.
    pub(super) fn to_origin(self) -> Origin {
        Origin {
            resource: self
                .resource
                .map(|labels| Resource { attributes: labels.clone(), ..Resource::default() }),
            resource_schema_url: String::new(),
            scope: self.scope.map(|scope| Scope {
                name: scope.name.into(),
                version: scope.version.into(),
                attributes: scope.attributes.clone(),
                dropped_attributes: 0,
            }),
            scope_schema_url: self.scope_schema_url.into(),
        }
    }
}
