//! The state of one card on one page: its outputs, partitions and holders. A point whose value
//! depends on the card's other lines is held here until the card's scrape closes.

use std::collections::BTreeMap;
use std::time::Duration;

use gpupipe_gpu::activity::is_silent;
use gpupipe_gpu::cards::Unplaced;
use gpupipe_gpu::catalogue::{Field, Scope};
use gpupipe_model::store::{SeriesId, Store};
use gpupipe_model::time::LOOKBACK;
use gpupipe_model::{Batch, Timestamp};
use serde::{Deserialize, Serialize};

use super::backlog::Backlog;
use super::card_line::{CardLine, Sample};
use super::derived::Derived;
use super::history::History;
use super::holder::{Holder, Partition, Usage, usage_index};
use super::late_scrape::LateScrape;
use super::mapping::{Secondary, Vendor};
use super::output::{Candidate, Outcome, Output};
use super::presence::Presence;
use super::scrape::Scrape;
use super::xids::Xids;
use crate::stored::is_default;

/// One GPU, as one exporter reports it.
#[derive(Deserialize, Serialize)]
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
    pub lines: Vec<CardLine>,
    pub outputs: Vec<Output>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub partitions: Vec<Partition>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub holders: Vec<Holder>,
    pub xids: Xids,
    pub derived: Derived,
    pub scrape: Scrape,
    /// How far the card's slowest line has lately been behind the card's newest scrape.
    #[serde(default, skip_serializing_if = "is_default")]
    pub lag: Duration,
    /// The number of scrapes in a row whose profiling metrics read 0 although the card was busy.
    #[serde(default, skip_serializing_if = "is_default")]
    pub silent_scrapes: u32,
    /// The service time of the first line since a scrape was last closed. `None` if no line has
    /// arrived since then.
    #[serde(default, skip_serializing_if = "is_default")]
    pub open_since: Option<Timestamp>,
    /// The service time at which the card is next checked for a scrape that has waited too long.
    #[serde(default, skip_serializing_if = "is_default")]
    pub check_at: Option<Timestamp>,
    /// Whether the card has had a line in the current batch.
    #[serde(skip)]
    pub is_touched: bool,
    /// The service time at which a line last arrived, other than for the `backlog`.
    pub updated: Timestamp,
    #[serde(default, skip_serializing_if = "Backlog::is_empty")]
    pub backlog: Backlog,
    pub history: History,
    /// The scrapes before the newest that may still get lines, by their timestamps.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub late_scrapes: BTreeMap<Timestamp, LateScrape>,
    /// The newest timestamp of any line that has been forgotten.
    #[serde(default, skip_serializing_if = "is_default")]
    pub forgotten_until: Timestamp,
    /// The timestamp of a scrape that was dropped because it jumped ahead of gpupipe's clock.
    #[serde(default, skip_serializing_if = "is_default")]
    pub jumped_to: Option<Timestamp>,
    /// Whether a reload has changed how the card's labels are read. Its GPU's next line decides
    /// whether the card goes on.
    #[serde(default, skip_serializing_if = "is_default")]
    pub is_outdated: bool,
}

impl Card {
    pub(super) fn new(
        up_series: SeriesId,
        vendor: Vendor,
        variants_key: u64,
        updated: Timestamp,
    ) -> Self {
        Self {
            up_series,
            vendor,
            variants_key,
            page: None,
            lines: Vec::new(),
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
            check_at: None,
            updated,
            backlog: Backlog::default(),
            history: History::default(),
            late_scrapes: BTreeMap::new(),
            forgotten_until: Timestamp(0),
            jumped_to: None,
            is_outdated: false,
        }
    }

    /// Why the card's labels do not tell it from all other cards. `None` if they do.
    pub(super) fn unplaced(&self, store: &Store) -> Option<Unplaced> {
        let labels = store.view(self.up_series).attrs;
        if labels.get("gpu_uuid").is_some() {
            None
        } else if labels.get("gpu").is_some() {
            Some(Unplaced::NoNodeLabel)
        } else {
            Some(Unplaced::NoCardLabel)
        }
    }

    /// Whether the card has a holder. A holder that is planned and has had no point yet counts too.
    pub(super) fn is_held(&self) -> bool {
        self.holders.iter().any(|holder| {
            holder.presence.last_seen == Timestamp(0) || self.is_present(&holder.presence)
        })
    }

    /// Converts a sample of a line, and gives it to the line's outputs and to the XID counters.
    #[inline]
    pub(super) fn add_sample(
        &mut self,
        line: &CardLine,
        sample: Sample,
        out: &mut Batch,
    ) -> Outcome {
        let Sample { time, value: raw, .. } = sample;
        let field = self.outputs[usize::from(line.output)].field;
        let value = raw.and_then(|raw| line.conversion.unit.convert(raw, field, self.vendor));
        if let Some(source) = line.conversion.xid_source {
            // The code 0 means "no XID". That gives no output point, but the XID counters need it.
            let reading = value.filter(|value| value.is_finite()).or(raw.filter(|&raw| raw == 0.0));
            self.xids.observe(source, time, reading);
        }
        self.record_line(line, time, raw.is_some());

        let candidate = Candidate {
            line: line.series,
            time,
            start: sample.start,
            value,
            preference: line.conversion.preference,
            has_holder: line.holder.is_some(),
        };
        if let Some(output) = line.second_output
            && let Some(kind) = line.conversion.secondary
        {
            let value = value.and_then(|value| kind.convert(value));
            let candidate = Candidate { value, preference: 0, ..candidate };
            match kind {
                Secondary::Temperature => {
                    self.add_candidate(output, line.holder, candidate, out);
                }
                Secondary::DieActivity => self.add_to_mean(output, candidate, out),
            }
        }
        let outcome = self.add_candidate(line.output, line.holder, candidate, out);
        if raw.is_some() && value.is_none() { Outcome::Blank } else { outcome }
    }

    /// Records that a line has a point at `time`, and updates the presence of the line's partition
    /// and holder. `has_value` is false for a stale marker.
    fn record_line(&mut self, line: &CardLine, time: Timestamp, has_value: bool) {
        let last_time = if line.has_ended { Timestamp(0) } else { line.last_time };
        self.scrape.count_line(time, last_time, has_value);
        self.lag = self.lag.max(self.scrape.time.since(time));
        // The end of a health line or of an unknown metric says nothing about its holder. Such lines
        // come and go by themselves: for example, the XID line changes its labels with each code.
        let field = self.outputs[usize::from(line.output)].field;
        let is_steady = field.is_some_and(|field| !field.row().health);
        let partition = line.partition.map(usize::from);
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
        if let Some(holder) = line.holder {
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
    fn add_candidate(
        &mut self,
        output: u16,
        holder: Option<u16>,
        candidate: Candidate,
        out: &mut Batch,
    ) -> Outcome {
        let output = usize::from(output);
        self.emit_pending_before(output, candidate.time, out);
        if let Some(holder) = holder
            && let Some(value) = candidate.value
            && let Some(index) = usage_index(self.outputs[output].field)
        {
            self.holders[usize::from(holder)].usage[index] =
                Some(Usage { output, time: candidate.time, value });
        }
        self.outputs[output].add_candidate(candidate, out)
    }

    /// Gives a line's value to an output that is the mean of several lines.
    fn add_to_mean(&mut self, output: u16, candidate: Candidate, out: &mut Batch) {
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
    pub(super) fn absence_timeout(&self) -> Duration {
        LOOKBACK + self.lag
    }

    pub(super) fn is_present(&self, presence: &Presence) -> bool {
        presence.is_present(self.scrape.time, self.absence_timeout())
    }

    /// Whether three quarters of the card's live outputs have a value from the newest scrape. A
    /// line that is still missing is then taken to be gone, and not just late.
    fn has_most_outputs(&self) -> bool {
        let time = self.scrape.time;
        let mut expected = 0_usize;
        let mut arrived = 0_usize;
        for output in &self.outputs {
            if output.last_value_time == time || output.is_live(time) {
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
            output?.activity(self.scrape.time)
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
            other.is_of_instance && other.field == Some(field) && other.is_live(self.scrape.time)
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
    }

    /// Calls `keep` with every series of the card, so that the store does not evict them.
    pub(super) fn holds(&self, keep: &mut dyn FnMut(SeriesId)) {
        let outputs = self.outputs.iter().map(|output| output.series).chain([self.up_series]);
        let allocations = self.holders.iter().flat_map(|holder| holder.series).flatten();
        let allocations = allocations.map(|allocation| allocation.series);
        let xids = self.xids.counters.values().filter_map(|counter| counter.series);
        let lines = self.lines.iter().map(|line| line.series);
        let sources = self.outputs.iter().flat_map(|output| {
            output.emitted_line.into_iter().chain(output.pending.map(|pending| pending.line))
        });
        outputs.chain(allocations).chain(xids).chain(self.derived.series()).for_each(&mut *keep);
        lines.chain(sources).chain(self.backlog.series()).for_each(&mut *keep);
        let late = self.late_scrapes.values().flat_map(LateScrape::series);
        late.chain(self.history.series()).for_each(keep);
    }
}
