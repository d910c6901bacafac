//! The labels of a physical GPU, and the reporting of catalogue fields under those labels.

use gpupipe_model::store::{SeriesId, Store};
use gpupipe_model::{Attribute, Batch, Labels, Point, Timestamp};
use serde::{Deserialize, Serialize};

use crate::catalogue::Field;

/// The identity of a physical GPU. It does not include the GPU's holders, so that pod churn does
/// not multiply the device's series.
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
pub struct Card {
    /// The name of the machine that the card is installed in.
    pub node: String,
    /// The card's index on its machine.
    pub index: u32,
    /// The card's UUID, with the vendor's prefix.
    pub uuid: String,
    /// The card's product name.
    pub model: String,
}

impl Card {
    /// The labels that identify the card: `gpu`, `gpu_uuid`, `model` and `node`.
    pub fn labels(&self) -> Labels {
        let index = self.index.to_string();
        Labels::from_pairs([
            ("gpu", index.as_str()),
            ("gpu_uuid", &self.uuid),
            ("model", &self.model),
            ("node", &self.node),
        ])
    }

    /// A [`Subject`] that reports under the card's identifying labels alone.
    pub fn subject(&self) -> Subject {
        Subject { labels: self.labels(), series: Vec::new() }
    }
}

/// A label set that catalogue fields are reported under. It remembers its series, so that
/// reporting allocates nothing.
#[derive(Debug, Deserialize, Serialize)]
pub struct Subject {
    labels: Labels,
    series: Vec<(Field, SeriesId)>,
}

impl Subject {
    /// A new subject with this subject's labels and `more`. Labels with empty values are left out.
    pub fn with(&self, more: &[(&str, &str)]) -> Self {
        let more = more.iter().filter(|(_, value)| !value.is_empty());
        let more = more.map(|&(key, value)| Attribute::text(key, value));
        let labels = self.labels.iter().map(Attribute::from).chain(more).collect();
        Self { labels, series: Vec::new() }
    }

    /// Adds a reading to `batch`. Returns false, and adds nothing, if the value is outside the
    /// field's valid range.
    pub fn report(
        &mut self,
        field: Field,
        value: f64,
        time: Timestamp,
        batch: &mut Batch,
        store: &mut Store,
    ) -> bool {
        if !field.row().valid.contains(&value) {
            return false;
        }
        let known = self.series.iter().find(|(known, _)| *known == field).map(|&(_, id)| id);
        let series = match known {
            Some(series) if store.renew(series) => series,
            _ => {
                let labels = self.with(field.row().label.as_slice()).labels;
                let key = store.plain_key(field.row().metric(), labels);
                let series = store.series(key);
                self.series.retain(|(known, _)| *known != field);
                self.series.push((field, series));
                series
            }
        };
        batch.push(Point::sample(series, time, value));
        true
    }
}
