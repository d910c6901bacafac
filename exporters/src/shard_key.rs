//! The labels that decide where a series goes, and the division of a request by them.

use std::collections::HashMap;
use std::hash::Hash;

use gpupipe_model::Batch;
use gpupipe_model::store::{SeriesMap, SeriesView, Store};
use gpupipe_pipeline::shard::KeyLabels;
use gpupipe_wire::otlp::{self, OtlpEncoder};
use gpupipe_wire::{Chunk, DecodeError, Encoder};
use schemars::JsonSchema;
use serde::Deserialize;

/// For the series of one request.
const SCRATCH_STORE_BYTES: usize = 256 << 20;

/// `shard_by`.
#[derive(Clone, Deserialize, JsonSchema)]
#[serde(from = "KeyLabels")]
#[schemars(inline)]
pub(crate) struct ShardKey(Vec<String>);

impl From<KeyLabels> for ShardKey {
    fn from(labels: KeyLabels) -> Self {
        Self(labels.0)
    }
}

/// A request's points, with a store of their own.
pub(crate) struct Request {
    pub batch: Batch,
    store: Store,
    /// Points that could not be read back.
    pub lost: u64,
}

impl Request {
    pub(crate) fn decode(otlp: &[u8]) -> Result<Self, DecodeError> {
        let (mut batch, mut store) = (Batch::default(), Store::new(SCRATCH_STORE_BYTES));
        let lost = otlp::decode(otlp, &mut batch)?.intern(&mut batch, &mut store).total();
        Ok(Self { batch, store, lost })
    }
}

impl ShardKey {
    /// As in `cluster=a,node=n1`. Senders of every release must agree on it.
    pub(crate) fn of(&self, series: &SeriesView<'_>) -> String {
        let pairs = self.0.iter().map(|label| [label, "=", series.label(label)].concat());
        pairs.collect::<Vec<_>>().join(",")
    }

    /// The parts of `request`, by what `choose` makes of each key. Each series keeps its order.
    pub(crate) fn divide<K: Clone + Eq + Hash>(
        &self,
        Request { batch, store, .. }: &Request,
        choose: impl Fn(String) -> K,
    ) -> Vec<(K, Vec<Chunk>)> {
        let (mut parts, mut positions) = (Vec::<(K, Batch)>::new(), HashMap::new());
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
