//! Finds or adds, within a card, the output, partition and holder that a line belongs to.

use gpupipe_gpu::catalogue::{Field, Scope};
use gpupipe_model::Timestamp;
use gpupipe_model::store::{SeriesId, Store};

use super::card::Card;
use super::card_line::{CardLine, Conversion};
use super::holder::{Holder, Partition};
use super::line::Line;
use super::mapping::{Mapping, Secondary};
use super::output::Output;
use super::owner::Owner;
use super::presence::Presence;

/// The most lines that one card can have.
const MAX_LINES: usize = 16_384;
/// The most lines that a card may grow to while the store is full.
const MAX_LINES_WITHOUT_ROOM: usize = 256;
/// The most output series that one card can have.
const MAX_OUTPUTS: usize = 4096;
/// The most holders that one card can have.
const MAX_HOLDERS: usize = 1024;
/// The most partitions that one card can have.
const MAX_PARTITIONS: usize = 64;

impl Card {
    /// Adds a line, and finds or adds its outputs, partition and holder. Returns the line's position.
    /// `None` if there is no room for the line.
    pub(super) fn place(
        &mut self,
        input: SeriesId,
        line: &Line,
        mapping: &Mapping,
        owner: Option<Owner>,
        store: &mut Store,
    ) -> Option<usize> {
        if self.lines.len() >= if store.has_room() { MAX_LINES } else { MAX_LINES_WITHOUT_ROOM } {
            return None;
        }
        let mut partition = None;
        if let Some(instance) = &line.instance {
            let matches = |known: &Partition| known.instance == *instance;
            let new = || Partition { instance: instance.clone(), presence: Presence::default() };
            partition = Some(find_or_add(&mut self.partitions, MAX_PARTITIONS, matches, new)?);
        }

        let mut find_output =
            |field: Option<Field>, per_instance: bool, extra: &[(&str, String)]| {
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
                let new = || Output::new(series, field, instance.is_some(), self.vendor);
                let limit = if store.has_room() { MAX_OUTPUTS } else { 0 };
                find_or_add(&mut self.outputs, limit, |known| known.series == series, new)
                    .map(|position| position as u16)
            };
        let per_instance = mapping.field.is_none_or(|field| field.row().scope == Scope::Device);
        let output = find_output(mapping.field, per_instance, &mapping.extra_labels)?;
        let second_output = match mapping.secondary {
            // A card without partitions has a separate line for its activity, so no mean is needed.
            Some(Secondary::DieActivity) if partition.is_none() => None,
            Some(kind) => {
                let per_instance = kind == Secondary::DieActivity;
                find_output(Some(kind.field()), per_instance, &[])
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
        // Details that change known ones wait for the line's first value, which may turn out to be
        // of a late scrape or of one in the backlog.
        if self.scrape.time == Timestamp(0) && self.lines.is_empty() {
            self.derived.add_details(&line.details);
        }
        let line = CardLine {
            series: input,
            output,
            second_output,
            partition: partition.map(|position| position as u8),
            holder,
            conversion: Conversion::of(mapping),
            has_new_details: self.derived.is_changed_by(&line.details),
            has_ended: false,
            last_time: Timestamp(0),
        };
        Some(push(&mut self.lines, line))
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
    Some(push(items, new()))
}

/// Adds an item, and returns its position. The vector grows by a quarter, since a fleet has many
/// cards and doubling would waste much memory.
fn push<T>(items: &mut Vec<T>, item: T) -> usize {
    if items.len() == items.capacity() {
        items.reserve_exact(items.len() / 4 + 1);
    }
    items.push(item);
    items.len() - 1
}
