//! A series' labels: its line's, and those of the target that it was scraped from.

use std::borrow::Cow;

use gpupipe_model::{Attribute, Labels, NAME_LABEL};

use super::line;
use super::page::Line;
use crate::Spelling;
use crate::proto::Put;

/// The labels that a scrape adds to each of a page's series.
#[derive(Debug, Default)]
pub struct TargetLabels {
    labels: Labels,
    honors_page: bool,
    /// Goes before a series' own text in its spelling, since the result depends on both.
    pub(super) spelling: Vec<u8>,
}

impl TargetLabels {
    /// Where a page has one of these too, the page's is renamed `exported_<name>`.
    pub fn new(labels: Labels) -> Self {
        let mut spelling = Vec::new();
        spelling.put_nested(1, |out| {
            for label in labels.iter() {
                out.put_text(1, label.key);
                out.put_text(2, label.value);
            }
        });
        Self { labels, honors_page: false, spelling }
    }

    /// Where a page has one of these too, the page's stands, and an empty one removes it.
    pub fn honoring_page(labels: Labels) -> Self {
        let mut target = Self { honors_page: true, ..Self::new(labels) };
        target.spelling.insert(0, 0);
        target
    }

    /// The labels themselves.
    pub fn labels(&self) -> &Labels {
        &self.labels
    }

    #[cold]
    pub(super) fn apply(&self, line: &Line<'_>, spelling: Spelling) -> Result<Labels, String> {
        let mut pairs = line::labels(line.labels)?;
        let names = pairs.extract_if(.., |(key, _)| key == NAME_LABEL).count();
        if names > usize::from(line.name_inside) {
            return Err("the metric has two names".into());
        }
        let is_free = |key: &str| !self.honors_page || pairs.iter().all(|(own, _)| own != key);
        let added = self.labels.iter().filter(|label| is_free(label.key));
        let mut all: Vec<_> = added.map(Attribute::from).collect();
        let own =
            pairs.into_iter().map(|(key, value)| match (spelling, &*key, line::number(&value)) {
                (Spelling::TextBucket, "le", Ok(bound))
                | (Spelling::TextQuantile, "quantile", Ok(bound)) => {
                    Attribute::text(key, canonical(bound))
                }
                _ => Attribute::text(key, value),
            });
        let own = Labels::prometheus(own.collect()).map_err(|error| error.to_string())?;

        let mut renamed: Vec<Cow<'_, str>> = Vec::new();
        for label in own.iter() {
            let mut key = Cow::from(label.key);
            if !self.honors_page && self.labels.get(&key).is_some() {
                while self.labels.get(&key).or(own.get(&key)).is_some() || renamed.contains(&key) {
                    key.to_mut().insert_str(0, "exported_");
                }
                renamed.push(key.clone());
            }
            all.push(Attribute::text(key, label.value));
        }
        Labels::prometheus(all).map_err(|error| error.to_string())
    }
}

/// A bound as Prometheus 3 stores it, so that both scrapers make the same series.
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
