//! What is known of one card now, and the state that follows from it.

use std::sync::Arc;

use gpupipe_gpu::activity::is_silent;
use gpupipe_gpu::catalogue::Field;
use gpupipe_gpu::holder::{SHARING_LABEL, Sharing};
use gpupipe_gpu::partition;
use gpupipe_model::Labels;
use gpupipe_model::store::{SeriesId, SeriesView};
use serde::Serialize;

use super::board::{Seconds, clip};

/// How long a reading stands without another. Two minutes is the longest scrape interval in use.
const STANDS: Seconds = 150;
/// The defaults of `gpu_diagnose`, here for one reading and not for a window's mean.
const IDLE_BELOW: f64 = 0.05;
const KERNEL_BUSY_ABOVE: f64 = 0.8;
const SM_IDLE_BELOW: f64 = 0.1;

/// The readings that are kept.
pub(super) const FIGURES: [Field; 11] = [
    Field::Up,
    Field::Power,
    Field::Temperature,
    Field::KernelActive,
    Field::EngineActive,
    Field::SmActive,
    Field::SmOccupancy,
    Field::TensorActive,
    Field::DramActive,
    Field::MemoryUsed,
    Field::MemoryFree,
];

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum State {
    Working,
    /// Kernels run, and use almost none of it.
    LooksBusy,
    /// Held, and doing nothing.
    Idle,
    /// Doing nothing, with no holder that is known.
    Free,
    Unknown,
    Down,
}

/// A series whose labels are the point: an allocation, a verdict, or a count of XIDs.
pub(super) struct Fact {
    pub field: Field,
    pub series: SeriesId,
    pub labels: Labels,
    pub value: f64,
    pub seen: Seconds,
    /// A marker has come. Only a fault is kept after that, in case the card has fallen silent.
    pub has_ended: bool,
}

impl Fact {
    fn stands(&self, now: Seconds) -> bool {
        !self.has_ended && now.saturating_sub(self.seen) < STANDS
    }

    pub(super) fn is_fault(&self) -> bool {
        self.field == Field::XidErrors || self.label("kind") == "health"
    }

    /// The labels that are kept for `field`. A holder's tenant goes under `tenant`.
    pub(super) fn labels(field: Field, series: SeriesView<'_>, tenant_label: &str) -> Labels {
        let keys: &[&str] = match field {
            Field::Allocation => {
                &["tenant", "namespace", "pod", "container", "hpc_job", SHARING_LABEL]
            }
            Field::Verdict => &["verdict", "kind", "action"],
            _ => &["xid", "severity"],
        };
        let value = |key| clip(series.label(if key == "tenant" { tenant_label } else { key }));
        Labels::from_pairs(keys.iter().map(|&key| (key, value(key))))
    }

    pub(super) fn label(&self, key: &str) -> &str {
        self.labels.get(key).unwrap_or_default()
    }

    pub(super) fn bytes(&self) -> usize {
        2 * size_of::<Self>() + self.labels.weight()
    }
}

/// The card itself, or one of its partitions.
#[derive(Default)]
pub(super) struct Device {
    pub instance: Box<str>,
    pub profile: Box<str>,
    /// By [`FIGURES`]. One that was seen at 0 is missing.
    pub readings: [(f32, Seconds); FIGURES.len()],
    pub facts: Vec<Fact>,
}

impl Device {
    pub(super) fn bytes(&self) -> usize {
        let facts: usize = self.facts.iter().map(Fact::bytes).sum();
        2 * size_of::<Self>() + self.instance.len() + self.profile.len() + facts
    }

    pub(super) fn reading(&self, field: Field, now: Seconds) -> Option<f64> {
        let (value, seen) = self.readings[FIGURES.iter().position(|&own| own == field)?];
        (now.saturating_sub(seen) < STANDS).then_some(value.into())
    }

    pub(super) fn facts(&self, field: Field, now: Seconds) -> impl Iterator<Item = &Fact> {
        self.facts.iter().filter(move |fact| fact.field == field && fact.stands(now))
    }

    fn has_readings(&self, now: Seconds) -> bool {
        FIGURES.iter().any(|&field| self.reading(field, now).is_some())
    }

    /// Those that name a holder.
    pub(super) fn holders(&self, now: Seconds) -> impl Iterator<Item = &Fact> {
        let is_known = |fact: &&Fact| fact.label(SHARING_LABEL) != Sharing::Unknown.word();
        self.facts(Field::Allocation, now).filter(is_known)
    }

    /// Under MIG there is only the instance's engine activity.
    pub(super) fn kernel(&self, now: Seconds) -> Option<f64> {
        self.reading(Field::KernelActive, now).or_else(|| self.reading(Field::EngineActive, now))
    }

    /// Its best measure of work, and the name of that signal.
    pub(super) fn activity(&self, now: Seconds) -> Option<(f64, &'static str)> {
        let [kernel, engine, sm] = [Field::KernelActive, Field::EngineActive, Field::SmActive]
            .map(|field| self.reading(field, now));
        let trusted = if is_silent(kernel, engine, sm) { 2 } else { 0 };
        let signals = [(sm, "sm"), (engine, "engine"), (kernel, "kernel")];
        signals[trusted..].iter().find_map(|&(value, name)| Some((value?, name)))
    }

    fn state(&self, now: Seconds) -> State {
        let Some((activity, signal)) = self.activity(now) else { return State::Unknown };
        let looks_busy = self.kernel(now).is_some_and(|kernel| kernel >= KERNEL_BUSY_ABOVE);
        if looks_busy && signal == "sm" && activity < SM_IDLE_BELOW {
            State::LooksBusy
        } else if activity >= IDLE_BELOW {
            State::Working
        } else if self.holders(now).next().is_some() {
            State::Idle
        } else if self.facts(Field::Allocation, now).next().is_some() {
            State::Unknown
        } else {
            State::Free
        }
    }
}

/// Whether it is a fault that held until its card was last `seen`. Verdicts come every 30 s.
fn was_last_word(fact: &Fact, seen: Seconds) -> bool {
    fact.is_fault() && seen.saturating_sub(fact.seen) <= 60
}

/// A device that work runs on.
pub(super) struct Slice<'a> {
    pub device: &'a Device,
    /// Of the card's compute.
    pub share: f64,
    pub state: State,
}

pub(super) struct Card {
    pub serial: u32,
    pub uuid: Arc<str>,
    pub node: Arc<str>,
    pub index: Arc<str>,
    pub model: Arc<str>,
    pub is_simulated: bool,
    /// The card itself comes first.
    pub devices: Vec<Device>,
    pub seen: Seconds,
}

impl Card {
    pub(super) fn bytes(&self) -> usize {
        let names = [&self.uuid, &self.node, &self.index, &self.model].map(|name| 32 + name.len());
        let devices = self.devices.iter().map(Device::bytes);
        2 * size_of::<Self>() + devices.chain(names).sum::<usize>()
    }

    pub(super) fn forget_old(&mut self, now: Seconds) {
        for device in &mut self.devices {
            device.facts.retain(|fact| fact.stands(now) || was_last_word(fact, self.seen));
        }
    }

    /// Its XIDs, or its verdicts on health. A card that falls silent keeps those that it last had, or
    /// a machine that dies of a fault would clear its own alarm.
    pub(super) fn faults(&self, field: Field, now: Seconds) -> impl Iterator<Item = &Fact> {
        let is_silent = !self.devices.iter().any(|device| device.has_readings(now));
        let facts = self.devices.iter().flat_map(|device| &device.facts);
        let faults = facts.filter(move |fact| fact.field == field && fact.is_fault());
        faults.filter(move |fact| fact.stands(now) || is_silent && was_last_word(fact, self.seen))
    }

    pub(super) fn is_down(&self, now: Seconds) -> bool {
        self.devices[0].reading(Field::Up, now) == Some(0.0)
    }

    /// The partitions that report, or else the whole card.
    pub(super) fn slices(&self, now: Seconds) -> Vec<Slice<'_>> {
        let reports = |device: &&Device| {
            device.has_readings(now) || device.facts(Field::Allocation, now).next().is_some()
        };
        let partitions: Vec<_> = self.devices[1..].iter().filter(reports).collect();
        let slice = |device, share| {
            let state = if self.is_down(now) { State::Down } else { Device::state(device, now) };
            Slice { device, share, state }
        };
        if partitions.is_empty() || self.is_down(now) {
            return vec![slice(&self.devices[0], 1.0)];
        }
        let equal = 1.0 / partitions.len() as f64;
        let share = |own: &Device| partition::share(&self.model, &own.profile).unwrap_or(equal);
        // While a card is partitioned anew, the old instances may still stand.
        let total = partitions.iter().map(|own| share(own)).sum::<f64>().max(1.0);
        partitions.into_iter().map(|device| slice(device, share(device) / total)).collect()
    }

    /// What is wrong with its hardware, if anything is. A power cap is normal at full load.
    pub(super) fn alarm(&self, now: Seconds) -> Option<&str> {
        let mut faults = self.faults(Field::Verdict, now);
        let fault = faults.find(|own| own.label("verdict") != "power_capped");
        self.is_down(now).then_some("down").or(fault.map(|own| own.label("verdict")))
    }
}
