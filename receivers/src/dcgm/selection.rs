//! Chooses the DCGM fields to read: the whole catalogue, or what a counters file lists.

use std::borrow::Cow;
use std::sync::Arc;

use gpupipe_gpu::catalogue::{DETAILS, Field, Scale, Scope};
use gpupipe_gpu::dcgm::{Counter, Counters, Meaning, is_profiling};

use crate::devices::MetricRef;

/// The fields that show that a GPU works: a GPU with a value for none of them is down. These fields
/// are always watched, whatever the counters file lists.
pub(super) const VITAL_FIELDS: [Field; 4] =
    [Field::Temperature, Field::Power, Field::KernelActive, Field::MemoryTotal];

/// A DCGM field that is read, and the metric that its values go to.
pub(super) struct SelectedField {
    pub id: u16,
    pub metric: MetricRef,
    pub scale: Scale,
    pub scope: Scope,
    /// False for a field that is read only because it is in [`VITAL_FIELDS`].
    pub reported: bool,
}

impl SelectedField {
    fn known(field: Field, reported: bool) -> Option<Self> {
        let dcgm = field.row().dcgm?;
        let scope = field.row().scope;
        // The last-XID field is not read as a gauge. XIDs are events, which the `xids` module
        // reads.
        if field == Field::LastXid {
            return None;
        }
        Some(Self {
            id: dcgm.id,
            metric: MetricRef::Known(field),
            scale: dcgm.classic.1,
            scope,
            reported,
        })
    }
}

#[derive(Default)]
pub(super) struct Selection {
    pub fields: Vec<SelectedField>,
    /// The DCGM field id and the label name of each label of `gpu_info`.
    pub details: Vec<(u16, Cow<'static, str>)>,
    pub health: bool,
    pub peers: bool,
}

impl Selection {
    pub(super) fn of(counters: Option<&Counters>) -> Self {
        let details = DETAILS.iter().map(|detail| (detail.dcgm_id, detail.label.into())).collect();
        let mut selection = Self { details, ..Self::default() };
        if let Some(counters) = counters {
            for row in &counters.rows {
                selection.add_row(row);
            }
        } else {
            // The NVLink peer-to-peer status is left out by default, since it has a series for
            // every pair of GPUs.
            for &field in Field::ALL.iter().filter(|&&field| field != Field::PeerStatus) {
                selection.add(field, true);
            }
        }
        for field in VITAL_FIELDS {
            selection.add(field, false);
        }
        selection
    }

    fn add(&mut self, field: Field, reported: bool) {
        self.health |= field == Field::HealthStatus;
        self.peers |= field == Field::PeerStatus;
        if self.fields.iter().all(|wanted| wanted.metric != MetricRef::Known(field))
            && let Some(selected) = SelectedField::known(field, reported)
        {
            self.fields.push(selected);
        }
    }

    fn add_row(&mut self, row: &Counter) {
        match (row.meaning, row.metric()) {
            (Meaning::Detail(_), _) => {}
            (meaning, None) => {
                if let Some(id) = meaning.id() {
                    self.details.push((id, row.name.clone().into()));
                }
            }
            (Meaning::Field(field, _), _) => self.add(field, true),
            (Meaning::Computed(computed), _) => self.add(computed.source(), true),
            (Meaning::Other(id), Some(metric)) => {
                // Profiling fields from id 1040 on describe NVLinks, which belong to the card.
                let scope = if is_profiling(id) && id < 1040 { Scope::Device } else { Scope::Card };
                let metric = MetricRef::Other(Arc::new(metric));
                self.fields.push(SelectedField {
                    id,
                    metric,
                    scale: Scale::Base,
                    scope,
                    reported: true,
                });
            }
        }
    }

    /// The distinct ids of the selected profiling fields, or of all the other selected fields.
    pub(super) fn ids(&self, profiling: bool) -> Vec<u16> {
        let ids = self.fields.iter().map(|wanted| wanted.id);
        let mut ids: Vec<_> = ids.filter(|&id| is_profiling(id) == profiling).collect();
        ids.sort_unstable();
        ids.dedup();
        ids
    }
}
