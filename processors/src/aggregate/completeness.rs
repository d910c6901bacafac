//! The series that says, for each rule and window, whether any live series is missing from it, or
//! any of its time: after a crash, or for a rule that a reload has added.

use gpupipe_model::store::Store;
use gpupipe_model::{Batch, FamilyType, Labels, Metric, Point, Timestamp};
use gpupipe_pipeline::metrics::Meter;
use gpupipe_pipeline::shard::REPLICA_LABEL;

use super::output::Material;
use super::windows::Windows;

const NAME: &str = "gpupipe_aggregate_completeness_ratio";
const HELP: &str = "Series that counted in the window, over those known to be live.";

pub(super) struct Completeness {
    /// Keeps this process's series apart from those of others with the same config: a backend
    /// refuses a whole request for a second value at one timestamp.
    labels: [(&'static str, String); 3],
    /// By rule.
    pub rules: Vec<Score>,
    /// A crash before this may have taken whole windows with it.
    pub crashed: Timestamp,
}

#[derive(Clone, Default)]
pub(super) struct Score {
    /// Present and missing series. A series can be in a group of each material.
    counts: [(u64, u64); Material::ALL.len()],
    pub emitting: bool,
    /// Samples that arrived before this are missing.
    pub blind_until: Timestamp,
}

impl Completeness {
    pub(super) fn new(rules: usize, meter: &Meter, replica: &str) -> Self {
        let labels =
            [("pipeline", meter.pipeline()), ("processor", meter.name()), (REPLICA_LABEL, replica)];
        let labels = labels.map(|(key, value)| (key, value.to_owned()));
        Self { labels, rules: vec![Score::default(); rules], crashed: Timestamp(0) }
    }

    pub(super) fn add(&mut self, rule: usize, material: Material, present: u32, missing: u32) {
        let counts = &mut self.rules[rule].counts[material as usize];
        *counts = (counts.0 + u64::from(present), counts.1 + u64::from(missing));
    }

    /// Notes that no rule has seen what arrived before `now`.
    pub(super) fn blind(&mut self, now: Timestamp) {
        self.rules.iter_mut().for_each(|score| score.blind_until = now);
    }

    /// Emits what has been added, and if `ends`, markers for the rules that have no series left.
    pub(super) fn close(
        &mut self,
        windows: &Windows,
        (stamp, ends): (Timestamp, bool),
        out: &mut Batch,
        store: &mut Store,
    ) {
        for (score, number) in self.rules.iter_mut().zip(1..) {
            let counts = std::mem::take(&mut score.counts).into_iter().filter(|own| *own != (0, 0));
            let ratios =
                counts.map(|(present, missing)| present as f64 / (present + missing) as f64);
            let watched = windows.oldest_end().since(score.blind_until).min(windows.length());
            let ratio =
                ratios.reduce(f64::min).or((windows.closed() < self.crashed).then_some(0.0));
            let ratio = ratio.map(|ratio| ratio * watched.div_duration_f64(windows.length()));
            let was_emitting = std::mem::replace(&mut score.emitting, ratio.is_some());
            if score.emitting || was_emitting && ends {
                let number = u32::to_string(&number);
                let labels = self.labels.iter().map(|(key, value)| (*key, &**value));
                let labels = Labels::from_pairs(labels.chain([("rule", &*number)]));
                let metric = Metric::prometheus(NAME, FamilyType::Gauge);
                let key = store.plain_key(Metric { description: HELP.into(), ..metric }, labels);
                let series = store.series(key);
                let marker = Point::stale(series, stamp);
                out.push(ratio.map_or(marker, |ratio| Point::sample(series, stamp, ratio)));
            }
        }
    }
}
