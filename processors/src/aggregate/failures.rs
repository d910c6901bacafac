//! Remembers when targets and cards were down, which tells a failed scrape from a pod that has ended.

use std::hash::{Hash, Hasher};

use ahash::HashMap;
use gpupipe_gpu::cards::{cluster, machine, usable_uuid};
use gpupipe_gpu::catalogue::Field;
use gpupipe_model::Timestamp;
use gpupipe_model::store::SeriesView;
use serde::{Deserialize, Serialize};
use siphasher::sip::SipHasher13;

/// The most failures that are remembered of all targets and cards. Later ones are refused.
const MAX_FAILURES: usize = 1 << 20;

/// What can be down.
#[derive(Clone, Copy, Hash, PartialEq)]
pub(super) enum Subject {
    /// A scrape target, by `up`.
    Target,
    /// A machine's source of GPU readings, by `gpu_source_up`.
    Machine,
    /// A card, by `gpu_up`.
    Card,
}

impl Subject {
    /// What is down while the metric `name` is 0.
    pub(super) fn of_signal(name: &str) -> Option<Self> {
        match name {
            "up" => Some(Self::Target),
            _ if name == Field::SourceUp.row().name => Some(Self::Machine),
            _ if name == Field::Up.row().name => Some(Self::Card),
            _ => None,
        }
    }

    /// A hash of the labels by which a series names this subject.
    fn key(self, series: &SeriesView<'_>) -> u64 {
        let words = match (self, usable_uuid(*series)) {
            (Self::Target, _) => [
                series.first_label(&["job", "service.name"]),
                series.first_label(&["instance", "service.instance.id"]),
            ],
            (Self::Machine, _) => [machine(*series), ""],
            (Self::Card, Some(uuid)) => [uuid, ""],
            (Self::Card, None) => [machine(*series), series.label("gpu")],
        };
        let mut hasher = SipHasher13::new();
        (self, cluster(*series), words).hash(&mut hasher);
        hasher.finish()
    }
}

/// The recent times at which each subject was reported to be down.
#[derive(Default, Deserialize, Serialize)]
pub(super) struct Failures {
    /// The times in order, by [`Subject::key`].
    times: HashMap<u64, Vec<Timestamp>>,
    count: usize,
}

impl Failures {
    pub(super) fn is_empty(&self) -> bool {
        self.count == 0
    }

    /// Records that the series `signal` was 0 at `time`. Returns false if there is no room.
    pub(super) fn record(
        &mut self,
        subject: Subject,
        signal: &SeriesView<'_>,
        time: Timestamp,
    ) -> bool {
        if self.count >= MAX_FAILURES {
            return false;
        }
        let times = self.times.entry(subject.key(signal)).or_default();
        if let Err(position) = times.binary_search(&time) {
            times.insert(position, time);
            self.count += 1;
        }
        true
    }

    /// Whether a series' target was down between two times, or if `is_reading`, its card or its
    /// machine's source of readings.
    pub(super) fn any_between(
        &self,
        series: &SeriesView<'_>,
        is_reading: bool,
        from: Timestamp,
        to: Timestamp,
    ) -> bool {
        let was_down = |subject: Subject| {
            let times = self.times.get(&subject.key(series)).map_or(&[][..], Vec::as_slice);
            times.get(times.partition_point(|&time| time <= from)).is_some_and(|&time| time <= to)
        };
        let names_card = || usable_uuid(*series).is_some() || !series.label("gpu").is_empty();
        was_down(Subject::Target)
            || is_reading && names_card() && (was_down(Subject::Card) || was_down(Subject::Machine))
    }

    pub(super) fn forget_before(&mut self, oldest: Timestamp) {
        self.times.retain(|_, times| {
            times.retain(|&time| time >= oldest);
            !times.is_empty()
        });
        self.count = self.times.values().map(Vec::len).sum();
    }
}
