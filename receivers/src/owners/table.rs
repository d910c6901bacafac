//! Keeps the latest report from each source of owners, and emits the allocation series that follow
//! from those reports.

use std::collections::BTreeMap;

use gpupipe_gpu::catalogue::Field;
use gpupipe_gpu::holder::{SHARING_LABEL, Sharing};
use gpupipe_model::{Labels, Timestamp};
use gpupipe_pipeline::component::Stateful;
use gpupipe_pipeline::metrics::{Gauge, Meter};
use gpupipe_pipeline::throttle::Throttle;
use tracing::Span;

use super::claim::{Holder, Statement};
use super::id::{CardId, DeviceId};
use super::resolve::{Allocation, UnresolvedClaim, resolve};
use super::source::Settings;
use super::stored;
use crate::devices::{
    CardList, Due, Hardware, Key, Layout, LiveSeries, MAX_GPUS, Output, WantedSeries,
};

/// The most series that one source gets for claims that match no device. The gauge
/// `gpupipe_owners_unresolved` still counts every such claim.
const MAX_UNRESOLVED_SERIES: usize = 64;

/// Whether a look-up of the owners replaces, keeps or discards the source's previous report.
pub(super) enum Update {
    Replace(Statement),
    /// The source gave no usable answer, and its previous report still applies.
    Keep,
    /// The source has failed for too long, so its owners are now unknown.
    Forget,
}

/// The table's entry for one source of owners.
struct SourceState {
    name: String,
    span: Span,
    node: String,
    reports_health: bool,
    /// Whether the source's look-ups work. `None` before the source's first update.
    is_up: Option<bool>,
    statement: Option<Statement>,
    /// The source's health series, and the series of its unresolved claims.
    series: LiveSeries,
    unresolved: Gauge,
    log: Throttle,
}

/// The sources of owners that feed the same pipelines, and the live allocation series of each card.
#[derive(Default)]
pub(super) struct AllocationTable {
    sources: Vec<SourceState>,
    /// The live allocation series of each card, by the card's UUID.
    cards: BTreeMap<String, LiveSeries>,
    /// The cards that claims have named by UUID. Used only if the config has no GPU receiver.
    claimed_cards: Vec<Layout>,
    last_checkpoint: Vec<u8>,
    /// Whether the series have been updated since the last checkpoint.
    has_emitted: bool,
}

fn with_holder(mut key: Key, holder: &Holder) -> Key {
    key.tags.extend(holder.iter().map(|(name, value)| (name.clone().into(), value.clone())));
    key
}

impl AllocationTable {
    /// Adds a source, and returns its number.
    pub(super) fn join(&mut self, meter: &Meter, settings: &Settings) -> usize {
        let help = "Devices that a holder is said to have, and that could not be identified.";
        self.sources.push(SourceState {
            name: meter.name().into(),
            span: meter.span().clone(),
            node: settings.node.clone(),
            reports_health: settings.reports_health,
            is_up: None,
            statement: None,
            series: LiveSeries::default(),
            unresolved: meter.gauge("gpupipe_owners_unresolved", help, &[]),
            log: Throttle::default(),
        });
        self.sources.len() - 1
    }

    pub(super) fn update_source(&mut self, source: usize, update: Update, is_up: bool) {
        let state = &mut self.sources[source];
        state.is_up = Some(is_up);
        match update {
            Update::Replace(statement) => state.statement = Some(statement),
            Update::Keep => {
                // Keep the previous holders, since holders change slowly. Drop their memory and
                // activity readings, so that old values are not sent again as new points.
                if let Some(statement) = &mut state.statement {
                    statement.usages.clear();
                }
            }
            Update::Forget => state.statement = None,
        }
    }

    /// Lists the cards that claims name by UUID, for a config with no GPU receiver.
    fn cards_from_claims(&mut self) -> CardList {
        for SourceState { node, statement, .. } in &self.sources {
            for claim in statement.iter().flat_map(|statement| &statement.claims) {
                if let Ok(DeviceId { card: CardId::Uuid(uuid), .. }) = &claim.device
                    && self.claimed_cards.len() < MAX_GPUS
                    && self.claimed_cards.iter().all(|card| card.uuid != *uuid)
                {
                    let labels = Labels::from_pairs([("gpu_uuid", &**uuid), ("node", node)]);
                    self.claimed_cards.push(Layout {
                        labels,
                        uuid: uuid.clone(),
                        driver_uuid: uuid.clone(),
                        ..Layout::default()
                    });
                }
            }
        }
        CardList { cards: self.claimed_cards.clone(), is_complete: true }
    }

    /// Emits every series if the source `reporter` has just been updated. With no reporter, emits
    /// only the series that have changed. Emits nothing until every source has had its first
    /// update.
    pub(super) fn emit(
        &mut self,
        reporter: Option<usize>,
        hardware: &Hardware,
        out: &mut Output<'_>,
    ) {
        if self.sources.iter().any(|state| state.is_up.is_none()) {
            return;
        }
        let CardList { cards, is_complete } =
            hardware.list_cards().unwrap_or_else(|| self.cards_from_claims());
        let due = reporter.map_or(Due::IfChanged, Due::From);
        let statements: Vec<_> =
            self.sources.iter().map(|state| state.statement.as_ref()).collect();
        let mut resolution = resolve(&statements, &cards);
        if !is_complete {
            resolution.unresolved.clear();
        }

        if let Some(source) = reporter {
            tracing::debug!(
                parent: &self.sources[source].span,
                cards = cards.len(),
                all_cards_read = is_complete,
                allocations = resolution.allocations.len(),
                unresolved = resolution.unresolved.len(),
                "matched the claims to cards"
            );
        }

        for (position, card) in cards.iter().enumerate() {
            let mut wanted = Vec::new();
            for allocation in &resolution.allocations {
                if allocation.card == position {
                    wanted.extend(allocation_series(allocation, card, &statements, due));
                }
            }
            let series = self.cards.entry(card.uuid.clone()).or_default();
            series.update(card.labels.clone(), &wanted, out);
        }
        self.has_emitted = true;
        let is_gone = |uuid: &String| is_complete && cards.iter().all(|card| card.uuid != *uuid);
        for (_, mut series) in self.cards.extract_if(.., |uuid, _| is_gone(uuid)) {
            series.end(out);
        }

        for (source, state) in self.sources.iter_mut().enumerate() {
            let unresolved: Vec<_> =
                resolution.unresolved.iter().filter(|claim| claim.source == source).collect();
            state.emit(&unresolved, due, out);
        }
    }
}

impl Stateful for AllocationTable {
    fn restore(&mut self, state: &[u8], _: Timestamp) -> Result<(), String> {
        self.cards = stored::decode(state).ok_or("it is not a list of allocations")?;
        Ok(())
    }

    fn checkpoint(&mut self) -> Option<Vec<u8>> {
        if !std::mem::take(&mut self.has_emitted) {
            return None;
        }
        let state = stored::encode(&self.cards);
        if state == self.last_checkpoint {
            return None;
        }
        self.last_checkpoint.clone_from(&state);
        Some(state)
    }
}

/// The series of one allocation: its share, and on a shared device the memory and activity of the
/// holder's processes.
fn allocation_series(
    allocation: &Allocation,
    card: &Layout,
    statements: &[Option<&Statement>],
    due: Due,
) -> impl Iterator<Item = WantedSeries> {
    let Allocation { instance, holder, sharing, share, .. } = allocation;
    let mut usages = statements.iter().flatten().flat_map(|statement| &statement.usages);
    let usage = usages
        .find(|usage| {
            usage.uuid == card.uuid && usage.instance == *instance && usage.holder == *holder
        })
        .filter(|_| matches!(sharing, Sharing::TimeSliced | Sharing::Mps));
    // Leave out the holder's kernel activity under MPS, NVIDIA's Multi-Process Service, since the
    // driver may attribute every client's kernels to the MPS server's process.
    let kernel_active =
        usage.and_then(|usage| usage.kernel_active).filter(|_| *sharing != Sharing::Mps);
    let values = [
        (Field::Allocation, Some(*share)),
        (Field::AllocationMemory, usage.and_then(|usage| usage.bytes)),
        (Field::AllocationKernelActive, kernel_active),
    ];
    values.into_iter().filter_map(move |(field, value)| {
        let key = with_holder(Key::on(field, instance.as_ref()), holder);
        Some(WantedSeries {
            key: key.tagged(SHARING_LABEL, sharing.label_value()),
            value: value?,
            due,
        })
    })
}

impl SourceState {
    /// Emits the source's health and its unresolved claims, and logs the first unresolved claim.
    fn emit(&mut self, unresolved: &[&UnresolvedClaim], due: Due, out: &mut Output<'_>) {
        self.unresolved.set(unresolved.len() as u64);
        if let Some(UnresolvedClaim { claim, reason, .. }) = unresolved.first()
            && self.log.allows()
        {
            let labels: Vec<_> =
                claim.holder.iter().map(|(key, value)| format!("{key}={value}")).collect();
            let id = &claim.id;
            let holder = labels.join(" ");
            let advice = reason.advice();
            tracing::warn!(parent: &self.span, "cannot resolve {id:?}, held by {holder}: {advice}");
        }
        let mut wanted = Vec::new();
        for UnresolvedClaim { claim, reason, .. } in unresolved.iter().take(MAX_UNRESOLVED_SERIES) {
            let key = with_holder(Field::Unresolved.into(), &claim.holder)
                .tagged("device_id", &claim.id)
                .tagged("reason", reason.reason());
            wanted.push(WantedSeries { key, value: 1.0, due });
        }
        if self.reports_health {
            let key = Key::from(Field::SourceUp).tagged("source", &self.name);
            wanted.push(WantedSeries { key, value: f64::from(self.is_up == Some(true)), due });
        }
        self.series.update(Labels::from_pairs([("node", &*self.node)]), &wanted, out);
    }
}
