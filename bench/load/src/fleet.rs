//! Generates remote write requests for a synthetic fleet, like that of `bench/yardstick/fleet.py`,
//! which supplies the metrics. A round is one sample of each series, like one scrape of the fleet.

use std::collections::BTreeMap;

use fastrand::Rng;
use parking_lot::Mutex;
use serde::Deserialize;

use crate::tally::Tally;

const GPUS: usize = 8;
const NODES_PER_REQUEST: usize = 6;
const MODELS: [&str; 3] = ["NVIDIA H100 80GB HBM3", "NVIDIA A100-SXM4-80GB", "NVIDIA H200"];
const KINDS: [&str; 4] = ["trainer", "inference", "finetune", "notebook"];
const BUSES: [&str; GPUS] = ["18", "2A", "3A", "5D", "9A", "AB", "BA", "DB"];

/// A metric of the fleet. A gauge's value lies between `idle` and `busy`. For a counter, those are
/// its increase in one round.
#[derive(Deserialize)]
struct Metric {
    name: String,
    idle: f64,
    busy: f64,
    decimals: i32,
    counter: bool,
}

/// The size of the fleet, and how hard its series are to cache.
#[derive(Deserialize)]
pub(crate) struct Shape {
    nodes: usize,
    metrics: Vec<Metric>,
    /// The share of pods that is replaced in each round.
    churn: f64,
    /// Whether each round sends the whole fleet's series in a new random order.
    shuffled: bool,
    /// Whether each series has a different label set, instead of sharing its card's.
    unshared: bool,
}

struct Card {
    /// The encoded labels that sort before `__name__`.
    labels_before: Box<[u8]>,
    /// The encoded labels that sort after `__name__`, without the last five bytes of the pod's
    /// name.
    labels_after: Box<[u8]>,
    /// The random seed of the pod that holds the card. All cards of one pod have the same seed,
    /// `phase` and `load`.
    pod: u64,
    /// A number from 0 to 1 that staggers the pod's replacement and its counters' first values.
    phase: f64,
    /// How busy the card is, from 0 to 1.
    load: f64,
}

/// The encoded labels and the rounding that are the same for every sample of one metric.
struct MetricFields {
    /// The encoded `__name__` label.
    name: Vec<u8>,
    /// The encoded `series` label, which makes the label set unique. Empty unless `unshared` is
    /// set.
    unique_label: Vec<u8>,
    /// The power of ten by which values are rounded.
    scale: f64,
}

pub(crate) struct Fleet {
    shape: Shape,
    cards: Vec<Card>,
    /// The encoded labels of each metric.
    fields: Vec<MetricFields>,
    /// The tally of the samples sent, for each metric.
    sent: Mutex<Vec<Tally>>,
    /// The next round's number.
    pub round: u64,
}

/// Builds one connection's requests.
pub(crate) struct Builder<'a> {
    fleet: &'a Fleet,
    /// The shuffled order of the series. Empty unless the fleet is shuffled.
    order: Vec<u32>,
    /// The round that `order` was made for.
    order_round: u64,
    plain: Vec<u8>,
    compressed: Vec<u8>,
}

fn put_varint(out: &mut Vec<u8>, mut value: u64) {
    while value >= 0x80 {
        out.push(value as u8 | 0x80);
        value >>= 7;
    }
    out.push(value as u8);
}

/// Encodes labels as protobuf fields. Each must be under 128 bytes, so that its length is one byte.
fn labels(pairs: &[(&str, &str)]) -> Vec<u8> {
    let field = |tag, bytes: &[u8]| [&[tag, bytes.len() as u8], bytes].concat();
    let label = |&(key, value): &(&str, &str)| {
        field(0x0a, &[field(0x0a, key.as_bytes()), field(0x12, value.as_bytes())].concat())
    };
    pairs.iter().flat_map(label).collect()
}

fn cards_of(node: usize) -> impl Iterator<Item = Card> {
    let mut rng = Rng::with_seed(node as u64);
    let model = MODELS[rng.usize(..3)];
    let pod_size = [1, 2, 4, 8, 8][rng.usize(..5)];
    let pods: [u64; GPUS] = std::array::from_fn(|_| rng.u64(..));
    (0..GPUS).map(move |gpu| {
        let id = format!("{:032x}", rng.u128(..));
        let pod = pods[gpu / pod_size];
        let uuid = ["GPU", &id[..8], &id[8..12], &id[12..16], &id[16..20], &id[20..]].join("-");
        let mut pod_rng = Rng::with_seed(pod);
        let kind = KINDS[pod_rng.usize(..4)];
        let before = labels(&[
            ("DCGM_FI_DRIVER_VERSION", "570.124.06"),
            ("Hostname", &format!("gpu-node-{node:05}")),
            ("UUID", &uuid),
        ]);
        let after = labels(&[
            ("cluster", &format!("prod-gpu-{}", node % 4)),
            ("container", kind),
            ("device", &format!("nvidia{gpu}")),
            ("gpu", &gpu.to_string()),
            ("modelName", model),
            ("namespace", &format!("ml-team-{:02}", pod_rng.u8(..20))),
            ("pci_bus_id", &format!("00000000:{}:00.0", BUSES[gpu])),
            ("pod", &format!("{kind}-{}-{:010x}-00000", pod_rng.u8(..200), pod_rng.u64(..1 << 40))),
        ]);
        let load = if pod_rng.f64() < 0.15 { 0.0 } else { 0.4 + 0.6 * pod_rng.f64() };
        Card {
            labels_before: before.into(),
            labels_after: after[..after.len() - 5].into(),
            pod,
            phase: pod_rng.f64(),
            load,
        }
    })
}

impl Fleet {
    pub(crate) fn new(shape: Shape) -> Self {
        let mut fields = Vec::new();
        for (nth, metric) in shape.metrics.iter().enumerate() {
            let unique_label =
                if shape.unshared { labels(&[("series", &nth.to_string())]) } else { Vec::new() };
            fields.push(MetricFields {
                name: labels(&[("__name__", &metric.name)]),
                unique_label,
                scale: 10f64.powi(metric.decimals),
            });
        }
        Self {
            cards: (0..shape.nodes).flat_map(cards_of).collect(),
            fields,
            sent: Mutex::new(vec![Tally::default(); shape.metrics.len()]),
            shape,
            round: 1,
        }
    }

    pub(crate) fn series(&self) -> usize {
        self.cards.len() * self.fields.len()
    }

    /// The number of requests in one round.
    pub(crate) fn requests(&self) -> usize {
        self.shape.nodes.div_ceil(NODES_PER_REQUEST)
    }

    pub(crate) fn sent(&self) -> BTreeMap<&str, Tally> {
        self.shape
            .metrics
            .iter()
            .map(|metric| &*metric.name)
            .zip(self.sent.lock().clone())
            .collect()
    }

    pub(crate) fn builder(&self) -> Builder<'_> {
        Builder {
            fleet: self,
            order: Vec::new(),
            order_round: 0,
            plain: Vec::new(),
            compressed: Vec::new(),
        }
    }
}

impl Builder<'_> {
    /// Builds and compresses the `nth` request of `round`, with the timestamp `millis`. Its samples
    /// are tallied as sent.
    pub(crate) fn body(
        &mut self,
        round: u64,
        nth: usize,
        millis: u64,
    ) -> Result<Vec<u8>, snap::Error> {
        let Self { fleet, order, order_round, plain, compressed } = self;
        let Fleet { shape, cards, fields, sent, .. } = fleet;
        let per_node = GPUS * fields.len();
        let all = cards.len() * fields.len();
        if shape.shuffled && *order_round != round {
            *order_round = round;
            *order = (0..all as u32).collect();
            Rng::with_seed(round).shuffle(order);
        }
        let mut time_field = vec![0x10];
        put_varint(&mut time_field, millis);
        let mut rng = Rng::with_seed(round << 32 | nth as u64);
        let per_request = NODES_PER_REQUEST * per_node;
        let mut tallies = vec![Tally::default(); fields.len()];
        plain.clear();
        for position in nth * per_request..all.min((nth + 1) * per_request) {
            let series = order.get(position).map_or(position, |&series| series as usize);
            let card = &cards[series / per_node * GPUS + series % GPUS];
            let metric_index = series % per_node / GPUS;
            let metric = &shape.metrics[metric_index];
            let MetricFields { name, unique_label, scale } = &fields[metric_index];

            let swing = (metric.busy - metric.idle) * card.load;
            let noise = rng.f64() / 4.0;
            let level = if metric.counter {
                (metric.idle + swing) * (1e3 + 1e5 * card.phase + round as f64 + noise)
            } else {
                metric.idle + swing * (1.0 - noise)
            };
            let value = (level * scale + 0.5) as u64 as f64 / scale;
            tallies[metric_index].record(value);

            // Churn replaces a pod by changing the last five characters of its name.
            let generation = (card.phase + round as f64 * shape.churn) as u64;
            let suffix = card.pod.wrapping_add(generation * 0x9e377);
            let suffix =
                [0, 4, 8, 12, 16].map(|shift| b"0123456789abcdef"[suffix as usize >> shift & 15]);
            let sample_header = [0x12, 9 + time_field.len() as u8, 0x09];
            let value = value.to_le_bytes();
            let pieces = [
                &*card.labels_before,
                name,
                &card.labels_after,
                &suffix,
                unique_label,
                &sample_header,
                &value,
                &time_field,
            ];
            plain.push(0x0a);
            put_varint(plain, pieces.iter().map(|piece| piece.len() as u64).sum());
            for piece in pieces {
                plain.extend_from_slice(piece);
            }
        }
        for (total, tally) in sent.lock().iter_mut().zip(tallies) {
            total.add(tally);
        }
        compressed.resize(compressed.len().max(snap::raw::max_compress_len(plain.len())), 0);
        let size = snap::raw::Encoder::new().compress(plain, compressed)?;
        Ok(compressed[..size].to_vec())
    }
}
