//! The fleet state: the latest readings of every GPU, and the tenants' usage.
//!
//! Taps lock the fleet state while they hold the engine's lock. So code that holds the fleet state's
//! lock must never wait for the engine's.

use std::collections::BTreeMap;
use std::sync::Arc;

use gpupipe_gpu::cards::CardTable;
use gpupipe_model::time::EXPIRY;
use parking_lot::{Mutex, MutexGuard};

use crate::card::Card;
use crate::clock::Seconds;
use crate::memory::MemoryUse;
use crate::outline::ConfigOutline;
use crate::usage::UsageTotals;

/// How often expired data is removed from the fleet state, and its memory is counted again.
const SWEEP_EVERY: Seconds = 30;

/// A shared handle to the data that the status page shows. The data outlasts reloads.
#[derive(Clone, Default)]
pub struct FleetState {
    contents: Arc<Mutex<Contents>>,
    config_outline: Arc<Mutex<Arc<ConfigOutline>>>,
}

impl FleetState {
    /// Installs the outline of a new config's pipelines, and forgets the usage of pipelines that no
    /// longer have `gpu_accounting`.
    pub fn set_layout(&self, config_outline: ConfigOutline) {
        let has_accounting = |name: &str| {
            let mut pipelines = config_outline.pipelines.iter();
            pipelines.any(|pipeline| pipeline.name == name && pipeline.has("gpu_accounting"))
        };
        self.contents.lock().usage.retain(|name, _| has_accounting(name));
        *self.config_outline.lock() = Arc::new(config_outline);
    }

    /// The outline of the running config: its pipelines and their components.
    pub(crate) fn config_outline(&self) -> Arc<ConfigOutline> {
        self.config_outline.lock().clone()
    }

    /// Locks the cards and the usage totals, after removing expired data if a sweep is due.
    pub(crate) fn contents(&self, now: Seconds) -> MutexGuard<'_, Contents> {
        let mut contents = self.contents.lock();
        if now.abs_diff(contents.last_sweep) >= SWEEP_EVERY {
            contents.sweep(now);
        }
        contents
    }
}

/// The part of the fleet state that taps write.
#[derive(Default)]
pub(crate) struct Contents {
    pub cards: CardTable<Card>,
    /// Usage totals by pipeline name, since two pipelines may account for the same cards.
    pub usage: BTreeMap<Arc<str>, UsageTotals>,
    /// The memory that the cards take. It is limited apart from that of the usage totals, so that
    /// neither crowds out the other.
    pub card_memory: MemoryUse,
    pub usage_memory: MemoryUse,
    pub last_sweep: Seconds,
}

impl Contents {
    /// Removes the cards that have been silent for [`EXPIRY`] and all other expired data, then counts
    /// the memory that is still used.
    fn sweep(&mut self, now: Seconds) {
        self.last_sweep = now;
        self.cards.retain(|card| {
            card.remove_expired(now);
            u64::from(now.saturating_sub(card.last_seen)) < EXPIRY.as_secs()
        });
        for totals in self.usage.values_mut() {
            totals.remove_expired(now);
        }
        let card_bytes: usize = self.cards.values().map(Card::heap_bytes).sum();
        self.card_memory.bytes = self.cards.heap_bytes() + card_bytes;
        self.usage_memory.bytes = self.usage.values().map(UsageTotals::heap_bytes).sum();
    }
}
