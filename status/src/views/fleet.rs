//! `/api/v1/fleet`: a summary of every GPU, with sums for each tenant and for the whole fleet.

use std::collections::BTreeMap;

use ahash::HashMap;
use gpupipe_gpu::activity::{Signal, Thresholds};
use gpupipe_gpu::catalogue::Field;
use serde::Serialize;

use super::values::rounded;
use crate::card::{Card, Slice, dominant_state};
use crate::clock::{self, Seconds};
use crate::device::State;
use crate::fleet_state::FleetState;

/// The body of `/api/v1/fleet`: every GPU, and sums by tenant.
#[derive(Serialize)]
pub struct Fleet {
    /// Whether any pipeline is known to carry GPU series.
    configured: bool,
    simulated: bool,
    /// Whether some of the fleet is missing from the view, because the status page ran out of
    /// memory.
    partial: bool,
    /// The activity under which a card is idle. Where pipelines differ, this is the lowest of their
    /// thresholds. `None` while there is no card.
    idle_below: Option<f64>,
    /// The symbol written before a cost.
    pub currency: String,
    /// The sums over the whole fleet.
    pub totals: Sums,
    /// The sums for each tenant, by name.
    pub tenants: BTreeMap<String, Sums>,
    /// Every card, sorted by node and index.
    pub gpus: Vec<Gpu>,
}

/// One card in the fleet view.
#[derive(Serialize)]
pub struct Gpu {
    /// The card's id in the table of cards: its UUID, unless that is missing or shared.
    uuid: String,
    /// The name of the card's node.
    pub node: String,
    /// The card's index on its node.
    pub index: String,
    model: String,
    /// The card's state. For a partitioned card, the state that the largest share of the card is in.
    state: State,
    /// The card's activity from 0 to 1, by the best signal that it has.
    pub activity: Option<f64>,
    /// The share of time in which a kernel ran, which `nvidia-smi` calls utilisation.
    pub kernel: Option<f64>,
    /// The tenants that hold the card.
    pub tenants: Vec<String>,
    /// What is wrong with the card's hardware, if anything is.
    alarm: Option<String>,
}

impl Gpu {
    /// Whether kernels run on the card while its SMs do almost nothing.
    pub fn looks_busy(&self) -> bool {
        self.state == State::LooksBusy
    }
}

/// A mean over the devices that have a reading, weighted by each device's share of its card.
#[derive(Clone, Copy, Default, Serialize)]
#[serde(into = "Option<f64>")]
pub struct Mean {
    sum: f64,
    weight: f64,
}

impl Mean {
    fn add(&mut self, value: Option<f64>, share: f64) {
        if let Some(value) = value {
            self.sum += value * share;
            self.weight += share;
        }
    }
}

impl From<Mean> for Option<f64> {
    fn from(mean: Mean) -> Self {
        (mean.weight > 0.0).then(|| rounded(mean.sum / mean.weight))
    }
}

/// Sums over one tenant's GPUs, or over the whole fleet. Counts are in cards, so part of a card counts
/// by its share. The counts of the six states add up to `gpus`.
#[derive(Default, Serialize)]
pub struct Sums {
    /// The number of cards.
    pub gpus: f64,
    working: f64,
    /// Cards that run kernels while their SMs do almost nothing.
    pub looks_busy: f64,
    /// Cards that are held and do nothing.
    pub idle: f64,
    free: f64,
    unknown: f64,
    /// Cards that are down.
    pub down: f64,
    /// The number of cards whose activity is measured on their streaming multiprocessors (SMs).
    profiled: f64,
    /// The number of cards that report only engine or kernel activity, and no SM activity.
    unprofiled: f64,
    /// The cards' mean activity.
    pub activity: Mean,
    /// The mean share of time in which a kernel ran.
    pub kernel: Mean,
    /// The cards' total power draw.
    pub watts: f64,
    /// The hourly cost of the idle cards. Cards with no price are left out.
    pub idle_cost_per_hour: Option<f64>,
    /// The hourly cost of the cards that only look busy. Cards with no price are left out.
    looks_busy_cost_per_hour: Option<f64>,
}

impl Sums {
    /// Adds a device's state and readings to the sums. `share` is the fraction of a card to count,
    /// which is all or part of the device `slice`. `price` is the hourly price of the whole card.
    fn add(&mut self, slice: &Slice<'_>, share: f64, price: Option<f64>, now: Seconds) {
        self.gpus += share;
        match slice.state {
            State::Working => self.working += share,
            State::LooksBusy => self.looks_busy += share,
            State::Idle => self.idle += share,
            State::Free => self.free += share,
            State::Unknown => self.unknown += share,
            State::Down => self.down += share,
        }
        let activity = slice.device.activity(now);
        match activity.best() {
            Some((_, Signal::Sm)) => self.profiled += share,
            Some(_) => self.unprofiled += share,
            None => {}
        }
        self.activity.add(activity.best().map(|(ratio, _)| ratio), share);
        self.kernel.add(activity.kernel(), share);
        let Some(price) = price else { return };
        let cost = |state| if slice.state == state { price * share } else { 0.0 };
        *self.idle_cost_per_hour.get_or_insert(0.0) += cost(State::Idle);
        *self.looks_busy_cost_per_hour.get_or_insert(0.0) += cost(State::LooksBusy);
    }
}

impl Fleet {
    /// Summarises the cards that are in `fleet_state` now.
    pub fn of(fleet_state: &FleetState) -> Self {
        let config_outline = fleet_state.config_outline();
        let now = clock::now();
        let contents = fleet_state.contents(now);
        let mut fleet = Self {
            configured: config_outline
                .pipelines
                .iter()
                .any(|pipeline| pipeline.tap_position().is_some()),
            simulated: false,
            partial: contents.card_memory.has_refused_lately(now),
            idle_below: None,
            currency: config_outline.settings.currency.clone(),
            totals: Sums::default(),
            tenants: BTreeMap::new(),
            gpus: Vec::with_capacity(contents.cards.len()),
        };
        let mut prices = HashMap::default();
        for (id, _, card) in contents.cards.iter() {
            let price = *prices
                .entry(&card.model)
                .or_insert_with(|| config_outline.settings.price(&card.model));
            fleet.add(id, card, &config_outline.thresholds(&card.pipelines), price, now);
        }
        drop(contents);
        // Shorter names sort first, so that `node-9` comes before `node-10`.
        fleet.gpus.sort_by_cached_key(|gpu| {
            let node_order = (without_number(&gpu.node), gpu.node.len(), gpu.node.clone());
            (node_order, gpu.index.len(), gpu.index.clone())
        });
        fleet
    }

    /// Adds one card to the list of GPUs, to the totals and to its holders' sums.
    fn add(
        &mut self,
        id: &str,
        card: &Card,
        thresholds: &Thresholds,
        price: Option<f64>,
        now: Seconds,
    ) {
        let slices = card.slices(thresholds, now);
        let watts = card.whole().reading(Field::Power, now).unwrap_or_default();
        let mut card_sums = Sums::default();
        let mut tenants = Vec::new();
        for slice in &slices {
            self.totals.add(slice, slice.share, price, now);
            card_sums.add(slice, slice.share, price, now);
            // The holders of a device split the device's share of the card equally.
            let share = slice.share / slice.device.holders(now).count() as f64;
            for holder in slice.device.holders(now) {
                let tenant = holder.label("tenant");
                tenants.push(tenant.to_owned());
                let sums = self.tenants.entry(tenant.into()).or_default();
                sums.add(slice, share, price, now);
                sums.watts += watts * share;
            }
        }

        // The part of the card that is in no partition is free. If the partitions have readings, that
        // part counts in the means with an activity of 0.
        let unused = unpartitioned_share(&slices);
        self.totals.gpus += unused;
        self.totals.free += unused;
        if card_sums.activity.weight > 0.0 {
            card_sums.activity.add(Some(0.0), unused);
            self.totals.activity.add(Some(0.0), unused);
        }
        if card_sums.kernel.weight > 0.0 {
            card_sums.kernel.add(Some(0.0), unused);
            self.totals.kernel.add(Some(0.0), unused);
        }

        self.totals.watts += watts;
        self.simulated |= card.is_simulated;
        if self.idle_below.is_none_or(|lowest| thresholds.idle_below < lowest) {
            self.idle_below = Some(thresholds.idle_below);
        }
        tenants.sort();
        tenants.dedup();
        self.gpus.push(Gpu {
            uuid: id.into(),
            node: card.node.to_string(),
            index: card.index.to_string(),
            model: card.model.to_string(),
            state: dominant_state(&slices),
            activity: card_sums.activity.into(),
            kernel: card_sums.kernel.into(),
            tenants,
            alarm: card.alarm(now).map(Into::into),
        });
    }
}

/// A name without the number at its end.
fn without_number(name: &str) -> String {
    name.trim_end_matches(|c: char| c.is_ascii_digit()).into()
}

/// The share of a card that is in none of its `slices`. A rounding error counts as 0.
fn unpartitioned_share(slices: &[Slice<'_>]) -> f64 {
    let rest = 1.0 - slices.iter().map(|slice| slice.share).sum::<f64>();
    if rest > 1e-9 { rest } else { 0.0 }
}
