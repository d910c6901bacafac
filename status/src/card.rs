//! What the status page knows of one card: its names, its devices and its faults.

use std::sync::Arc;

use gpupipe_gpu::activity::Thresholds;
use gpupipe_gpu::catalogue::Field;
use gpupipe_gpu::{cards, partition};
use gpupipe_model::store::SeriesView;

use crate::clock::Seconds;
use crate::device::{Device, InfoSeries, State};
use crate::memory::clip;

/// When a card falls silent, the page keeps showing the faults that were reported at most this long
/// before the card's last sample. The margin is needed because `gpu_diagnose` reports its verdicts
/// only every 30 s.
const FINAL_FAULT_WINDOW: Seconds = 60;

/// Whether `info` is a fault that lasted until its card's last sample.
fn is_final_fault(info: &InfoSeries, card_last_seen: Seconds) -> bool {
    info.is_fault() && card_last_seen.saturating_sub(info.last_seen) <= FINAL_FAULT_WINDOW
}

/// A device that work can run on now: a partition, or a card that has no partitions.
pub(crate) struct Slice<'a> {
    pub device: &'a Device,
    /// The device's share of its card's compute.
    pub share: f64,
    pub state: State,
}

/// The state that the largest share of a card's `slices` is in.
pub(crate) fn dominant_state(slices: &[Slice<'_>]) -> State {
    let share = |state: State| -> f64 {
        slices.iter().filter(|slice| slice.state == state).map(|slice| slice.share).sum()
    };
    let states = slices.iter().map(|slice| slice.state);
    states.max_by(|&a, &b| share(a).total_cmp(&share(b))).unwrap_or(State::Unknown)
}

/// One physical card.
pub(crate) struct Card {
    pub node: Box<str>,
    pub index: Box<str>,
    pub model: Box<str>,
    pub is_simulated: bool,
    /// The names of the pipelines that have carried the card. They decide its activity thresholds.
    pub pipelines: Vec<Arc<str>>,
    /// The whole card, followed by its partitions.
    pub devices: Vec<Device>,
    /// When the last of the card's samples arrived.
    pub last_seen: Seconds,
}

impl Card {
    /// Makes a card with no readings, named by the labels of its first series.
    pub(crate) fn new(series: SeriesView<'_>, now: Seconds) -> Self {
        Self {
            node: clip(cards::machine(series)).into(),
            index: clip(series.label("gpu")).into(),
            model: clip(series.label("model")).into(),
            is_simulated: series.label("simulated") == "true",
            pipelines: Vec::new(),
            devices: vec![Device::default()],
            last_seen: now,
        }
    }

    /// Takes the card's node, index and model from a new series of `pipeline`, where the series has
    /// them. They can change, since a rented card may come back in another machine.
    pub(crate) fn note_series(&mut self, series: SeriesView<'_>, pipeline: &Arc<str>) {
        let update = |name: &mut Box<str>, key| {
            let value = clip(series.label(key));
            if !value.is_empty() && **name != *value {
                *name = value.into();
            }
        };
        update(&mut self.node, "node");
        update(&mut self.index, "gpu");
        update(&mut self.model, "model");
        if !self.pipelines.contains(pipeline) {
            self.pipelines.push(pipeline.clone());
        }
    }

    /// An estimate of the memory that the card takes outside the table of cards.
    pub(crate) fn heap_bytes(&self) -> usize {
        /// An allowance in bytes for the allocator's overhead on a card's names, and for the card's
        /// list of pipelines.
        const OVERHEAD: usize = 128;
        let device_bytes: usize = self.devices.iter().map(Device::bytes).sum();
        OVERHEAD + self.node.len() + self.index.len() + self.model.len() + device_bytes
    }

    /// The device that holds the readings of the card as a whole.
    pub(crate) fn whole(&self) -> &Device {
        &self.devices[0]
    }

    /// Removes the allocations, verdicts and XIDs that the page can no longer show.
    pub(crate) fn remove_expired(&mut self, now: Seconds) {
        for device in &mut self.devices {
            device.info.retain(|info| info.is_live(now) || is_final_fault(info, self.last_seen));
        }
    }

    /// The card's faults of one kind: its XIDs or its health verdicts, as `field` says. A card that
    /// falls silent keeps its last faults, or the alarm would vanish when a fault kills the
    /// machine.
    pub(crate) fn faults(&self, field: Field, now: Seconds) -> impl Iterator<Item = &InfoSeries> {
        let is_silent = !self.devices.iter().any(|device| device.has_readings(now));
        let is_shown = move |fault: &&InfoSeries| {
            fault.is_live(now) || is_silent && is_final_fault(fault, self.last_seen)
        };
        let all = self.devices.iter().flat_map(|device| &device.info);
        all.filter(move |info| info.field == field && info.is_fault()).filter(is_shown)
    }

    fn is_down(&self, now: Seconds) -> bool {
        self.whole().reading(Field::Up, now) == Some(0.0)
    }

    /// The card's partitions that still report. The whole card if there are none, or if it is down.
    pub(crate) fn slices(&self, thresholds: &Thresholds, now: Seconds) -> Vec<Slice<'_>> {
        let whole = self.whole();
        if self.is_down(now) {
            return vec![Slice { device: whole, share: 1.0, state: State::Down }];
        }
        let reports = |device: &&Device| device.has_readings(now) || device.has_allocation(now);
        let partitions: Vec<_> = self.devices[1..].iter().filter(reports).collect();
        if partitions.is_empty() {
            return vec![Slice { device: whole, share: 1.0, state: whole.state(thresholds, now) }];
        }
        let equal_share = 1.0 / partitions.len() as f64;
        let mut slices = Vec::new();
        for device in partitions {
            let share = self.partition_share(device).unwrap_or(equal_share);
            slices.push(Slice { device, share, state: device.state(thresholds, now) });
        }
        // Scale the partitions' shares down if they add up to more than 1. That happens just after
        // a card is partitioned anew, while the old partitions' readings are still recent.
        let total = slices.iter().map(|slice| slice.share).sum::<f64>().max(1.0);
        for slice in &mut slices {
            slice.share /= total;
        }
        slices
    }

    /// A partition's share of the card's compute. `None` if its profile does not tell.
    fn partition_share(&self, device: &Device) -> Option<f64> {
        let siblings = self.devices[1..].iter().filter(|other| other.profile == device.profile);
        let ids = siblings.map(|sibling| &*sibling.instance);
        partition::share_among(&self.model, &device.profile, ids)
    }

    /// What is wrong with the card's hardware: `down`, or a verdict on its health. `power_capped` is
    /// no alarm, because a power cap is normal at full load.
    pub(crate) fn alarm(&self, now: Seconds) -> Option<&str> {
        if self.is_down(now) {
            return Some("down");
        }
        let mut verdicts = self.faults(Field::Verdict, now).map(|fault| fault.label("verdict"));
        verdicts.find(|&verdict| verdict != "power_capped")
    }
}
