//! The `shard_by` key: the labels that choose a series' replica or Kafka partition, and the
//! division of a request by those labels.

use std::collections::HashMap;
use std::hash::Hash;

use gpupipe_model::Batch;
use gpupipe_model::store::{SeriesMap, SeriesView, Store};
use gpupipe_pipeline::shard::KeyLabels;
use gpupipe_wire::otlp::{self, OtlpEncoder};
use gpupipe_wire::{Chunk, DecodeError, Encoder};
use schemars::JsonSchema;
use serde::Deserialize;

/// The size of the temporary store that one request is decoded into.
const SCRATCH_STORE_BYTES: usize = 256 << 20;

/// `shard_by`: the names of the labels whose values make a series' shard key.
#[derive(Clone, Deserialize, JsonSchema)]
#[serde(from = "KeyLabels")]
#[schemars(inline)]
pub(crate) struct ShardKey(Vec<String>);

impl From<KeyLabels> for ShardKey {
    fn from(labels: KeyLabels) -> Self {
        Self(labels.0)
    }
}

/// An OTLP request that has been decoded into a new store.
pub(crate) struct Request {
    pub batch: Batch,
    store: Store,
    /// The number of points that could not be decoded.
    pub lost: u64,
}

impl Request {
    pub(crate) fn decode(otlp: &[u8]) -> Result<Self, DecodeError> {
        let mut batch = Batch::default();
        let mut store = Store::new(SCRATCH_STORE_BYTES);
        let lost = otlp::decode(otlp, &mut batch)?.intern(&mut batch, &mut store).total();
        Ok(Self { batch, store, lost })
    }
}

impl ShardKey {
    pub(crate) fn labels(&self) -> &[String] {
        &self.0
    }

    /// The key of a series, such as `cluster=a,node=n1`. Senders of different releases must agree
    /// on keys, so this format must never change.
    pub(crate) fn of(&self, series: &SeriesView<'_>) -> String {
        let pairs = self.0.iter().map(|label| [label, "=", series.label(label)].concat());
        pairs.collect::<Vec<_>>().join(",")
    }

    /// Divides `request` into one part for each value that `choose` maps a key to. Each series'
    /// points stay in order.
    pub(crate) fn divide<K: Clone + Eq + Hash>(
        &self,
        Request { batch, store, .. }: &Request,
        choose: impl Fn(String) -> K,
    ) -> Vec<(K, Vec<Chunk>)> {
        let mut parts = Vec::<(K, Batch)>::new();
        let mut positions = HashMap::new();
        let mut known = SeriesMap::default();
        for point in batch.iter() {
            let at = known.get(point.series).unwrap_or_else(|| {
                let choice = choose(self.of(&store.view(point.series)));
                let at = *positions.entry(choice).or_insert_with_key(|choice| {
                    parts.push((choice.clone(), Batch::default()));
                    parts.len() - 1
                });
                known.insert(point.series, at);
                at
            });
            parts[at].1.push(point);
        }
        let mut encoder = OtlpEncoder::default();
        let encode = |(choice, batch): (K, Batch)| {
            let mut chunks = Vec::new();
            encoder.encode(&batch, store, &mut |chunk| chunks.push(chunk));
            (choice, chunks)
        };
        parts.into_iter().map(encode).collect()
    }
}
