//! Makes pages into the scrapes that they would have been.
//!
//! Pages of different targets are of one moment. A page of a target that has had one is its next
//! scrape, and what has left the page gets a stale marker.

use std::time::Duration;

use ahash::{HashMap, HashSet};
use gpupipe_model::store::{MetricId, SeriesId, Store};
use gpupipe_model::{Batch, Point, Timestamp};
use gpupipe_pipeline::engine::Snapshot;

use super::open::Progress;
use super::page::{Page, UNTIMED};
use super::slice::Slice;
use crate::defaults::default_time;
use crate::figure;

#[derive(Default)]
struct Target {
    /// What a scraper would call it.
    instance: String,
    /// The time of its last page.
    time: Option<Timestamp>,
    series: usize,
    snapshot: Snapshot,
    snapshot_time: Timestamp,
}

#[derive(Default)]
struct Targets {
    all: Vec<Target>,
    by_card: HashMap<(String, MetricId), usize>,
    by_series: HashMap<SeriesId, usize>,
}

impl Targets {
    /// The target that has given a figure of one of the page's cards. For a page with no cards, the
    /// one that has given most of its series.
    fn of(&mut self, page: &Page, store: &Store) -> usize {
        let series = page.batch.series();
        let card = |&own: &SeriesId| {
            let card = figure::card(store.view(own));
            (!card.is_empty()).then(|| (card.to_owned(), store.key(own).metric))
        };
        let cards: HashSet<_> = series.iter().filter_map(card).collect();
        let known = if cards.is_empty() {
            let mut shared = std::collections::BTreeMap::<usize, usize>::new();
            let owners = series.iter().filter_map(|own| self.by_series.get(own));
            owners.for_each(|&target| *shared.entry(target).or_default() += 1);
            let best = shared.into_iter().max_by_key(|&(_, count)| count);
            best.filter(|&(at, count)| 2 * count > series.len().min(self.all[at].series))
                .map(|best| best.0)
        } else {
            cards.iter().filter_map(|card| self.by_card.get(card).copied()).min()
        };
        let target = known.unwrap_or_else(|| {
            let instance = format!("{}#{}", page.name, self.all.len() + 1);
            self.all.push(Target { instance, ..Target::default() });
            self.all.len() - 1
        });
        self.all[target].series = series.len();
        self.by_card.extend(cards.into_iter().map(|card| (card, target)));
        target
    }

    /// Keeps a series such as `go_goroutines` apart from another target's, as a scraper would.
    fn own(&mut self, series: SeriesId, target: usize, store: &mut Store) -> SeriesId {
        let view = store.view(series);
        if *self.by_series.entry(series).or_insert(target) == target
            || !view.label("instance").is_empty()
        {
            return series;
        }
        store.extend(series, view.metric.clone(), [("instance", &*self.all[target].instance)])
    }
}

/// The middle one of a page's timestamps, if it has any.
fn own_time(page: &Page) -> Option<Timestamp> {
    let mut times: Vec<_> =
        page.batch.iter().map(|own| own.time).filter(|&own| own != UNTIMED).collect();
    let middle = times.len().checked_sub(1)? / 2;
    Some(*times.select_nth_unstable(middle).1)
}

/// The slices of all pages, oldest first, and the number of targets. Pages with no timestamps begin
/// with the rest of the input, at `start` if the recordings do.
pub(super) fn arrange(
    pages: Vec<Page>,
    start: Option<Timestamp>,
    interval: Duration,
    store: &mut Store,
    progress: &Progress,
) -> (Vec<Slice>, usize) {
    let mut pages: Vec<_> = pages.into_iter().map(|page| (own_time(&page), page)).collect();
    let start =
        pages.iter().filter_map(|(time, _)| *time).chain(start).min().unwrap_or_else(default_time);
    pages.sort_by_key(|(time, _)| *time);

    let (mut targets, mut slices) = (Targets::default(), Vec::new());
    let mut seen = HashSet::default();
    for (time, page) in pages {
        let at = targets.of(&page, store);
        let time = time.or(targets.all[at].time.map(|last| last + interval)).unwrap_or(start);
        targets.all[at].time = Some(time);
        let mut batch = Batch::default();
        batch.set_whole(true);
        for (point, &line) in page.batch.iter().zip(&page.lines) {
            let series = targets.own(point.series, at, store);
            let time = if point.time == UNTIMED { time } else { point.time };
            if seen.insert((series, time)) {
                batch.push(Point { series, time, ..point });
            } else {
                progress.skip(&page.name, line, "it repeats a series, whose first value stands");
            }
        }
        let (target, mut own) = (&mut targets.all[at], Slice::split(batch));
        // A page with a history is no scrape, and says nothing of what has ended.
        if let [slice] = &mut own[..]
            && time > target.snapshot_time
        {
            target.snapshot.advance(&mut slice.batch, time);
            target.snapshot_time = time;
        }
        slices.append(&mut own);
    }
    slices.sort_by_key(|slice| slice.first);
    (slices, targets.all.len())
}
