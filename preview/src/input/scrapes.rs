//! Turns saved pages into the scrapes that a scraper would have made.
//!
//! Pages with no timestamps that come from different targets are given the same time. A target's
//! second page is its next scrape, in which each series that has left the page gets a stale marker.

use std::collections::BTreeMap;
use std::time::Duration;

use ahash::{HashMap, HashSet};
use gpupipe_model::store::{MetricId, SeriesId, Store};
use gpupipe_model::{Batch, Point, Timestamp};
use gpupipe_pipeline::engine::Snapshot;

use super::page::{Page, UNTIMED};
use super::progress::Progress;
use super::slice::Slice;
use crate::defaults::default_time;
use crate::label_roles;

/// An exporter that one or more of the pages came from.
#[derive(Default)]
struct Target {
    /// A made-up value for the `instance` label that a scraper would add.
    instance: String,
    last_page_time: Option<Timestamp>,
    /// The number of series on the target's last page.
    last_page_series: usize,
    /// The series of the target's last scrape, from which stale markers are made.
    snapshot: Snapshot,
    snapshot_time: Timestamp,
}

/// One metric of one card. Only one target is expected to report it.
#[derive(PartialEq, Eq, Hash)]
struct CardMetric {
    card: String,
    metric: MetricId,
}

/// Works out which target each page came from, since a saved page does not say.
#[derive(Default)]
struct Targets {
    all: Vec<Target>,
    /// The index of the target that last reported each metric of each card.
    by_card: HashMap<CardMetric, usize>,
    /// The index of the target that first reported each series.
    by_series: HashMap<SeriesId, usize>,
}

impl Targets {
    /// Returns the index of a page's target, which is added if it is new. A page belongs to a target
    /// that has reported the same metric of the same card. A page with no cards goes by its series.
    fn identify(&mut self, page: &Page, store: &Store) -> usize {
        let series = page.batch.series();
        let mut cards = HashSet::default();
        for &id in series {
            let card = label_roles::card(store.view(id));
            if !card.is_empty() {
                // A card is identified by its node too, since cards on different machines may share
                // a UUID. A node name that is really the name of an exporter's pod is ignored,
                // since it does not identify a machine.
                let node = label_roles::node(store.view(id));
                let node = if gpupipe_gpu::cards::is_exporter_pod(node) { "" } else { node };
                cards.insert(CardMetric {
                    card: format!("{card} {node}"),
                    metric: store.key(id).metric,
                });
            }
        }
        let known = if cards.is_empty() {
            self.target_with_most_of(series)
        } else {
            cards.iter().filter_map(|card| self.by_card.get(card).copied()).min()
        };
        let index = known.unwrap_or(self.all.len());
        if known.is_none() {
            let instance = format!("{}#{}", page.input_name, index + 1);
            self.all.push(Target { instance, ..Target::default() });
        }
        self.all[index].last_page_series = series.len();
        self.by_card.extend(cards.into_iter().map(|card| (card, index)));
        index
    }

    /// The target that has reported most of `series`, provided that the shared series are over half
    /// of either `series` or that target's last page.
    fn target_with_most_of(&self, series: &[SeriesId]) -> Option<usize> {
        let mut shared = BTreeMap::<usize, usize>::new();
        for &index in series.iter().filter_map(|id| self.by_series.get(id)) {
            *shared.entry(index).or_default() += 1;
        }
        let (index, count) = shared.into_iter().max_by_key(|&(_, count)| count)?;
        let smaller_page = series.len().min(self.all[index].last_page_series);
        (2 * count > smaller_page).then_some(index)
    }

    /// Adds an `instance` label to a series that another target has reported too, such as
    /// `go_goroutines`. A scraper would keep the two apart in the same way.
    fn disambiguate(&mut self, series: SeriesId, target: usize, store: &mut Store) -> SeriesId {
        let view = store.view(series);
        let first_target = *self.by_series.entry(series).or_insert(target);
        if first_target == target || !view.label("instance").is_empty() {
            return series;
        }
        store.extend(series, view.metric.clone(), [("instance", &*self.all[target].instance)])
    }
}

/// The median of a page's timestamps. `None` if none of its samples has a timestamp.
fn median_time(page: &Page) -> Option<Timestamp> {
    let mut times: Vec<_> =
        page.batch.iter().map(|point| point.time).filter(|&time| time != UNTIMED).collect();
    let middle = times.len().checked_sub(1)? / 2;
    let (_, median, _) = times.select_nth_unstable(middle);
    Some(*median)
}

/// All pages of the input, as scrapes.
pub(super) struct Scrapes {
    /// The scrapes' samples and stale markers, oldest first.
    pub slices: Vec<Slice>,
    /// How many distinct targets the pages came from.
    pub targets: usize,
}

/// Gives each page a target and a time. A target's pages with no timestamps are `interval` apart,
/// and begin when the rest of the input does, be that other pages or the recordings.
pub(super) fn from_pages(
    pages: Vec<Page>,
    recordings_start: Option<Timestamp>,
    interval: Duration,
    store: &mut Store,
    progress: &Progress,
) -> Scrapes {
    let mut pages: Vec<_> = pages.into_iter().map(|page| (median_time(&page), page)).collect();
    pages.sort_by_key(|(median, _)| *median);
    let medians = pages.iter().filter_map(|(median, _)| *median);
    let start = medians.chain(recordings_start).min().unwrap_or_else(default_time);

    let mut targets = Targets::default();
    let mut slices = Vec::new();
    let mut seen_samples = HashSet::default();
    for (median, page) in pages {
        let index = targets.identify(&page, store);
        let next_scrape = targets.all[index].last_page_time.map(|last| last + interval);
        let page_time = median.or(next_scrape).unwrap_or(start);
        let mut batch = Batch::default();
        batch.set_whole(true);
        for (point, &line) in page.batch.iter().zip(&page.line_numbers) {
            let series = targets.disambiguate(point.series, index, store);
            let time = if point.time == UNTIMED { page_time } else { point.time };
            if seen_samples.insert((series, time)) {
                batch.push(Point { series, time, ..point });
            } else {
                let cause = "it repeats a series, whose first value stands";
                progress.skip_line(&page.input_name, line, cause);
            }
        }

        let target = &mut targets.all[index];
        target.last_page_time = Some(page_time);
        let mut page_slices = Slice::split(batch);
        // A page whose samples span time is not one scrape, so it cannot show which series ended.
        if let [slice] = &mut page_slices[..]
            && page_time > target.snapshot_time
        {
            target.snapshot.advance(&mut slice.batch, page_time);
            target.snapshot_time = page_time;
        }
        slices.append(&mut page_slices);
    }
    slices.sort_by_key(|slice| slice.first);
    Scrapes { slices, targets: targets.all.len() }
}
