//! The state of one card on one page: its outputs, partitions and holders. A point whose value
//! depends on the card's other lines is held here until the card's scrape closes.

use std::time::Duration;

use gpupipe_gpu::activity::is_silent;
use gpupipe_gpu::catalogue::{Field, Scope};
use gpupipe_model::store::SeriesId;
use gpupipe_model::time::LOOKBACK;
use gpupipe_model::{Batch, Timestamp};

use super::derived::Derived;
use super::holder::{Holder, Partition, Usage, usage_index};
use super::mapping::Vendor;
use super::output::{Candidate, Outcome, Output};
use super::presence::Presence;
use super::scrape::Scrape;
use super::xids::Xids;

/// The positions in a [`Card`] of the output, partition and holder that a line belongs to.
#[derive(Clone, Copy)]
pub(super) struct Positions {
    pub output: u16,
    pub partition: Option<u8>,
    pub holder: Option<u16>,
}

/// One GPU, as one exporter reports it.
pub(super) struct Card {
    /// The card's `gpu_up` series. It identifies the card, and every other series of the card has
    /// its labels.
    pub up_series: SeriesId,
    pub vendor: Vendor,
    /// The key that this card shares with any other card that is the same GPU under other labels.
    pub variants_key: u64,
    /// The key of the card's page. `None` while the card has only metrics that the catalogue lacks.
    /// Such metrics may have extra labels, and so one GPU can give many cards without a page.
    pub page: Option<u64>,
    pub outputs: Vec<Output>,
    pub partitions: Vec<Partition>,
    pub holders: Vec<Holder>,
    pub xids: Xids,
    pub derived: Derived,
    pub scrape: Scrape,
    /// How far the card's slowest line has lately been behind the card's newest scrape.
    lag: Duration,
    /// The number of scrapes in a row whose profiling metrics read 0 although the card was busy.
    pub silent_scrapes: u32,
    /// The wall-clock time of the first line since a scrape was last closed. `None` if no line has
    /// arrived since then.
    pub open_since: Option<Timestamp>,
    /// Whether the card has had a line in the current batch.
    pub is_touched: bool,
    /// The wall-clock time of the card's last line.
    pub updated: Timestamp,
    /// A number that changes whenever the card's outputs, partitions or holders move. That voids
    /// the cached routes, which hold their [`Positions`].
    pub generation: u32,
}

impl Card {
    pub(super) fn new(
        up_series: SeriesId,
        vendor: Vendor,
        variants_key: u64,
        generation: u32,
        now: Timestamp,
    ) -> Self {
        Self {
            up_series,
            vendor,
            variants_key,
            page: None,
            outputs: Vec::new(),
            partitions: Vec::new(),
            holders: Vec::new(),
            xids: match vendor {
                Vendor::Nvidia => Xids::with_critical_codes(),
                Vendor::Amd => Xids::default(),
            },
            derived: Derived::default(),
            scrape: Scrape::default(),
            lag: Duration::ZERO,
            silent_scrapes: 0,
            open_since: None,
            is_touched: false,
            updated: now,
            generation,
        }
    }

    /// Whether the card has a holder. A holder that is planned and has had no point yet counts too.
    pub(super) fn is_held(&self) -> bool {
        self.holders.iter().any(|holder| {
            holder.presence.last_seen == Timestamp(0) || self.is_present(&holder.presence)
        })
    }

    /// Records that a line has a point at `time`, and updates the presence of the line's partition
    /// and holder. `last_time` is the timestamp of the line's previous point, and `has_value` is
    /// false for a stale marker.
    pub(super) fn record_line(
        &mut self,
        positions: Positions,
        time: Timestamp,
        last_time: Timestamp,
        has_value: bool,
    ) {
        self.scrape.count_line(time, last_time, has_value);
        self.lag = self.lag.max(self.scrape.time.since(time));
        // The end of a health line or of an unknown metric says nothing about its holder. Such lines
        // come and go by themselves: for example, the XID line changes its labels with each code.
        let field = self.outputs[usize::from(positions.output)].field;
        let is_steady = field.is_some_and(|field| !field.row().health);
        let partition = positions.partition.map(usize::from);
        if let Some(partition) = partition {
            let presence = &mut self.partitions[partition].presence;
            if has_value {
                presence.mark_seen(time);
            } else if is_steady {
                // The partition is only presumed to have gone, because a stale marker also comes
                // when its last holder leaves and its lines change their labels.
                presence.presume_gone(time);
            }
        }
        if let Some(holder) = positions.holder {
            let presence = &mut self.holders[usize::from(holder)].presence;
            if has_value {
                presence.mark_seen(time);
            } else if is_steady {
                presence.mark_ended(time);
            }
        } else if has_value && is_steady && usage_index(field).is_none() {
            // An exporter reports this field without a holder's labels only when the device is
            // free, so the device's holders have ended.
            for holder in &mut self.holders {
                if holder.partition == partition {
                    holder.presence.mark_ended(time);
                }
            }
        }
    }

    /// Gives a line's value to its output, and records the value as its holder's usage.
    pub(super) fn add_candidate(
        &mut self,
        positions: Positions,
        candidate: Candidate,
        out: &mut Batch,
    ) -> Outcome {
        let output = usize::from(positions.output);
        self.emit_pending_before(output, candidate.time, out);
        if let Some(holder) = positions.holder
            && let Some(value) = candidate.value
            && let Some(index) = usage_index(self.outputs[output].field)
        {
            self.holders[usize::from(holder)].usage[index] =
                Some(Usage { output, time: candidate.time, value });
        }
        self.outputs[output].add_candidate(candidate, out)
    }

    /// Gives a line's value to an output that is the mean of several lines.
    pub(super) fn add_to_mean(&mut self, output: u16, candidate: Candidate, out: &mut Batch) {
        let output = usize::from(output);
        self.emit_pending_before(output, candidate.time, out);
        self.outputs[output].add_to_mean(candidate);
    }

    /// Emits an output's pending point, if that point is older than `time`.
    #[inline]
    fn emit_pending_before(&mut self, output: usize, time: Timestamp, out: &mut Batch) {
        if self.outputs[output].pending.is_some_and(|pending| pending.time < time) {
            self.emit_pending(output, self.is_profiling_silent(), out);
        }
    }

    /// How long a holder, a partition or an output may go without a line before it counts as gone.
    fn absence_timeout(&self) -> Duration {
        LOOKBACK + self.lag
    }

    fn is_present(&self, presence: &Presence) -> bool {
        presence.is_present(self.scrape.time, self.absence_timeout())
    }

    /// Whether three quarters of the card's live outputs have a value from the newest scrape. A
    /// line that is still missing is then taken to be gone, and not just late.
    fn has_most_outputs(&self) -> bool {
        let time = self.scrape.time;
        let mut expected = 0_usize;
        let mut arrived = 0_usize;
        for output in &self.outputs {
            if output.last_value_time == time || output.value(time).is_some() {
                expected += 1;
                arrived += usize::from(output.last_value_time >= time);
            }
        }
        4 * arrived >= 3 * expected
    }

    /// Whether the card's profiling metrics read 0 although its kernel activity shows work.
    fn is_profiling_silent(&self) -> bool {
        let card_value = |field| {
            let mut outputs = self.outputs.iter();
            let output =
                outputs.find(|output| output.field == Some(field) && !output.is_of_instance);
            output?.value(self.scrape.time)
        };
        let engine = card_value(Field::EngineActive);
        let sm = card_value(Field::SmActive);
        // Without a new profiling value the last result holds, so that a line that arrives late is
        // treated like the rest of its scrape.
        if engine.is_none() && sm.is_none() && self.silent_scrapes > 0 {
            return true;
        }
        is_silent(card_value(Field::KernelActive).filter(|_| !self.has_mig()), engine, sm)
    }

    fn has_mig(&self) -> bool {
        self.vendor == Vendor::Nvidia
            && self.partitions.iter().any(|partition| self.is_present(&partition.presence))
    }

    /// Whether an output's value would mislead, given the card's other lines.
    fn is_suppressed(&self, output: &Output, is_profiling_silent: bool) -> bool {
        let Some(field) = output.field else { return false };
        let row = field.row();
        if row.is_profiling() && is_profiling_silent {
            return true;
        }
        // Kernel activity is left out for a card in MIG mode, because it is then 0 or missing
        // whatever runs.
        if field == Field::KernelActive {
            return self.has_mig();
        }
        // The card's value is left out if its instances have values, or a sum would count twice.
        if row.scope != Scope::Device || output.is_of_instance || self.partitions.is_empty() {
            return false;
        }
        self.outputs.iter().any(|other| {
            other.is_of_instance
                && other.field == Some(field)
                && other.value(self.scrape.time).is_some()
        })
    }

    fn emit_pending(&mut self, output: usize, is_profiling_silent: bool, out: &mut Batch) {
        let is_suppressed = self.is_suppressed(&self.outputs[output], is_profiling_silent);
        self.outputs[output].emit_pending(is_suppressed, out);
    }

    /// Decides which holders and partitions are live. Not every sender sends stale markers, so this
    /// also infers from the card's other lines that a holder or a partition has gone.
    fn update_presences(&mut self, has_seen_late_lines: bool) {
        let time = self.scrape.time;
        let is_missing = |presence: &Presence| presence.is_live && presence.last_seen < time;
        let is_any_missing = self.holders.iter().any(|holder| is_missing(&holder.presence))
            || self.partitions.iter().any(|partition| is_missing(&partition.presence));
        if !has_seen_late_lines && is_any_missing && self.has_most_outputs() {
            for presence in self.presences_mut() {
                presence.presume_gone(time);
            }
        }
        // A new holder of a device that is not shared replaces the device's earlier holders.
        for position in 0..self.holders.len() {
            let holder = &self.holders[position];
            if holder.owner.is_shared
                || holder.presence.is_live
                || !self.is_present(&holder.presence)
            {
                continue;
            }
            let partition = holder.partition;
            let since = holder.presence.last_seen;
            for earlier in &mut self.holders {
                if earlier.partition == partition && earlier.presence.is_live {
                    earlier.presence.presume_gone(since);
                }
            }
        }
        let timeout = self.absence_timeout();
        for presence in self.presences_mut() {
            presence.update(time, timeout);
        }
    }

    fn presences_mut(&mut self) -> impl Iterator<Item = &mut Presence> {
        let holders = self.holders.iter_mut().map(|holder| &mut holder.presence);
        holders.chain(self.partitions.iter_mut().map(|partition| &mut partition.presence))
    }

    /// Emits the points that have waited for the rest of the card's scrape. The same scrape is
    /// closed again if more of its lines arrive.
    pub(super) fn close_scrape(&mut self, has_seen_late_lines: bool, out: &mut Batch) {
        self.update_presences(has_seen_late_lines);
        let time = self.scrape.time;
        let is_silent = self.is_profiling_silent();
        if time > self.derived.time {
            let has_profiling = self
                .outputs
                .iter()
                .any(|output| output.last_value_time == time && output.is_profiling());
            self.silent_scrapes =
                if is_silent && has_profiling { self.silent_scrapes.saturating_add(1) } else { 0 };
        }
        for output in 0..self.outputs.len() {
            if self.outputs[output].pending.is_some() {
                self.emit_pending(output, is_silent, out);
            }
        }
        if self.scrape.has_lines() {
            self.xids.confirm_absences();
        }
        self.open_since = None;
    }

    /// Forgets the outputs, holders and partitions that have left the page. Returns whether any
    /// were forgotten, in which case the positions of the others may have changed.
    pub(super) fn prune(&mut self) -> bool {
        let count = |card: &Self| card.outputs.len() + card.holders.len() + card.partitions.len();
        let before = count(self);
        let time = self.scrape.time;
        let timeout = self.absence_timeout();
        let is_recent = |seen: Timestamp| time.since(seen) <= timeout;
        self.lag /= 2;
        self.outputs.retain(|output| output.pending.is_some() || is_recent(output.last_line_time));
        self.holders.retain(|holder| holder.presence.is_live);
        // Partitions that have left the page are removed only once no holder refers to any of them.
        let stays = |position: usize| is_recent(self.partitions[position].presence.last_seen);
        if self.holders.iter().all(|holder| holder.partition.is_none_or(stays)) {
            let new_position = |old: usize| (0..old).filter(|&earlier| stays(earlier)).count();
            for holder in &mut self.holders {
                holder.partition = holder.partition.map(new_position);
            }
            self.partitions.retain(|partition| is_recent(partition.presence.last_seen));
        }
        if count(self) == before {
            return false;
        }
        // The holders' recorded usage is cleared, because it refers to outputs by their positions,
        // which may just have changed.
        for holder in &mut self.holders {
            holder.usage = [None; 2];
        }
        true
    }

    /// Calls `keep` with every series of the card, so that the store does not evict them.
    pub(super) fn holds(&self, keep: &mut dyn FnMut(SeriesId)) {
        let outputs = self.outputs.iter().map(|output| output.series).chain([self.up_series]);
        let allocations = self.holders.iter().flat_map(|holder| holder.series).flatten();
        let allocations = allocations.map(|allocation| allocation.series);
        let xids = self.xids.counters.values().filter_map(|counter| counter.series);
        outputs.chain(allocations).chain(xids).chain(self.derived.series()).for_each(keep);
    }
}
