//! Forgets expired cards, and the lines, outputs, holders and partitions that other cards have lost.

use gpupipe_model::Timestamp;
use gpupipe_model::store::Store;
use gpupipe_model::time::EXPIRY;

use super::card::Card;
use super::card_line::CardLine;
use super::holder::Holder;
use super::owner::Pod;
use super::state::Normalizer;

impl Normalizer {
    /// Removes the cards that have had no line for [`EXPIRY`], and prunes the others. `served` is the
    /// service time.
    pub(super) fn sweep(&mut self, store: &Store, served: Timestamp) {
        for position in self.positions() {
            let card = &mut self.state.cards[position];
            if card.open_since.is_none() && served.since(card.updated) >= EXPIRY {
                let up_series = card.up_series;
                self.remove_card(up_series);
            } else if card.scrape.time > Timestamp(0) && !card.is_outdated && card.prune() {
                self.route_lines(position, store);
            }
        }
        self.state.variants.retain(|_, variants| {
            variants.inherited_xids = None;
            !variants.cards.is_empty()
        });
    }
}

impl Card {
    /// Forgets what has left the page. Returns whether any line has moved.
    fn prune(&mut self) -> bool {
        let time = self.scrape.time;
        let timeout = self.absence_timeout();
        let is_gone = |card: &Self, holder: &Holder| {
            !holder.presence.is_live && !card.is_present(&holder.presence)
        };
        let is_lost = |card: &Self, line: &CardLine| {
            time.since(line.last_time) > timeout
                || line
                    .holder
                    .is_some_and(|holder| is_gone(card, &card.holders[usize::from(holder)]))
        };
        let has_losses = self.lines.iter().any(|line| is_lost(self, line))
            || self.holders.iter().any(|holder| is_gone(self, holder));
        if has_losses {
            let lost = self.lines.iter().filter(|line| is_lost(self, line));
            self.forgotten_until =
                lost.map(|line| line.last_time).fold(self.forgotten_until, Timestamp::max);
            let holders: Vec<_> =
                self.holders.iter().map(|holder| !is_gone(self, holder)).collect();
            self.lines.retain(|line| time.since(line.last_time) <= timeout);
            self.keep_holders(&holders);
            self.remove_unused_outputs();
            self.remove_unused_partitions();
        }
        self.lag /= 2;
        self.history.prune(time);
        has_losses
    }

    /// Removes the holders that are the exporter's own `pod`, so that their lines are planned again.
    /// Returns whether there were any.
    pub(super) fn remove_holders_in(&mut self, pod: &Pod) -> bool {
        let holders = self.holders.iter();
        let stays: Vec<_> =
            holders.map(|holder| holder.owner.unconfirmed_pod.as_ref() != Some(pod)).collect();
        self.keep_holders(&stays);
        stays.contains(&false)
    }

    /// Keeps the holders at the positions where `stays` is true, and removes the others' lines.
    fn keep_holders(&mut self, stays: &[bool]) {
        let moved = keep(&mut self.holders, stays);
        self.lines.retain(|line| line.holder.is_none_or(|holder| stays[usize::from(holder)]));
        for holder in self.lines.iter_mut().filter_map(|line| line.holder.as_mut()) {
            *holder = moved[usize::from(*holder)] as u16;
        }
    }

    /// Removes the outputs that no line feeds, once they have ended or gone stale.
    fn remove_unused_outputs(&mut self) {
        let is_needed = self
            .outputs
            .iter()
            .map(|output| output.pending.is_some() || output.is_live(self.scrape.time));
        let mut stays: Vec<_> = is_needed.collect();
        for output in self.lines.iter().flat_map(CardLine::outputs) {
            stays[output] = true;
        }
        let moved = keep(&mut self.outputs, &stays);
        for line in &mut self.lines {
            line.output = moved[usize::from(line.output)] as u16;
            line.second_output = line.second_output.map(|output| moved[usize::from(output)] as u16);
        }
        for slot in self.holders.iter_mut().flat_map(|holder| &mut holder.usage) {
            *slot = slot.filter(|usage| stays[usage.output]);
            if let Some(usage) = slot {
                usage.output = moved[usage.output];
            }
        }
    }

    /// Removes the partitions that have left the page, and that no line or holder refers to.
    fn remove_unused_partitions(&mut self) {
        let is_recent = |seen| self.scrape.time.since(seen) <= self.absence_timeout();
        let mut stays: Vec<_> = self
            .partitions
            .iter()
            .map(|partition| is_recent(partition.presence.last_seen))
            .collect();
        let of_lines = self.lines.iter().filter_map(|line| line.partition.map(usize::from));
        for partition in of_lines.chain(self.holders.iter().filter_map(|holder| holder.partition)) {
            stays[partition] = true;
        }
        let moved = keep(&mut self.partitions, &stays);
        for line in &mut self.lines {
            line.partition = line.partition.map(|partition| moved[usize::from(partition)] as u8);
        }
        for holder in &mut self.holders {
            holder.partition = holder.partition.map(|partition| moved[partition]);
        }
    }
}

/// Keeps the items at the positions where `stays` is true. Returns each one's new position, by its old.
fn keep<T>(items: &mut Vec<T>, stays: &[bool]) -> Vec<usize> {
    let mut moved = Vec::with_capacity(items.len());
    let mut kept = 0;
    items.retain(|_| {
        let is_kept = stays[moved.len()];
        moved.push(kept);
        kept += usize::from(is_kept);
        is_kept
    });
    moved
}
