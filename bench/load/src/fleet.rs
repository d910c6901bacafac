//! A fleet like that of `bench/yardstick/fleet.py`, whose metrics it is given. A round has one sample
//! of each series.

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

/// A gauge lies between `idle` and `busy`. For a counter those are its growth in a round.
#[derive(Deserialize)]
struct Metric {
    name: String,
    idle: f64,
    busy: f64,
    decimals: i32,
    counter: bool,
}

#[derive(Deserialize)]
pub(crate) struct Shape {
    nodes: usize,
    metrics: Vec<Metric>,
    /// The share of pods that is replaced in each round.
    churn: f64,
    /// Each round has the whole fleet's series in a new random order.
    shuffled: bool,
    /// Each series has a label set of its own.
    unshared: bool,
}

struct Card {
    /// Its label fields before the name, and those after it up to the pod's suffix.
    sides: [Box<[u8]>; 2],
    /// These three are the same for all of a pod's cards.
    pod: u64,
    phase: f64,
    load: f64,
}

pub(crate) struct Fleet {
    shape: Shape,
    cards: Vec<Card>,
    /// By metric: its name label, the label that sets it apart if any, and the power of ten to round by.
    fields: Vec<([Vec<u8>; 2], f64)>,
    sent: Mutex<Vec<Tally>>,
    /// The next round's number.
    pub round: u64,
}

/// Builds one connection's requests.
pub(crate) struct Builder<'a> {
    fleet: &'a Fleet,
    /// If it is shuffled: a round, and its series in order.
    order: (u64, Vec<u32>),
    plain: Vec<u8>,
    packed: Vec<u8>,
}

fn put_varint(out: &mut Vec<u8>, mut value: u64) {
    while value >= 0x80 {
        out.push(value as u8 | 0x80);
        value >>= 7;
    }
    out.push(value as u8);
}

/// All are under 128 bytes.
fn labels(pairs: &[(&str, &str)]) -> Vec<u8> {
    let field = |tag, bytes: &[u8]| [&[tag, bytes.len() as u8], bytes].concat();
    let label = |&(key, value): &(&str, &str)| {
        field(0x0a, &[field(0x0a, key.as_bytes()), field(0x12, value.as_bytes())].concat())
    };
    pairs.iter().flat_map(label).collect()
}

fn cards_of(node: usize) -> impl Iterator<Item = Card> {
    let mut rng = Rng::with_seed(node as u64);
    let (model, pod_size) = (MODELS[rng.usize(..3)], [1, 2, 4, 8, 8][rng.usize(..5)]);
    let pods: [u64; GPUS] = std::array::from_fn(|_| rng.u64(..));
    (0..GPUS).map(move |gpu| {
        let (id, pod) = (format!("{:032x}", rng.u128(..)), pods[gpu / pod_size]);
        let uuid = ["GPU", &id[..8], &id[8..12], &id[12..16], &id[16..20], &id[20..]].join("-");
        let mut own = Rng::with_seed(pod);
        let kind = KINDS[own.usize(..4)];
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
            ("namespace", &format!("ml-team-{:02}", own.u8(..20))),
            ("pci_bus_id", &format!("00000000:{}:00.0", BUSES[gpu])),
            ("pod", &format!("{kind}-{}-{:010x}-00000", own.u8(..200), own.u64(..1 << 40))),
        ]);
        let load = if own.f64() < 0.15 { 0.0 } else { 0.4 + 0.6 * own.f64() };
        Card {
            sides: [before.into(), after[..after.len() - 5].into()],
            pod,
            phase: own.f64(),
            load,
        }
    })
}

impl Fleet {
    pub(crate) fn new(shape: Shape) -> Self {
        let fields = |(nth, metric): (usize, &Metric)| {
            let apart = shape.unshared.then(|| labels(&[("series", &nth.to_string())]));
            let name = labels(&[("__name__", &metric.name)]);
            ([name, apart.unwrap_or_default()], 10f64.powi(metric.decimals))
        };
        Self {
            cards: (0..shape.nodes).flat_map(cards_of).collect(),
            fields: shape.metrics.iter().enumerate().map(fields).collect(),
            sent: Mutex::new(vec![Tally::default(); shape.metrics.len()]),
            shape,
            round: 1,
        }
    }

    pub(crate) fn series(&self) -> usize {
        self.cards.len() * self.fields.len()
    }

    /// In a round.
    pub(crate) fn requests(&self) -> usize {
        self.shape.nodes.div_ceil(NODES_PER_REQUEST)
    }

    pub(crate) fn sent(&self) -> BTreeMap<&str, Tally> {
        self.shape.metrics.iter().map(|own| &*own.name).zip(self.sent.lock().clone()).collect()
    }

    pub(crate) fn builder(&self) -> Builder<'_> {
        Builder { fleet: self, order: (0, Vec::new()), plain: Vec::new(), packed: Vec::new() }
    }
}

impl Builder<'_> {
    /// The `nth` request of `round`, compressed. It counts as sent.
    pub(crate) fn body(
        &mut self,
        round: u64,
        nth: usize,
        millis: u64,
    ) -> Result<Vec<u8>, snap::Error> {
        let Self { fleet: Fleet { shape, cards, fields, sent, .. }, order, plain, packed } = self;
        let (per_node, all) = (GPUS * fields.len(), cards.len() * fields.len());
        if shape.shuffled && order.0 != round {
            *order = (round, (0..all as u32).collect());
            Rng::with_seed(round).shuffle(&mut order.1);
        }
        let (mut stamp, mut rng) = (vec![0x10], Rng::with_seed(round << 32 | nth as u64));
        put_varint(&mut stamp, millis);
        let (size, mut tallies) =
            (NODES_PER_REQUEST * per_node, vec![Tally::default(); fields.len()]);
        plain.clear();
        for position in nth * size..all.min((nth + 1) * size) {
            let series = order.1.get(position).map_or(position, |&own| own as usize);
            let (card, at) =
                (&cards[series / per_node * GPUS + series % GPUS], series % per_node / GPUS);
            let (metric, ([name, apart], scale)) = (&shape.metrics[at], &fields[at]);
            let (swing, noise) = ((metric.busy - metric.idle) * card.load, rng.f64() / 4.0);
            let level = match metric.counter {
                true => (metric.idle + swing) * (1e3 + 1e5 * card.phase + round as f64 + noise),
                false => metric.idle + swing * (1.0 - noise),
            };
            let value = (level * scale + 0.5) as u64 as f64 / scale;
            tallies[at].note(value);
            let generation = (card.phase + round as f64 * shape.churn) as u64;
            let suffix = card.pod.wrapping_add(generation * 0x9e377);
            let suffix =
                [0, 4, 8, 12, 16].map(|shift| b"0123456789abcdef"[suffix as usize >> shift & 15]);
            let (head, value) = ([0x12, 9 + stamp.len() as u8, 0x09], value.to_le_bytes());
            let pieces =
                [&*card.sides[0], name, &card.sides[1], &suffix, apart, &head, &value, &stamp];
            plain.push(0x0a);
            put_varint(plain, pieces.iter().map(|piece| piece.len() as u64).sum());
            pieces.iter().for_each(|piece| plain.extend_from_slice(piece));
        }
        sent.lock().iter_mut().zip(tallies).for_each(|(all, own)| all.add(own));
        packed.resize(packed.len().max(snap::raw::max_compress_len(plain.len())), 0);
        snap::raw::Encoder::new().compress(plain, packed).map(|size| packed[..size].to_vec())
    }
}
