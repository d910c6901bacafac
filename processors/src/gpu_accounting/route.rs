//! Which series accounting reads, and where their samples go.

use gpupipe_gpu::cards::{CardRef, Unplaced};
use gpupipe_gpu::catalogue::Field;
use gpupipe_gpu::holder::is_job_id;
use gpupipe_model::store::SeriesView;

use super::device::FIELDS;
use crate::sources::SourceId;

/// What is done with the samples of one series.
#[derive(Clone, Copy)]
pub(super) enum Route {
    Ignore,
    Unplaced(Unplaced),
    Card(Destination),
}

/// Where the samples of a card's series go.
#[derive(Clone, Copy)]
pub(super) struct Destination {
    pub card: CardRef,
    /// The series' position among the card's feeds.
    pub feed: u16,
    pub field: Field,
    pub source: SourceId,
}

/// Why a series has no route yet.
pub(super) enum NoRoute {
    /// The store, or the card's list of devices or feeds, is full.
    NoRoom,
    /// The series' card is not known yet, because several cards may share its UUID.
    Undecided(Field),
}

/// A series' position in [`FIELDS`] and its field. `None` if accounting does not read the series.
pub(super) fn input_of(series: SeriesView<'_>) -> Option<(usize, Field)> {
    let mut fields = FIELDS.into_iter().chain([Field::Allocation]).enumerate();
    let (position, field) = fields.find(|(_, field)| field.row().name == series.metric.name)?;
    let job = series.label("hpc_job");
    let marks_free_gpu = !job.is_empty() && !is_job_id(job) && series.label("pod").is_empty();
    if field == Field::Allocation && marks_free_gpu {
        return None;
    }
    Some((position, field))
}
