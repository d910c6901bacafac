//! What a node has taken over from its predecessor, and the places that its kernel logs have reached.

use std::collections::BTreeMap;

use super::card::Card;
use super::driver::MAX_GPUS;
use super::stored::{self, LogCursor, StoredCard, StoredNode};

/// The most stored cards that are kept although no source has mentioned them since. The oldest is
/// forgotten first.
const MAX_UNCLAIMED: usize = 4 * MAX_GPUS;

#[derive(Default)]
pub(super) struct History {
    /// Rises whenever something that is stored has changed.
    pub revision: u64,
    /// The revision of the stored node that was taken over.
    restored_revision: u64,
    /// The stored cards that no source has mentioned yet.
    unclaimed: Vec<StoredCard>,
    /// By the receiver's name.
    pub log_cursors: BTreeMap<String, LogCursor>,
}

impl History {
    /// Takes over a stored node, unless a newer one has been taken over. Call this only before the
    /// first report.
    pub(super) fn restore(&mut self, mut node: StoredNode) {
        if node.revision <= self.restored_revision {
            return;
        }
        node.cards.drain(..node.cards.len().saturating_sub(MAX_UNCLAIMED));
        // A reboot resets the GPUs. Alerts on `gpu_last_xid` would otherwise never end.
        if node.boot_id != stored::boot_id() {
            for card in &mut node.cards {
                card.last_xid = None;
            }
        }
        *self = Self {
            revision: node.revision.saturating_add(1),
            restored_revision: node.revision,
            unclaimed: node.cards,
            log_cursors: node.log_cursors,
        };
    }

    pub(super) fn mark_changed(&mut self) {
        self.revision = self.revision.saturating_add(1);
    }

    /// Gives a card its stored counts, if they still wait. `names` are those of the node's sources.
    pub(super) fn claim(&mut self, card: &mut Card, names: &[String]) {
        if self.unclaimed.is_empty() {
            return;
        }
        let id = card.stored_id();
        if let Some(position) = self.unclaimed.iter().position(|stored| stored.id == id) {
            card.restore_xids(self.unclaimed.remove(position), names);
        }
    }

    /// The stored form of a node with these `cards` and sources. Only the cursors of receivers that
    /// `reads_log` are kept: the drivers go on counting the XIDs of a log that is not read.
    pub(super) fn stored(
        &self,
        cards: &[Card],
        names: &[String],
        reads_log: impl Fn(&str) -> bool,
    ) -> StoredNode {
        let live = cards.iter().filter_map(|card| card.xids.stored(card.stored_id(), names));
        let mut log_cursors = self.log_cursors.clone();
        log_cursors.retain(|name, _| reads_log(name));
        StoredNode {
            revision: self.revision,
            boot_id: stored::boot_id(),
            cards: self.unclaimed.iter().cloned().chain(live).collect(),
            log_cursors,
        }
    }
}
