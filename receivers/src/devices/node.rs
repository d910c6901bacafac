//! The cards that a group of receivers has seen. A card is known by its UUID, since indexes shift
//! when one vanishes, and it stays known so that it can be reported as lost.

use std::collections::BTreeSet;
use std::sync::Arc;

use gpupipe_gpu::catalogue::Field;
use gpupipe_gpu::xid::{self, Severity};
use gpupipe_model::Labels;

use super::address::PciAddress;
use super::card::{Card, View};
use super::series::{Due, Out, Series, Wanted};
use super::xids::{Outcome, Witness};
use super::{Identity, Inbox, Key, Kind, Layout, MAX_GPUS, Report, Sighting, State};

/// Cards that no probe reads, beyond which the oldest is forgotten.
const MAX_UNREAD: usize = MAX_GPUS;

/// How a receiver's driver is.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Standing {
    Up,
    Down,
    Released,
}

struct Source {
    kind: Kind,
    name: String,
    node: String,
    reads_log: bool,
    /// How many GPUs its last survey found.
    probes: Option<usize>,
    series: Series,
}

#[derive(Default)]
pub(super) struct Node {
    sources: Vec<Source>,
    cards: Vec<Card>,
    /// A card has come, gone or been partitioned since this was last taken.
    pub has_changed: bool,
}

impl Node {
    /// Adds a receiver, and returns its number.
    pub(super) fn join(&mut self, name: String, kind: Kind, node: String) -> usize {
        let series = Series::default();
        self.sources.push(Source { kind, name, node, reads_log: false, probes: None, series });
        self.sources.len() - 1
    }

    pub(super) fn layouts(&self) -> impl Iterator<Item = Layout> {
        self.cards.iter().filter_map(Card::layout)
    }

    /// Whether every GPU that a source has found has been read.
    pub(super) fn is_complete(&self) -> bool {
        self.sources.iter().enumerate().all(|(number, source)| {
            let views = self.cards.iter().flat_map(|card| &card.views);
            source
                .probes
                .is_some_and(|probes| views.filter(|v| v.source == number).count() >= probes)
        })
    }

    pub(super) fn begin_log(&mut self, source: usize) {
        self.sources[source].reads_log = true;
    }

    pub(super) fn report(&mut self, source: usize, slot: usize, report: Report, out: &mut Out<'_>) {
        let position = self.place(source, slot, report.identity.as_deref(), out);
        let (card, kind) = (&mut self.cards[position], self.sources[source].kind);
        let old = card.views.extract_if(.., |view| view.source == source).next();
        let unnamed = || Arc::new(Identity { index: slot as u32, ..Identity::default() });
        let (old_identity, old_parts) = old.map(|view| (view.identity, view.parts)).unzip();
        let identity = report.identity.clone().or(old_identity.clone());
        let parts = report.parts.clone().or(old_parts.clone().flatten());
        self.has_changed |= identity != old_identity || Some(&parts) != old_parts.as_ref();
        let (identity, sees_xids) = (identity.unwrap_or_else(unnamed), report.sees_xids);
        card.views.push(View { source, kind, slot: Some(slot), identity, parts, report });
        card.views.sort_by_key(|view| (view.kind, view.source));

        if sees_xids || is_in_log(card, &self.sources) {
            card.xids.begin();
        }
        card.emit(Some(source), out);
    }

    /// Takes the XIDs that a source's probes have found. Returns how many there was no room for.
    pub(super) fn collect(&mut self, source: usize, inbox: &Inbox, out: &mut Out<'_>) -> u64 {
        let name = &self.sources[source].name;
        let (mut touched, mut refused) = (BTreeSet::new(), 0);
        let overflow = inbox.deliver(|uuid, seen| {
            let Some(position) = self.cards.iter().position(|card| card.uuid() == uuid) else {
                return false;
            };
            let card = &mut self.cards[position];
            if !(xid::is_graded_in_log(seen.code) && is_in_log(card, &self.sources)) {
                refused += u64::from(!record(card, seen, Witness::Driver(source), name));
                touched.insert(position);
            }
            true
        });
        touched.into_iter().for_each(|position| self.cards[position].emit(None, out));
        overflow + refused
    }

    /// Takes XIDs from a source's kernel log. Returns how many there was no room for.
    pub(super) fn log(
        &mut self,
        source: usize,
        xids: Vec<(PciAddress, Sighting)>,
        out: &mut Out<'_>,
    ) -> u64 {
        let (Source { name, node, .. }, mut refused) = (&self.sources[source], 0);
        for (address, seen) in xids {
            let is_there = |card: &Card| card.node == *node && card.address() == Some(address);
            if !self.cards.iter().any(is_there) {
                self.cards.push(Card {
                    node: node.clone(),
                    stray: Some(address),
                    ..Card::default()
                });
            }
            let card = self.cards.iter_mut().find(|card| is_there(card));
            refused +=
                u64::from(!card.is_some_and(|card| record(card, seen, Witness::Log(source), name)));
        }
        self.cards.iter_mut().for_each(|card| card.emit(None, out));
        self.forget_excess(out);
        refused
    }

    /// Takes the result of a source's survey, and speaks for its cards that have no probe now.
    pub(super) fn survey(
        &mut self,
        source: usize,
        standing: Standing,
        probes: usize,
        out: &mut Out<'_>,
    ) {
        self.has_changed |= self.sources[source].probes.replace(probes) != Some(probes);
        let Source { kind, name, node, reads_log, series, .. } = &mut self.sources[source];
        let key = Key::from(Field::SourceUp).tagged("source", name);
        let key =
            if standing == Standing::Released { key.tagged("reason", "released") } else { key };
        let up = Wanted { key, value: (standing == Standing::Up).into(), due: Due::From(source) };
        series.update(Labels::from_pairs([("node", node.as_str())]), &[up], out);

        let state = match (standing, *kind) {
            // The GPUs work without DCGM, but not without their driver.
            (Standing::Released, _) | (Standing::Down, Kind::Dcgm) => State::Unknown,
            _ => State::Down("the driver does not list it".into()),
        };
        for card in &mut self.cards {
            let is_unread =
                |v: &&mut View| v.source == source && v.slot.is_none_or(|s| s >= probes);
            if let Some(view) = card.views.iter_mut().find(is_unread) {
                view.report = Report::of(state.clone());
                card.emit(Some(source), out);
            } else if card.stray.is_some() && *reads_log {
                card.emit(Some(source), out);
            }
        }
        self.forget_excess(out);
    }

    /// The position of the card that a probe reads, which is added if it is new.
    fn place(
        &mut self,
        source: usize,
        slot: usize,
        identity: Option<&Identity>,
        out: &mut Out<'_>,
    ) -> usize {
        let node = &self.sources[source].node;
        let is_read = |view: &View| (view.source, view.slot) == (source, Some(slot));
        let has_index = |card: &Card, index| {
            card.node == *node && card.identity().is_some_and(|identity| identity.index == index)
        };
        let found = match identity {
            Some(identity) => {
                let address = identity.detail("pci_bus_id").and_then(PciAddress::parse);
                let mut cards = std::mem::take(&mut self.cards);
                // What stood for this card before it could be read, or sat in its socket.
                let is_replaced = |card: &mut Card| match card.uuid() {
                    uuid if uuid == identity.uuid => false,
                    "" if card.views.iter().any(is_read) || has_index(card, identity.index) => true,
                    _ => card.node == *node && address.is_some() && card.address() == address,
                };
                let mut replaced: Vec<_> = cards.extract_if(.., is_replaced).collect();
                // The XIDs that were known only by its address are now the card's own.
                let stray = replaced.extract_if(.., |card| card.stray.is_some()).next();
                replaced.iter_mut().for_each(|card| card.series.end(out));

                for card in cards.iter_mut().filter(|card| card.uuid() != identity.uuid) {
                    card.views.iter_mut().filter(|view| is_read(view)).for_each(|v| v.slot = None);
                }
                let known = cards.iter().position(|card| card.uuid() == identity.uuid);
                self.cards = cards;
                match (known, stray) {
                    (None, Some(stray)) => {
                        self.cards.push(Card { stray: None, ..stray });
                        Some(self.cards.len() - 1)
                    }
                    (known, stray) => {
                        stray.into_iter().for_each(|mut stray| stray.series.end(out));
                        known
                    }
                }
            }
            None => {
                let is_free =
                    |card: &Card| card.views.iter().all(|v| v.source != source || v.slot.is_none());
                let read = self.cards.iter().position(|card| card.views.iter().any(is_read));
                read.or_else(|| {
                    self.cards.iter().position(|c| is_free(c) && has_index(c, slot as u32))
                })
            }
        };
        found.unwrap_or_else(|| {
            self.cards.push(Card { node: node.clone(), ..Card::default() });
            self.cards.len() - 1
        })
    }

    fn forget_excess(&mut self, out: &mut Out<'_>) {
        let is_unread = |card: &Card| card.views.iter().all(|view| view.slot.is_none());
        let excess =
            self.cards.iter().filter(|card| is_unread(card)).count().saturating_sub(MAX_UNREAD);
        let oldest = self.cards.extract_if(.., |card| is_unread(card)).take(excess);
        oldest.for_each(|mut card| card.series.end(out));
    }
}

/// Whether a kernel log that is read would show this card's XIDs.
fn is_in_log(card: &Card, sources: &[Source]) -> bool {
    card.address().is_some() && card.views.iter().any(|view| sources[view.source].reads_log)
}

/// False if there was no room. A repeated XID is logged ever less often.
fn record(card: &mut Card, seen: Sighting, witness: Witness, receiver: &str) -> bool {
    let outcome = card.xids.record(seen, witness);
    if let Outcome::New(severity, count) = outcome
        && count.is_power_of_two()
    {
        let (code, xid::Xid { meaning, action, .. }) = (seen.code, xid::describe(seen.code));
        let action = if seen.grade.is_some_and(|grade| grade < Severity::Critical) {
            "the GPU goes on working"
        } else {
            action
        };
        let line = format!(
            "receiver `{receiver}`: XID {code} on {}, {count} so far: {meaning}; {action}",
            card.name()
        );
        match severity {
            Severity::Critical => tracing::error!("{line}"),
            Severity::Warning => tracing::warn!("{line}"),
            Severity::Info => tracing::info!("{line}"),
        }
    }
    outcome != Outcome::NoRoom
}
