//! Every GPU in a few words, and their sums.

use std::collections::BTreeMap;

use ahash::HashMap;
use gpupipe_gpu::catalogue::Field;
use serde::Serialize;

use super::short;
use crate::Board;
use crate::board::{self, Seconds};
use crate::card::{Card, Slice, State};

/// The body of `/api/v1/fleet`: every GPU, and sums by tenant.
#[derive(Serialize)]
pub struct Fleet {
    /// Some pipeline is tapped.
    configured: bool,
    simulated: bool,
    /// Some of the fleet is missing, for want of memory.
    partial: bool,
    /// The symbol written before a cost.
    pub currency: String,
    /// The sums over the whole fleet.
    pub totals: Sums,
    /// The sums for each tenant, by name.
    pub tenants: BTreeMap<String, Sums>,
    /// By node and index.
    pub gpus: Vec<Gpu>,
}

/// One card in the fleet view.
#[derive(Serialize)]
pub struct Gpu {
    uuid: String,
    /// The name of the card's node.
    pub node: String,
    /// The card's index on its node.
    pub index: String,
    model: String,
    /// For a partitioned card, that of most of its instances, by share.
    state: State,
    /// The card's activity from 0 to 1, by the best signal that it has.
    pub activity: Option<f64>,
    /// The share of time in which a kernel ran, which `nvidia-smi` calls utilisation.
    pub kernel: Option<f64>,
    /// The tenants that hold the card.
    pub tenants: Vec<String>,
    alarm: Option<String>,
}

impl Gpu {
    /// Whether kernels run on the card while its SMs do almost nothing.
    pub fn looks_busy(&self) -> bool {
        self.state == State::LooksBusy
    }
}

/// A mean of those that have a reading, weighted by share.
#[derive(Clone, Copy, Default, Serialize)]
#[serde(into = "Option<f64>")]
pub struct Mean {
    sum: f64,
    weight: f64,
}

impl Mean {
    fn add(&mut self, value: Option<f64>, share: f64) {
        if let Some(value) = value {
            (self.sum, self.weight) = (self.sum + value * share, self.weight + share);
        }
    }
}

impl From<Mean> for Option<f64> {
    fn from(mean: Mean) -> Self {
        (mean.weight > 0.0).then(|| short(mean.sum / mean.weight))
    }
}

/// Counts are in cards, so a part of one counts by its share. The states add up to `gpus`.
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
    /// Those whose `activity` is SM activity, and those that have only a lesser signal.
    profiled: f64,
    unprofiled: f64,
    /// The cards' mean activity.
    pub activity: Mean,
    /// The mean share of time in which a kernel ran.
    pub kernel: Mean,
    /// The cards' total power draw.
    pub watts: f64,
    /// What those that have a price cost, of the idle and of those that only look busy.
    pub idle_cost_per_hour: Option<f64>,
    looks_busy_cost_per_hour: Option<f64>,
}

impl Sums {
    fn add(&mut self, slice: &Slice<'_>, share: f64, price: Option<f64>, now: Seconds) {
        self.gpus += share;
        *match slice.state {
            State::Working => &mut self.working,
            State::LooksBusy => &mut self.looks_busy,
            State::Idle => &mut self.idle,
            State::Free => &mut self.free,
            State::Unknown => &mut self.unknown,
            State::Down => &mut self.down,
        } += share;
        let activity = slice.device.activity(now);
        if let Some((_, signal)) = activity {
            *if signal == "sm" { &mut self.profiled } else { &mut self.unprofiled } += share;
        }
        self.activity.add(activity.map(|(value, _)| value), share);
        self.kernel.add(slice.device.kernel(now), share);
        let Some(price) = price else { return };
        let cost = |state| if slice.state == state { price * share } else { 0.0 };
        *self.idle_cost_per_hour.get_or_insert(0.0) += cost(State::Idle);
        *self.looks_busy_cost_per_hour.get_or_insert(0.0) += cost(State::LooksBusy);
    }
}

impl Fleet {
    /// Summarises the cards that are on `board` now.
    pub fn of(board: &Board) -> Self {
        let (layout, now) = (board.layout(), board::now());
        let contents = board.contents(now);
        let mut fleet = Self {
            configured: layout.pipelines.iter().any(|own| own.watched_at().is_some()),
            simulated: false,
            partial: contents.room.is_short(now),
            currency: layout.settings.currency.clone(),
            totals: Sums::default(),
            tenants: BTreeMap::new(),
            gpus: Vec::with_capacity(contents.cards.len()),
        };
        let mut prices = HashMap::default();
        for (_, card) in &contents.cards {
            let price = prices.entry(card.model.clone());
            fleet.add(card, *price.or_insert_with(|| layout.settings.price(&card.model)), now);
        }
        drop(contents);
        // Shorter first, so that `node-9` comes before `node-10`.
        let order = |own: &Gpu| {
            (stem(&own.node), own.node.len(), own.node.clone(), own.index.len(), own.index.clone())
        };
        fleet.gpus.sort_by_cached_key(order);
        fleet
    }

    fn add(&mut self, card: &Card, price: Option<f64>, now: Seconds) {
        let (slices, watts) = (card.slices(now), card.devices[0].reading(Field::Power, now));
        let (mut activity, mut kernel, mut tenants) = (Mean::default(), Mean::default(), vec![]);
        for slice in &slices {
            self.totals.add(slice, slice.share, price, now);
            activity.add(slice.device.activity(now).map(|(value, _)| value), slice.share);
            kernel.add(slice.device.kernel(now), slice.share);
            // A holder's own share is of the card, and the holders of a device split it equally.
            let share = slice.share / slice.device.holders(now).count() as f64;
            for holder in slice.device.holders(now) {
                tenants.push(holder.label("tenant").to_owned());
                let sums = self.tenants.entry(holder.label("tenant").into()).or_default();
                sums.add(slice, share, price, now);
                sums.watts += watts.unwrap_or_default() * share;
            }
        }
        let unused = unpartitioned(&slices);
        for (own, all) in
            [(&mut activity, &mut self.totals.activity), (&mut kernel, &mut self.totals.kernel)]
        {
            let none = (own.weight > 0.0).then_some(0.0);
            own.add(none, unused);
            all.add(none, unused);
        }
        self.totals.gpus += unused;
        self.totals.free += unused;
        self.totals.watts += watts.unwrap_or_default();
        self.simulated |= card.is_simulated;
        tenants.sort();
        tenants.dedup();
        self.gpus.push(Gpu {
            uuid: card.uuid.to_string(),
            node: card.node.to_string(),
            index: card.index.to_string(),
            model: card.model.to_string(),
            state: chief_state(&slices),
            activity: activity.into(),
            kernel: kernel.into(),
            tenants,
            alarm: card.alarm(now).map(Into::into),
        });
    }
}

/// A name without the number at its end.
fn stem(name: &str) -> String {
    name.trim_end_matches(|c: char| c.is_ascii_digit()).into()
}

/// The share of a card that is in no instance, and so is free.
fn unpartitioned(slices: &[Slice<'_>]) -> f64 {
    Some(1.0 - slices.iter().map(|own| own.share).sum::<f64>())
        .filter(|&rest| rest > 1e-9)
        .unwrap_or(0.0)
}

/// The state that the largest share of the slices is in.
pub(super) fn chief_state(slices: &[Slice<'_>]) -> State {
    let share = |state: State| -> f64 {
        slices.iter().filter(|own| own.state == state).map(|own| own.share).sum()
    };
    let states = slices.iter().map(|own| own.state);
    states.max_by(|&a, &b| share(a).total_cmp(&share(b))).unwrap_or(State::Unknown)
}
