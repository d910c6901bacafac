//! Combines the labels on a page's line with the labels of the target that it was scraped from.

use std::borrow::Cow;

use gpupipe_model::{Attribute, Labels, NAME_LABEL};

use super::line;
use crate::proto::Put;
use crate::raw_key::RawKeyKind;

/// The labels that a scrape adds to each of a page's series.
#[derive(Debug, Default)]
pub struct TargetLabels {
    labels: Labels,
    /// Whether the page's label wins a conflict, as with Prometheus's `honor_labels`.
    honors_page: bool,
    /// The target's labels, encoded. They begin the key under which the store caches each line's
    /// parsed labels, since a series' labels depend on both the target and the line.
    pub(super) key_prefix: Vec<u8>,
}

impl TargetLabels {
    /// Target labels that win conflicts: a page's label with the same name is renamed
    /// `exported_<name>`.
    pub fn new(labels: Labels) -> Self {
        let mut key_prefix = Vec::new();
        key_prefix.put_nested(1, |out| {
            for label in labels.iter() {
                out.put_text(1, label.key);
                out.put_text(2, label.value);
            }
        });
        Self { labels, honors_page: false, key_prefix }
    }

    /// Target labels that lose conflicts: a page's label with the same name is kept, and an empty
    /// one removes the label.
    pub fn honoring_page(labels: Labels) -> Self {
        let mut target = Self { honors_page: true, ..Self::new(labels) };
        target.key_prefix.insert(0, 0);
        target
    }

    /// The target's labels.
    pub fn labels(&self) -> &Labels {
        &self.labels
    }

    /// Parses a line's labels and adds the target's. `name_inside` says that the metric's name is
    /// written among the labels.
    #[cold]
    pub(super) fn apply(
        &self,
        label_text: &str,
        name_inside: bool,
        key_kind: RawKeyKind,
    ) -> Result<Labels, String> {
        let mut pairs = line::labels(label_text)?;
        let names = pairs.extract_if(.., |(key, _)| key == NAME_LABEL).count();
        let allowed_names = if name_inside { 1 } else { 0 };
        if names > allowed_names {
            return Err("the metric has two names".into());
        }
        let is_free = |key: &str| !self.honors_page || pairs.iter().all(|(name, _)| name != key);
        let added = self.labels.iter().filter(|label| is_free(label.key));
        let mut all: Vec<_> = added.map(Attribute::from).collect();

        let mut page_labels = Vec::new();
        for (key, value) in pairs {
            let is_bound = matches!(
                (key_kind, &*key),
                (RawKeyKind::TextBucket, "le") | (RawKeyKind::TextQuantile, "quantile")
            );
            if is_bound && let Ok(bound) = line::number(&value) {
                page_labels.push(Attribute::text(key, canonical(bound)));
            } else {
                page_labels.push(Attribute::text(key, value));
            }
        }
        let page_labels = Labels::prometheus(page_labels).map_err(|error| error.to_string())?;

        let mut renamed: Vec<Cow<'_, str>> = Vec::new();
        for label in page_labels.iter() {
            let mut key = Cow::from(label.key);
            if !self.honors_page && self.labels.get(&key).is_some() {
                while self.labels.get(&key).or(page_labels.get(&key)).is_some()
                    || renamed.contains(&key)
                {
                    key.to_mut().insert_str(0, "exported_");
                }
                renamed.push(key.clone());
            }
            all.push(Attribute::text(key, label.value));
        }
        Labels::prometheus(all).map_err(|error| error.to_string())
    }
}

/// Formats an `le` or `quantile` value as Prometheus 3 stores it, so that both scrapers make the
/// same series.
fn canonical(bound: f64) -> String {
    if !bound.is_finite() {
        let mut text = String::new();
        super::write::number(&mut text, bound);
        return text;
    }
    if bound == 0.0 || (1e-4..1e6).contains(&bound.abs()) {
        return format!("{:?}", bound + 0.0);
    }
    let text = format!("{bound:e}");
    let (digits, exponent) = text.split_once('e').unwrap_or((&text, "0"));
    format!("{digits}e{:+03}", exponent.parse().unwrap_or(0))
}
