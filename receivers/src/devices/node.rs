//! The table of cards that a group of GPU receivers has seen.
//!
//! A card is known by its UUID, since indexes shift when a card vanishes. A vanished card stays in
//! the table, so that it can be reported as lost. A card whose UUID is missing, all zeros or shared
//! with another card gets a [substitute](Identity::substitute_uuid).

use std::collections::BTreeSet;
use std::sync::Arc;

use gpupipe_gpu::catalogue::Field;
use gpupipe_gpu::xid::{self, Severity};
use gpupipe_model::Labels;
use tracing::Span;

use super::address::PciAddress;
use super::card::{Card, ProbeId, View};
use super::driver::{Kind, MAX_GPUS};
use super::history::History;
use super::identity::Identity;
use super::layout::Layout;
use super::report::{Key, Report, State};
use super::series::{Due, LiveSeries, Output, WantedSeries};
use super::stored::{LogCursor, StoredNode};
use super::xids::{Outcome, XidEvent, XidInbox, XidSource};

/// The most cards that are remembered although no probe reads them. The oldest is forgotten first.
const MAX_UNREAD: usize = MAX_GPUS;

/// The state of a receiver's driver.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum DriverState {
    Up,
    Down,
    /// An operator has asked for the driver to be closed.
    Released,
}

/// A receiver that reports to the node.
struct Source {
    kind: Kind,
    span: Span,
    /// The receiver's `node` label.
    node: String,
    reads_log: bool,
    /// How many GPUs the last check of the driver found. `None` before the first check.
    gpus: Option<usize>,
    /// The receiver's `gpu_source_up` series.
    series: LiveSeries,
}

#[derive(Default)]
pub(super) struct Node {
    sources: Vec<Source>,
    /// The name of each of the `sources`.
    names: Vec<String>,
    cards: Vec<Card>,
    history: History,
    /// The UUIDs that a driver has reported for more than one card.
    shared_uuids: BTreeSet<String>,
    /// Whether a card has come, gone or been partitioned since the collector last cleared the flag.
    pub has_changed: bool,
}

impl Node {
    /// Adds a receiver, and returns its number as a source.
    pub(super) fn join(&mut self, name: String, span: Span, kind: Kind, node: String) -> usize {
        let series = LiveSeries::default();
        self.names.push(name);
        self.sources.push(Source { kind, span, node, reads_log: false, gpus: None, series });
        self.sources.len() - 1
    }

    pub(super) fn layouts(&self) -> impl Iterator<Item = Layout> {
        self.cards.iter().filter_map(Card::layout)
    }

    /// Whether every receiver has checked its driver, and has read each GPU that it found.
    pub(super) fn is_complete(&self) -> bool {
        self.sources.iter().enumerate().all(|(number, source)| {
            let views = self.cards.iter().flat_map(|card| &card.views);
            let read = views.filter(|view| view.source == number).count();
            source.gpus.is_some_and(|found| read >= found)
        })
    }

    /// Notes that a receiver has opened the kernel log.
    pub(super) fn set_reads_log(&mut self, source: usize) {
        self.sources[source].reads_log = true;
    }

    /// How far a receiver's kernel log has been counted.
    pub(super) fn log_cursor(&self, source: usize) -> Option<LogCursor> {
        self.history.log_cursors.get(&self.names[source]).cloned()
    }

    pub(super) fn set_log_cursor(&mut self, source: usize, cursor: Option<LogCursor>) {
        let name = &self.names[source];
        match cursor {
            Some(cursor) => self.history.log_cursors.insert(name.clone(), cursor),
            None => self.history.log_cursors.remove(name),
        };
        self.history.mark_changed();
    }

    /// A number that rises whenever [`Self::stored`] has changed.
    pub(super) fn revision(&self) -> u64 {
        self.history.revision
    }

    pub(super) fn stored(&self) -> StoredNode {
        let reads_log = |name: &str| {
            let mut sources = self.names.iter().zip(&self.sources);
            sources.any(|(known, source)| known == name && source.reads_log)
        };
        self.history.stored(&self.cards, &self.names, reads_log)
    }

    /// Takes over the newest of the stored nodes that it is given before the first report.
    pub(super) fn restore(&mut self, stored: StoredNode) {
        self.history.restore(stored);
    }

    /// Stores a probe's report, and emits the series of the probe's card.
    pub(super) fn add_report(&mut self, probe: ProbeId, report: Report, out: &mut Output<'_>) {
        let ProbeId { source, session, slot } = probe;
        let position = match &report.identity {
            Some(identity) => self.place_identified(probe, identity, out),
            None => self.place_unidentified(probe),
        };
        let card = &mut self.cards[position];
        self.history.claim(card, &self.names);
        let old = card.views.extract_if(.., |view| view.source == source).next();
        let mut view = View {
            source,
            kind: self.sources[source].kind,
            session,
            slot: Some(slot),
            identity: report.identity.clone().unwrap_or_else(|| match &old {
                Some(old) => old.identity.clone(),
                None => Arc::new(Identity { index: slot as u32, ..Identity::default() }),
            }),
            is_identified: report.identity.is_some(),
            parts: report.parts.clone(),
            report,
        };
        if let Some(old) = &old {
            view.is_identified |= old.is_identified;
            view.parts = view.parts.or_else(|| old.parts.clone());
        }
        self.has_changed |=
            old.is_none_or(|old| old.identity != view.identity || old.parts != view.parts);
        let sees_xids = view.report.sees_xids;
        card.views.push(view);
        card.views.sort_by_key(|view| (view.kind, view.source));

        if sees_xids || is_in_log(card, &self.sources) {
            card.xids.start_at_zero();
        }
        card.emit(Some(source), out);
    }

    /// Counts the XIDs that a receiver's probes have found. An XID of a card that is not in the
    /// table yet stays in the inbox. Returns the number of XIDs dropped for lack of room.
    pub(super) fn add_driver_xids(
        &mut self,
        source: usize,
        inbox: &XidInbox,
        out: &mut Output<'_>,
    ) -> u64 {
        let mut changed = BTreeSet::new();
        let mut dropped = 0;
        let overflow = inbox.drain(|identity, event| {
            let uuid = self.uuid_label(source, identity);
            let Some(position) = self.cards.iter().position(|card| card.uuid == uuid) else {
                return false;
            };
            let card = &mut self.cards[position];
            if xid::is_graded_in_log(event.code) && is_in_log(card, &self.sources) {
                return true;
            }
            if !count_xid(card, event, XidSource::Driver(source), &self.sources[source].span) {
                dropped += 1;
            }
            changed.insert(position);
            true
        });
        for position in changed {
            self.history.mark_changed();
            self.cards[position].emit(None, out);
        }
        overflow + dropped
    }

    /// Counts XIDs from a receiver's kernel log. Returns the number dropped for lack of room.
    pub(super) fn add_log_xids(
        &mut self,
        source: usize,
        xids: Vec<(PciAddress, XidEvent)>,
        out: &mut Output<'_>,
    ) -> u64 {
        let Source { span, node, .. } = &self.sources[source];
        let mut dropped = 0;
        for (address, event) in xids {
            let known = self.cards.iter().position(|card| {
                card.node == *node && card.address().is_some_and(|at| at.is_same_device(address))
            });
            let position = known.unwrap_or_else(|| {
                let log_only_address = Some(address);
                self.cards.push(Card { node: node.clone(), log_only_address, ..Card::default() });
                self.cards.len() - 1
            });
            let card = &mut self.cards[position];
            self.history.claim(card, &self.names);
            self.history.mark_changed();
            if !count_xid(card, event, XidSource::Log(source), span) {
                dropped += 1;
            }
        }
        for card in &mut self.cards {
            card.emit(None, out);
        }
        self.forget_excess(out);
        dropped
    }

    /// Stores the result of a check of a receiver's driver. Emits `gpu_source_up`, and the series
    /// of the receiver's cards that no probe reads now.
    pub(super) fn set_driver_state(
        &mut self,
        source: usize,
        driver: DriverState,
        gpus: usize,
        out: &mut Output<'_>,
    ) {
        self.has_changed |= self.sources[source].gpus.replace(gpus) != Some(gpus);
        let Source { kind, node, reads_log, series, .. } = &mut self.sources[source];
        let mut key = Key::from(Field::SourceUp).tagged("source", &self.names[source]);
        if driver == DriverState::Released {
            key = key.tagged("reason", "released");
        }
        let value = f64::from(driver == DriverState::Up);
        let up = WantedSeries { key, value, due: Due::From(source) };
        series.update(Labels::from_pairs([("node", node.as_str())]), &[up], out);

        let state = match (driver, *kind) {
            // A released driver or an unreachable DCGM says nothing about the GPUs, which may still
            // work. If NVML's or AMD's driver is down, the GPUs are down too.
            (DriverState::Released, _) | (DriverState::Down, Kind::Dcgm) => State::Unknown,
            _ => State::Down("the driver does not list it".into()),
        };
        let is_unread =
            |view: &&mut View| view.source == source && view.slot.is_none_or(|slot| slot >= gpus);
        for card in &mut self.cards {
            if let Some(view) = card.views.iter_mut().find(is_unread) {
                view.report = Report::of(state.clone());
                card.emit(Some(source), out);
            } else if card.log_only_address.is_some() && *reads_log {
                card.emit(Some(source), out);
            }
        }
        self.forget_excess(out);
    }

    /// The `gpu_uuid` label of the card that a receiver reports with this identity.
    fn uuid_label(&self, source: usize, identity: &Identity) -> String {
        let is_usable = |identity: &Identity| {
            identity.has_uuid() && !self.shared_uuids.contains(&identity.uuid)
        };
        if is_usable(identity) {
            return identity.uuid.clone();
        }
        // This receiver has no usable UUID for the card. Use the UUID that another receiver has
        // read from the card at the same PCI address, if there is one.
        let node = &self.sources[source].node;
        let address = identity.address();
        for card in &self.cards {
            if address.is_some()
                && card.address() == address
                && card.node == *node
                && card.views.iter().any(|view| view.source != source && is_usable(&view.identity))
            {
                return card.uuid.clone();
            }
        }
        identity.substitute_uuid(node)
    }

    /// Checks whether another probe of the same session has reported the same UUID for a different
    /// card. If so, the earlier card also changes to a substitute UUID, so that no card's labels
    /// depend on which card answered first.
    fn detect_shared_uuid(&mut self, probe: ProbeId, identity: &Identity, out: &mut Output<'_>) {
        if !identity.has_uuid() {
            return;
        }
        let Some(card) = self.cards.iter_mut().find(|card| card.uuid == identity.uuid) else {
            return;
        };
        let is_other_card = |view: &&View| {
            view.source == probe.source
                && view.session == probe.session
                && view.slot.is_some_and(|slot| slot != probe.slot)
                && (identity.address().is_none() || view.identity.address() != identity.address())
        };
        let Some(earlier) = card.views.iter().find(is_other_card) else { return };
        let substitute = earlier.identity.substitute_uuid(&card.node);
        // Keep only what receivers have reported about the earlier card. Another receiver's report
        // may be about a different card that has the same UUID.
        card.views.retain(|view| view.identity.substitute_uuid(&card.node) == substitute);
        card.uuid = substitute;
        self.history.claim(card, &self.names);
        card.emit(None, out);
        self.shared_uuids.insert(identity.uuid.clone());
        self.has_changed = true;
        tracing::warn!(
            parent: &self.sources[probe.source].span,
            uuid = %identity.uuid,
            "several GPUs have the same UUID, so each gets a `gpu_uuid` made of its node and address"
        );
    }

    /// Returns the position of the card with this identity, and adds the card if it is new. Ends
    /// the series of the entries that the card replaces.
    fn place_identified(
        &mut self,
        probe: ProbeId,
        identity: &Identity,
        out: &mut Output<'_>,
    ) -> usize {
        self.detect_shared_uuid(probe, identity, out);
        let uuid = self.uuid_label(probe.source, identity);
        let Source { node, span, .. } = &self.sources[probe.source];

        let mut log_only = None;
        let is_old =
            |card: &mut Card| card.uuid != uuid && is_replaced(card, probe, identity, node);
        for mut card in self.cards.extract_if(.., is_old) {
            if card.log_only_address.is_some() && log_only.is_none() {
                log_only = Some(card);
            } else {
                card.series.end(out);
            }
        }
        for card in self.cards.iter_mut().filter(|card| card.uuid != uuid) {
            for view in card.views.iter_mut().filter(|view| view.is_read_by(probe)) {
                view.slot = None;
            }
        }

        if let Some(position) = self.cards.iter().position(|card| card.uuid == uuid) {
            if let Some(mut card) = log_only {
                card.series.end(out);
            }
            return position;
        }
        tracing::debug!(
            parent: span,
            gpu = identity.index,
            gpu_uuid = %uuid,
            driver_uuid = %identity.uuid,
            model = %identity.model,
            pci_bus_id = identity.detail("pci_bus_id"),
            "identified a GPU"
        );
        // If the kernel log has already reported XIDs at this PCI address, the new card keeps them.
        let card = log_only.unwrap_or_default();
        self.cards.push(Card { node: node.clone(), uuid, log_only_address: None, ..card });
        self.cards.len() - 1
    }

    /// Returns the position of the card that a probe reads, when the probe could not identify the
    /// card. Tries the probe's previous card, then a card with the probe's index, then a new entry.
    fn place_unidentified(&mut self, probe: ProbeId) -> usize {
        if let Some(position) = self.cards.iter().position(|card| card.is_read_by(probe)) {
            return position;
        }
        let node = &self.sources[probe.source].node;
        let is_taken = |view: &View| view.source == probe.source && view.slot.is_some();
        let by_index = self.cards.iter().position(|card| {
            card.has_index(node, probe.slot as u32) && !card.views.iter().any(is_taken)
        });
        by_index.unwrap_or_else(|| {
            self.cards.push(Card { node: node.clone(), ..Card::default() });
            self.cards.len() - 1
        })
    }

    fn forget_excess(&mut self, out: &mut Output<'_>) {
        let is_unread = |card: &Card| card.views.iter().all(|view| view.slot.is_none());
        let unread = self.cards.iter().filter(|card| is_unread(card)).count();
        let excess = unread.saturating_sub(MAX_UNREAD);
        for mut card in self.cards.extract_if(.., |card| is_unread(card)).take(excess) {
            card.series.end(out);
        }
    }
}

/// Whether the GPU with `identity` replaces the entry `card`, which has another UUID. The entry may
/// be a placeholder from before the GPU could be read, or an earlier card in the same PCI slot.
fn is_replaced(card: &Card, probe: ProbeId, identity: &Identity, node: &str) -> bool {
    let is_named_by_index = card.address().is_none()
        && card.identity().is_some_and(|known| known.substitute_uuid(node) == card.uuid);
    if (card.uuid.is_empty() || is_named_by_index)
        && (card.is_read_by(probe) || card.has_index(node, identity.index))
    {
        return true;
    }
    let Some(address) = identity.address() else { return false };
    card.node == node
        && (card.address() == Some(address)
            || card.log_only_address.is_some_and(|logged| logged.is_same_device(address)))
}

/// Whether some receiver reads a kernel log that would show this card's XIDs.
fn is_in_log(card: &Card, sources: &[Source]) -> bool {
    card.address().is_some() && card.views.iter().any(|view| sources[view.source].reads_log)
}

/// Counts an XID on a card, and logs the 1st, 2nd, 4th, 8th… event of each code. Returns false if
/// the card has no room for another XID counter.
fn count_xid(card: &mut Card, event: XidEvent, source: XidSource, span: &Span) -> bool {
    let code = event.code;
    let outcome = card.xids.record(event, source);
    tracing::debug!(parent: span, xid = code, gpu = %card.name(), ?source, ?outcome, "saw an XID");
    if let Outcome::New { severity, count } = outcome
        && count.is_power_of_two()
    {
        let xid::Xid { meaning, mut action, .. } = xid::describe(code);
        if event.log_severity.is_some_and(|logged| logged < Severity::Critical) {
            action = "the GPU goes on working";
        }
        let line = format!("XID {code} on {}, {count} so far: {meaning}; {action}", card.name());
        match severity {
            Severity::Critical => tracing::error!(parent: span, "{line}"),
            Severity::Warning => tracing::warn!(parent: span, "{line}"),
            Severity::Info => tracing::info!(parent: span, "{line}"),
        }
    }
    outcome != Outcome::NoRoom
}
