//! Finds in a card the figure, instance and holder that a line is about.

use gpupipe_gpu::catalogue::{Field, Scope};
use gpupipe_model::store::{SeriesId, Store};

use super::card::{Card, Holder, Partition, Target};
use super::figure::Figure;
use super::line::Line;
use super::owner::Owner;
use super::vocabulary::{Secondary, Sense, Vendor};

/// Of one card.
const MAX_FIGURES: usize = 4096;
const MAX_HOLDERS: usize = 1024;
const MAX_PARTITIONS: usize = 64;

impl Card {
    /// Finds or adds what a line is about, and the second figure that it gives.
    pub(super) fn place(
        &mut self,
        input: SeriesId,
        line: &Line,
        sense: &Sense,
        owner: Option<Owner>,
        store: &mut Store,
    ) -> Option<(Target, Option<(u16, Secondary)>)> {
        let partition = match &line.instance {
            None => None,
            Some(instance) => {
                let is_it = |known: &Partition| known.instance == *instance;
                let new = || Partition { instance: instance.clone(), presence: Default::default() };
                Some(find_or_add(&mut self.partitions, MAX_PARTITIONS, is_it, new)?)
            }
        };
        let mut figure = |field: Option<Field>, is_of_instance: bool, tags: &[(&str, String)]| {
            let instance = line.instance.as_ref().filter(|_| is_of_instance);
            let metric = field
                .map_or_else(|| store.view(input).metric.clone(), |field| field.row().metric());
            let tags = tags.iter().map(|(key, value)| (*key, value.as_str()));
            let labels = tags
                .chain(field.and_then(|field| field.row().label))
                .chain(instance.into_iter().flat_map(|own| own.labels()));
            let series = store.extend(self.anchor, metric, labels);
            let new =
                || Figure::new(series, field, instance.is_some(), sense.vendor == Vendor::Amd);
            let most = if store.has_room() { MAX_FIGURES } else { 0 };
            find_or_add(&mut self.figures, most, |known| known.series == series, new)
                .map(|at| at as u16)
        };
        let is_of_instance = sense.field.is_none_or(|field| field.row().scope == Scope::Device);
        let main = figure(sense.field, is_of_instance, &sense.tags)?;
        let secondary = match sense.secondary {
            // A whole card's activity has a line of its own.
            Some(Secondary::DieActivity) if partition.is_none() => None,
            Some(kind) => {
                let is_of_instance = kind == Secondary::DieActivity;
                figure(Some(kind.field()), is_of_instance, &[]).map(|position| (position, kind))
            }
            None => None,
        };
        let holder = match owner.filter(|_| self.page.is_some()) {
            None => None,
            Some(owner) => {
                let labels = owner.labels.clone();
                let is_it =
                    |known: &Holder| known.partition == partition && known.owner.labels == labels;
                Some(find_or_add(&mut self.holders, MAX_HOLDERS, is_it, || {
                    Holder::new(owner, partition)
                })? as u16)
            }
        };
        Some((Target { figure: main, partition: partition.map(|at| at as u8), holder }, secondary))
    }
}

fn find_or_add<T>(
    items: &mut Vec<T>,
    most: usize,
    is_it: impl Fn(&T) -> bool,
    new: impl FnOnce() -> T,
) -> Option<usize> {
    items.iter().position(is_it).or_else(|| {
        (items.len() < most).then(|| {
            // A fleet has many cards, so doubling would waste much.
            if items.len() == items.capacity() {
                items.reserve_exact(items.len() / 4 + 1);
            }
            items.push(new());
            items.len() - 1
        })
    })
}
