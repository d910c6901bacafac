//! What to read: the whole catalogue, or what a counters file lists.

use std::borrow::Cow;
use std::sync::Arc;

use gpupipe_gpu::catalogue::{DETAILS, Field, Scale, Scope};
use gpupipe_gpu::dcgm::{Counter, Counters, Meaning, is_profiling};

use crate::devices::Figure;

/// A GPU that has none of these is down. They are watched whatever else is.
pub(super) const VITAL: [Field; 4] =
    [Field::Temperature, Field::Power, Field::KernelActive, Field::MemoryTotal];

pub(super) struct Wanted {
    pub id: u16,
    pub figure: Figure,
    pub scale: Scale,
    pub scope: Scope,
    /// False for a [`VITAL`] one that was not asked for.
    pub reported: bool,
}

impl Wanted {
    fn known(field: Field, reported: bool) -> Option<Self> {
        let (dcgm, scope) = (field.row().dcgm?, field.row().scope);
        // XIDs are events, and are read apart.
        (field != Field::LastXid).then_some(Self {
            id: dcgm.id,
            figure: Figure::Known(field),
            scale: dcgm.classic.1,
            scope,
            reported,
        })
    }
}

#[derive(Default)]
pub(super) struct Selection {
    pub figures: Vec<Wanted>,
    /// The labels of `gpu_info`, by id.
    pub details: Vec<(u16, Cow<'static, str>)>,
    pub health: bool,
    pub peers: bool,
}

impl Selection {
    pub(super) fn of(counters: Option<&Counters>) -> Self {
        let details = DETAILS.iter().map(|detail| (detail.dcgm_id, detail.label.into())).collect();
        let mut selection = Self { details, ..Self::default() };
        match counters {
            Some(counters) => counters.rows.iter().for_each(|row| selection.add_row(row)),
            // Not the peers, whose series grow with the square of the GPUs.
            None => Field::ALL
                .iter()
                .filter(|&&f| f != Field::PeerStatus)
                .for_each(|&f| selection.add(f, true)),
        }
        VITAL.into_iter().for_each(|field| selection.add(field, false));
        selection
    }

    fn add(&mut self, field: Field, reported: bool) {
        self.health |= field == Field::HealthStatus;
        self.peers |= field == Field::PeerStatus;
        if self.figures.iter().all(|wanted| wanted.figure != Figure::Known(field)) {
            self.figures.extend(Wanted::known(field, reported));
        }
    }

    fn add_row(&mut self, row: &Counter) {
        match (row.meaning, row.metric()) {
            (Meaning::Detail(_), _) => {}
            (meaning, None) => {
                self.details.extend(meaning.id().map(|id| (id, row.name.clone().into())))
            }
            (Meaning::Figure(field, _), _) => self.add(field, true),
            (Meaning::Computed(computed), _) => self.add(computed.source(), true),
            (Meaning::Other(id), Some(metric)) => {
                // From 1040 on, the profiling fields are those of links.
                let scope = if is_profiling(id) && id < 1040 { Scope::Device } else { Scope::Card };
                let figure = Figure::Other(Arc::new(metric));
                self.figures.push(Wanted { id, figure, scale: Scale::Base, scope, reported: true });
            }
        }
    }

    /// The ids that need the profiling counters, or those that don't, each once.
    pub(super) fn ids(&self, profiling: bool) -> Vec<u16> {
        let ids = self.figures.iter().map(|wanted| wanted.id);
        let mut ids: Vec<_> = ids.filter(|&id| is_profiling(id) == profiling).collect();
        ids.sort_unstable();
        ids.dedup();
        ids
    }
}
