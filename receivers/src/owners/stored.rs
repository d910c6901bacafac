//! Saves the live allocation series as protobuf, so that after a restart gpupipe can end the series
//! of holders that left meanwhile. Fields may be added, but never changed or renumbered.

use std::collections::BTreeMap;

use gpupipe_gpu::catalogue::Field;
use gpupipe_model::Labels;
use prost::Message;

use crate::devices::{Instance, Key, LiveSeries};

#[derive(Message)]
struct State {
    #[prost(message, repeated, tag = 1)]
    cards: Vec<Card>,
}

#[derive(Message)]
struct Card {
    #[prost(btree_map = "string, string", tag = 1)]
    labels: BTreeMap<String, String>,
    #[prost(message, repeated, tag = 2)]
    series: Vec<Live>,
}

#[derive(Message)]
struct Live {
    #[prost(string, tag = 1)]
    name: String,
    #[prost(uint32, optional, tag = 2)]
    instance: Option<u32>,
    #[prost(string, tag = 3)]
    profile: String,
    /// The series' extra labels, as alternating names and values.
    #[prost(string, repeated, tag = 4)]
    tags: Vec<String>,
}

/// Encodes the live series of each card. The same series always give the same bytes.
pub(super) fn encode(cards: &BTreeMap<String, LiveSeries>) -> Vec<u8> {
    let live = |key: &Key| Live {
        name: key.row().map_or("", |row| row.name).into(),
        instance: key.instance.as_ref().map(|instance| instance.id),
        profile: key.instance.as_ref().map_or("", |instance| &instance.profile).into(),
        tags: key.tags.iter().flat_map(|(key, value)| [key.to_string(), value.clone()]).collect(),
    };
    let card = |card: &LiveSeries| {
        let (labels, keys) = card.live();
        let mut series: Vec<_> = keys.map(live).collect();
        series.sort_by_cached_key(Message::encode_to_vec);
        Card {
            labels: labels.pairs().map(|(key, value)| (key.into(), value.into())).collect(),
            series,
        }
    };
    State { cards: cards.values().map(card).collect() }.encode_to_vec()
}

/// Decodes the live series of each card, by UUID. Returns `None` if `bytes` are not such a state.
pub(super) fn decode(bytes: &[u8]) -> Option<BTreeMap<String, LiveSeries>> {
    let key = |Live { name, instance, profile, tags }: &Live| {
        let instance = instance.map(|id| Instance { id, profile: profile.as_str().into() });
        let tags =
            tags.as_chunks().0.iter().map(|[key, value]| (key.clone().into(), value.clone()));
        Some(Key {
            tags: tags.collect(),
            ..Key::on(Field::of_series(name, |_| "")?, instance.as_ref())
        })
    };
    let card = |Card { labels, series }: &Card| {
        let keys: Vec<_> = series.iter().map(key).collect::<Option<_>>()?;
        let device_labels =
            Labels::from_pairs(labels.iter().map(|(key, value)| (&**key, &**value)));
        Some((labels.get("gpu_uuid")?.clone(), LiveSeries::inherited(device_labels, keys)))
    };
    State::decode(bytes).ok()?.cards.iter().map(card).collect()
}
