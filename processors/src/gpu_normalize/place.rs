//! Finds or adds, within a card, the output, partition and holder that a line belongs to.

use gpupipe_gpu::catalogue::{Field, Scope};
use gpupipe_model::store::{SeriesId, Store};

use super::card::{Card, Positions};
use super::holder::{Holder, Partition};
use super::line::Line;
use super::mapping::{Mapping, Secondary, Vendor};
use super::output::Output;
use super::owner::Owner;
use super::presence::Presence;

/// The most output series that one card can have.
const MAX_OUTPUTS: usize = 4096;
/// The most holders that one card can have.
const MAX_HOLDERS: usize = 1024;
/// The most partitions that one card can have.
const MAX_PARTITIONS: usize = 64;

impl Card {
    /// Finds or adds a line's output, partition and holder. Returns their positions, and the
    /// position of the second output that some lines feed. `None` if there is no room for the line.
    pub(super) fn place(
        &mut self,
        input: SeriesId,
        line: &Line,
        mapping: &Mapping,
        owner: Option<Owner>,
        store: &mut Store,
    ) -> Option<(Positions, Option<(u16, Secondary)>)> {
        let mut partition = None;
        if let Some(instance) = &line.instance {
            let matches = |known: &Partition| known.instance == *instance;
            let new = || Partition { instance: instance.clone(), presence: Presence::default() };
            partition = Some(find_or_add(&mut self.partitions, MAX_PARTITIONS, matches, new)?);
        }

        let mut find_output = |field: Option<Field>,
                               per_instance: bool,
                               extra: &[(&str, String)]| {
            let instance = line.instance.as_ref().filter(|_| per_instance);
            let metric = match field {
                Some(field) => field.row().metric(),
                None => store.view(input).metric.clone(),
            };
            let labels = extra
                .iter()
                .map(|(key, value)| (*key, value.as_str()))
                .chain(field.and_then(|field| field.row().label))
                .chain(instance.into_iter().flat_map(|instance| instance.labels()));
            let series = store.extend(self.up_series, metric, labels);
            let new =
                || Output::new(series, field, instance.is_some(), mapping.vendor == Vendor::Amd);
            let limit = if store.has_room() { MAX_OUTPUTS } else { 0 };
            find_or_add(&mut self.outputs, limit, |known| known.series == series, new)
                .map(|position| position as u16)
        };
        let per_instance = mapping.field.is_none_or(|field| field.row().scope == Scope::Device);
        let output = find_output(mapping.field, per_instance, &mapping.extra_labels)?;
        let secondary = match mapping.secondary {
            // A card without partitions has a separate line for its activity, so no mean is needed.
            Some(Secondary::DieActivity) if partition.is_none() => None,
            Some(kind) => {
                let per_instance = kind == Secondary::DieActivity;
                find_output(Some(kind.field()), per_instance, &[]).map(|position| (position, kind))
            }
            None => None,
        };

        let mut holder = None;
        if let Some(owner) = owner
            && self.page.is_some()
        {
            let labels = owner.labels.clone();
            let matches =
                |known: &Holder| known.partition == partition && known.owner.labels == labels;
            let new = || Holder::new(owner, partition);
            holder = Some(find_or_add(&mut self.holders, MAX_HOLDERS, matches, new)? as u16);
        }
        let partition = partition.map(|position| position as u8);
        Some((Positions { output, partition, holder }, secondary))
    }
}

/// The position of the first item that `matches`, or else of a `new` item that is added at the end.
/// `None` if no item matches and there are already `limit` items.
fn find_or_add<T>(
    items: &mut Vec<T>,
    limit: usize,
    matches: impl Fn(&T) -> bool,
    new: impl FnOnce() -> T,
) -> Option<usize> {
    if let Some(position) = items.iter().position(matches) {
        return Some(position);
    }
    if items.len() >= limit {
        return None;
    }
    // The vector grows by a quarter. A fleet has many cards, so doubling would waste much memory.
    if items.len() == items.capacity() {
        items.reserve_exact(items.len() / 4 + 1);
    }
    items.push(new());
    Some(items.len() - 1)
}
