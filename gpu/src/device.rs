use gpupipe_model::store::{SeriesId, Store};
use gpupipe_model::{Attribute, Batch, Labels, Point, Timestamp};

use crate::catalogue::Field;

/// What identifies a physical GPU. Its holders are no part of this, so that pod churn doesn't
/// multiply the device's series.
#[derive(Clone, Debug, PartialEq)]
pub struct Card {
    /// The machine that it is in.
    pub node: String,
    /// Its index on that machine.
    pub index: u32,
    /// Its UUID, with the vendor's prefix.
    pub uuid: String,
    /// Its product name.
    pub model: String,
}

impl Card {
    /// The device labels.
    pub fn labels(&self) -> Labels {
        let index = self.index.to_string();
        Labels::from_pairs([
            ("gpu", index.as_str()),
            ("gpu_uuid", &self.uuid),
            ("model", &self.model),
            ("node", &self.node),
        ])
    }

    /// The subject with just the device labels.
    pub fn subject(&self) -> Subject {
        Subject { labels: self.labels(), series: Vec::new() }
    }
}

/// A label set that catalogue fields are reported under. It remembers its series, so that
/// reporting allocates nothing.
#[derive(Debug)]
pub struct Subject {
    labels: Labels,
    series: Vec<(Field, SeriesId)>,
}

impl Subject {
    /// A subject with these labels too. Empty values are left out.
    pub fn with(&self, more: &[(&str, &str)]) -> Self {
        let more = more.iter().filter(|(_, value)| !value.is_empty());
        let more = more.map(|&(key, value)| Attribute::text(key, value));
        let labels = self.labels.iter().map(Attribute::from).chain(more).collect();
        Self { labels, series: Vec::new() }
    }

    /// Adds a reading to `batch`. False if it is outside the field's range, and so left out.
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
        let series = known.filter(|&id| store.renew(id)).unwrap_or_else(|| {
            let key = store
                .plain_key(field.row().metric(), self.with(field.row().label.as_slice()).labels);
            let id = store.series(key);
            self.series.retain(|(known, _)| *known != field);
            self.series.push((field, id));
            id
        });
        batch.push(Point::sample(series, time, value));
        true
    }
}
