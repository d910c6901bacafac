//! What each source last said, and the series that follow from it.

use std::collections::BTreeMap;

use gpupipe_gpu::catalogue::Field;
use gpupipe_gpu::holder::{SHARING_LABEL, Sharing};
use gpupipe_model::{Labels, Timestamp};
use gpupipe_pipeline::component::Stateful;
use gpupipe_pipeline::metrics::Gauge;
use gpupipe_pipeline::metrics::Meter;
use gpupipe_pipeline::throttle::Throttle;

use super::resolve::{Allocation, resolve};
use super::{CardId, Claim, DeviceId, Holder, Settings, Statement, Unresolved, stored};
use crate::devices::{Census, Due, Hardware, Key, Layout, MAX_GPUS, Out, Series, Wanted};

/// Of each source, as series. All are counted.
const MAX_SHOWN: usize = 64;

pub(super) enum Knowledge {
    Fresh(Statement),
    /// The last statement stands.
    Same,
    None,
}

struct Witness {
    name: String,
    node: String,
    reports_health: bool,
    /// `None` before its first word.
    is_up: Option<bool>,
    statement: Option<Statement>,
    series: Series,
    unresolved: Gauge,
    log: Throttle,
}

#[derive(Default)]
pub(super) struct Register {
    witnesses: Vec<Witness>,
    /// By UUID.
    cards: BTreeMap<String, Series>,
    /// With no GPU receiver, the cards that claims have named.
    named: Vec<Layout>,
    /// The last checkpoint, and whether points have gone out since.
    stored: Vec<u8>,
    has_emitted: bool,
}

fn tagged(mut key: Key, holder: &Holder) -> Key {
    key.tags.extend(holder.iter().map(|(name, value)| (name.clone().into(), value.clone())));
    key
}

impl Register {
    pub(super) fn join(&mut self, meter: &Meter, settings: &Settings) -> usize {
        let help = "Devices that a holder is said to have, and that could not be identified.";
        self.witnesses.push(Witness {
            name: meter.name().into(),
            node: settings.node.clone(),
            reports_health: settings.reports_health,
            is_up: None,
            statement: None,
            series: Series::default(),
            unresolved: meter.gauge("gpupipe_owners_unresolved", help, &[]),
            log: Throttle::default(),
        });
        self.witnesses.len() - 1
    }

    pub(super) fn learn(&mut self, source: usize, knowledge: Knowledge, is_up: bool) {
        let witness = &mut self.witnesses[source];
        witness.is_up = Some(is_up);
        match knowledge {
            Knowledge::Fresh(statement) => witness.statement = Some(statement),
            // Who holds a GPU changes slowly, but a reading must not be repeated.
            Knowledge::Same => witness.statement.iter_mut().for_each(|said| said.usages.clear()),
            Knowledge::None => witness.statement = None,
        }
    }

    /// A UUID names its card without any driver's help.
    fn census_of_claims(&mut self) -> Census {
        for Witness { node, statement, .. } in &self.witnesses {
            for claim in statement.iter().flat_map(|statement| &statement.claims) {
                if let Ok(DeviceId { card: CardId::Uuid(uuid), .. }) = &claim.device
                    && self.named.len() < MAX_GPUS
                    && self.named.iter().all(|card| card.uuid != *uuid)
                {
                    let labels = Labels::from_pairs([("gpu_uuid", &**uuid), ("node", node)]);
                    self.named.push(Layout { labels, uuid: uuid.clone(), ..Layout::default() });
                }
            }
        }
        Census { cards: self.named.clone(), is_complete: true }
    }

    /// Puts out everything if a source has just spoken, and otherwise what has changed.
    pub(super) fn emit(&mut self, speaker: Option<usize>, hardware: &Hardware, out: &mut Out<'_>) {
        if self.witnesses.iter().any(|witness| witness.is_up.is_none()) {
            return;
        }
        let Census { cards, is_complete } =
            hardware.census().unwrap_or_else(|| self.census_of_claims());
        let due = speaker.map_or(Due::IfChanged, Due::From);
        let statements: Vec<_> = self.witnesses.iter().map(|w| w.statement.as_ref()).collect();
        let mut outcome = resolve(&statements, &cards);
        if !is_complete {
            outcome.unresolved.clear();
        }

        for (position, card) in cards.iter().enumerate() {
            let own = outcome.allocations.iter().filter(|allocation| allocation.card == position);
            let figures = own.flat_map(|allocation| figures(allocation, card, &statements));
            let wanted: Vec<_> = figures.map(|(key, value)| Wanted { key, value, due }).collect();
            self.cards.entry(card.uuid.clone()).or_default().update(
                card.labels.clone(),
                &wanted,
                out,
            );
        }
        self.has_emitted = true;
        let is_gone = |uuid: &String| is_complete && cards.iter().all(|card| card.uuid != *uuid);
        let gone = self.cards.extract_if(.., |uuid, _| is_gone(uuid));
        gone.for_each(|(_, mut series)| series.end(out));

        let unresolved: Vec<_> = outcome
            .unresolved
            .into_iter()
            .map(|(source, claim, why)| (source, claim.clone(), why))
            .collect();
        for (source, witness) in self.witnesses.iter_mut().enumerate() {
            let own = unresolved.iter().filter(|(own, ..)| *own == source);
            witness.emit(own.map(|(_, claim, why)| (claim, *why)).collect(), due, out);
        }
    }
}

impl Stateful for Register {
    fn restore(&mut self, state: &[u8], _: Timestamp) -> Result<(), String> {
        self.cards = stored::decode(state).ok_or("it is not a list of allocations")?;
        Ok(())
    }

    fn checkpoint(&mut self) -> Option<Vec<u8>> {
        let state = std::mem::take(&mut self.has_emitted).then(|| stored::encode(&self.cards))?;
        (state != self.stored).then(|| self.stored.clone_from(&state)).and(Some(state))
    }
}

/// An allocation's share, and on a shared device what its holder's processes have.
fn figures(
    allocation: &Allocation,
    card: &Layout,
    statements: &[Option<&Statement>],
) -> impl Iterator<Item = (Key, f64)> {
    let Allocation { instance, holder, sharing, share, .. } = allocation;
    let mut usages = statements.iter().flatten().flat_map(|statement| &statement.usages);
    let usage = usages
        .find(|usage| {
            (&usage.uuid, &usage.instance, &usage.holder) == (&card.uuid, instance, holder)
        })
        .filter(|_| matches!(sharing, Sharing::TimeSliced | Sharing::Mps));
    // Under MPS the driver may charge every client's kernels to the server's process.
    let kernel_active =
        usage.and_then(|usage| usage.kernel_active).filter(|_| *sharing != Sharing::Mps);
    let values = [
        (Field::Allocation, Some(*share)),
        (Field::AllocationMemory, usage.and_then(|usage| usage.bytes)),
        (Field::AllocationKernelActive, kernel_active),
    ];
    values.into_iter().filter_map(move |(field, value)| {
        let key = tagged(Key::on(field, instance.as_ref()), holder);
        Some((key.tagged(SHARING_LABEL, sharing.word()), value?))
    })
}

impl Witness {
    fn emit(&mut self, unresolved: Vec<(&Claim, Unresolved)>, due: Due, out: &mut Out<'_>) {
        self.unresolved.set(unresolved.len() as u64);
        if let Some((Claim { holder, id, .. }, why)) = unresolved.first()
            && self.log.allows()
        {
            let holder: Vec<_> =
                holder.iter().map(|(key, value)| format!("{key}={value}")).collect();
            let (name, holder, advice) = (&self.name, holder.join(" "), why.describe().1);
            tracing::warn!("receiver `{name}`: cannot resolve {id:?}, held by {holder}: {advice}");
        }
        let shown = unresolved.iter().take(MAX_SHOWN).map(|(claim, why)| {
            let key =
                tagged(Field::Unresolved.into(), &claim.holder).tagged("device_id", &claim.id);
            (key.tagged("reason", why.describe().0), 1.0)
        });
        let up = (
            Key::from(Field::SourceUp).tagged("source", &self.name),
            f64::from(self.is_up == Some(true)),
        );
        let all = shown.chain(self.reports_health.then_some(up));
        let wanted: Vec<_> = all.map(|(key, value)| Wanted { key, value, due }).collect();
        self.series.update(Labels::from_pairs([("node", &*self.node)]), &wanted, out);
    }
}
