//! The report's section on the size of the input.

use std::collections::BTreeSet;

use gpupipe_model::store::{SeriesView, Store};
use serde::Serialize;

use crate::input::Stream;
use crate::label_roles;
use crate::replay::Replay;
use crate::tracker::SeriesTracker;

/// How much input there was, and from how many nodes and cards.
#[derive(Serialize)]
pub(crate) struct InputSummary {
    pub pages: usize,
    pub recordings: usize,
    /// The number of nodes, which is at least 1.
    pub nodes: usize,
    pub cards: usize,
    pub samples: u64,
    /// The time from the first sample to the last.
    pub seconds: f64,
    pub skipped_lines: u64,
}

/// Counts the distinct names that `name_of` finds in the input. If GPU series have such names, only
/// theirs count, since other series may call the same machine by another name.
fn count_names(input: &SeriesTracker, store: &Store, name_of: fn(SeriesView<'_>) -> &str) -> usize {
    let mut of_gpu_series = BTreeSet::new();
    let mut of_other_series = BTreeSet::new();
    for series in input.iter(store) {
        let name = name_of(series.view);
        if name.is_empty() {
            continue;
        }
        if series.stats.gpu.is_some() {
            of_gpu_series.insert(name);
        } else {
            of_other_series.insert(name);
        }
    }
    if of_gpu_series.is_empty() { of_other_series.len() } else { of_gpu_series.len() }
}

impl InputSummary {
    pub(crate) fn of(stream: &Stream, replay: &Replay, skipped_lines: u64, store: &Store) -> Self {
        let mut nodes = count_names(&replay.before, store, label_roles::node);
        let cards = count_names(&replay.before, store, label_roles::card);
        // If the labels name no node or no card, count at least one node for each scrape target.
        // Counting by labels would miss the first target, which gets no `instance` label.
        if nodes == 0 || cards == 0 {
            nodes = nodes.max(stream.targets).max(1);
        }
        Self {
            pages: stream.pages,
            recordings: stream.recordings,
            nodes,
            cards,
            samples: replay.before.samples,
            seconds: replay.duration().as_secs_f64(),
            skipped_lines,
        }
    }
}
