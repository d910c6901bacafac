//! The editable label set on which relabel rules work.

use std::borrow::Cow;

use gpupipe_model::NAME_LABEL;
use gpupipe_model::store::SeriesView;

/// A series' name and labels while the rules edit them.
///
/// The labels are in Prometheus's order, which decides the winner when `labelmap` maps two labels to
/// one name: first the untouched labels by name, then the others in the order of their first change.
#[derive(Clone)]
pub(super) struct LabelSet<'a> {
    labels: Vec<(Cow<'a, str>, Cow<'a, str>)>,
    changed: bool,
}

impl<'a> LabelSet<'a> {
    pub(super) fn of(series: &SeriesView<'a>) -> Self {
        let pairs = series.labels().map(|label| (label.key, label.value));
        let pairs = pairs.chain([(NAME_LABEL, series.metric.name.as_str())]);
        let mut labels: Vec<_> = pairs.map(|(key, value)| (Cow::from(key), value.into())).collect();
        labels.sort_by(|(a, _), (b, _)| a.cmp(b));
        Self { labels, changed: false }
    }

    pub(super) fn is_changed(&self) -> bool {
        self.changed
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = (&str, &str)> {
        self.labels.iter().map(|(key, value)| (&**key, &**value))
    }

    /// Describes how the labels differ from `before`, for `gpupipe explain`.
    pub(super) fn changes_from(&self, before: &Self) -> String {
        let set = self.iter().filter(|&(key, value)| before.find(key) != Some(value));
        let set = set.map(|(key, value)| format!("sets {key}={value:?}"));
        let lost = before.iter().filter(|(key, _)| self.find(key).is_none());
        let changes: Vec<_> = set.chain(lost.map(|(key, _)| format!("removes {key}"))).collect();
        if changes.is_empty() { "leaves it as it is".into() } else { changes.join(", ") }
    }

    /// The value of a label, or `None` if it is missing. An OTLP attribute can be present and empty.
    pub(super) fn find(&self, name: &str) -> Option<&str> {
        self.iter().find(|(key, _)| *key == name).map(|(_, value)| value)
    }

    /// The value of a label, or the empty string if it is missing.
    pub(super) fn get(&self, name: &str) -> &str {
        self.find(name).unwrap_or_default()
    }

    /// Sets a label. An empty value removes the label, and an empty name does nothing.
    pub(super) fn set(&mut self, name: String, value: String) {
        if value.is_empty() || name.is_empty() {
            return self.retain(|key| key != name);
        }
        self.changed = true;
        match self.labels.iter_mut().find(|(key, _)| *key == name) {
            Some((Cow::Owned(_), known)) => *known = value.into(),
            _ => {
                self.retain(|key| key != name);
                self.labels.push((name.into(), value.into()));
            }
        }
    }

    pub(super) fn retain(&mut self, keep: impl Fn(&str) -> bool) {
        let before = self.labels.len();
        self.labels.retain(|(key, _)| keep(key));
        self.changed |= self.labels.len() < before;
    }
}
