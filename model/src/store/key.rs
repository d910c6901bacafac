//! The three parts of a series: as handles, and as references.

use serde::{Deserialize, Serialize};

use super::table::Handle;
use crate::{Label, Labels, Metric, NAME_LABEL, Origin};

/// An interned [`Metric`].
pub type MetricId = Handle<Metric>;
/// An interned [`Origin`].
pub type OriginId = Handle<Origin>;
/// An interned set of point attributes.
pub type AttrsId = Handle<Labels>;

/// The identity of a series as it was received. See [`identity`](crate::identity).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Deserialize, Serialize)]
pub struct SeriesKey {
    /// The metric's name and description.
    pub metric: MetricId,
    /// The resource and scope.
    pub origin: OriginId,
    /// The point attributes.
    pub attrs: AttrsId,
}

/// The name and labels of a series, borrowed from the store.
#[derive(Clone, Copy, Debug)]
pub struct SeriesView<'a> {
    /// The metric's name and description.
    pub metric: &'a Metric,
    /// The resource and scope.
    pub origin: &'a Origin,
    /// The point attributes.
    pub attrs: &'a Labels,
}

impl<'a> SeriesView<'a> {
    /// The value of `__name__`, a point attribute or a resource attribute, in that order of
    /// precedence. A missing label is empty.
    pub fn label(&self, key: &str) -> &'a str {
        if key == NAME_LABEL {
            return &self.metric.name;
        }
        self.attrs.get(key).or_else(|| self.origin.attributes()?.get(key)).unwrap_or_default()
    }

    /// The value of the first of `keys` that the series has. Empty if it has none of them.
    pub fn first_label(&self, keys: &[&str]) -> &'a str {
        keys.iter().map(|key| self.label(key)).find(|value| !value.is_empty()).unwrap_or_default()
    }

    /// The resource attributes that no point attribute hides, then the point attributes.
    #[inline]
    pub fn labels(&self) -> impl Iterator<Item = Label<'a>> + use<'a> {
        let attrs = self.attrs;
        let resource = self.origin.attributes().into_iter().flat_map(Labels::iter);
        let visible = resource.filter(move |label| attrs.get(label.key).is_none());
        visible.chain(attrs.iter()).filter(|label| label.key != NAME_LABEL)
    }
}
