//! Tracks a card's holders from its `gpu_allocation_ratio` series, so that their labels can be added
//! to the card's other series.

use gpupipe_gpu::catalogue::{Field, Fold};
use gpupipe_gpu::holder::{DEVICE_LABELS, SHARING_LABEL, Sharing};
use gpupipe_model::store::{SeriesId, SeriesView};
use gpupipe_model::time::LOOKBACK;
use gpupipe_model::{Labels, Point, Timestamp};

/// The most holders, past and present, that are remembered for one card.
const MAX_HOLDERS: usize = 1024;

/// Which of a device's series get the labels of the device's holders.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Join {
    /// No series gets a holder's labels.
    None,
    /// Each holder gets a copy of each series. But when a device has several holders, a metric that
    /// adds up, such as power, stays one series without holder labels.
    KeepingSums,
    /// Each holder gets a copy of every series.
    Repeating,
}

/// A period during which a pod or a job holds a card, or one of the card's instances.
struct Holder {
    /// The holder's `gpu_allocation_ratio` series.
    series: SeriesId,
    /// The id of the instance that is held. Empty if the whole card is held.
    instance: String,
    labels: Labels,
    since: Timestamp,
    /// When the allocation ends: at its stale marker, or else when a query would stop returning its
    /// last sample.
    until: Timestamp,
}

/// The present and recent holders of one card.
#[derive(Default)]
pub(super) struct Holders(Vec<Holder>);

impl Holders {
    /// Begins, extends or ends a holder's period, from a point of the holder's `allocation` series.
    pub(super) fn observe(&mut self, point: Point<'_>, allocation: SeriesView<'_>) {
        let until = if point.is_stale() { point.time } else { point.time + LOOKBACK };
        if let Some(holder) = self.0.iter_mut().rfind(|holder| holder.series == point.series)
            && point.time <= holder.until
        {
            holder.until = until;
            return;
        }
        let sharing = allocation.label(SHARING_LABEL);
        if point.is_stale()
            || self.0.len() >= MAX_HOLDERS
            || sharing == Sharing::Unknown.label_value()
        {
            return;
        }
        let instance = allocation.label("gpu_instance");
        // A holder that has the device to itself ends the periods of the device's earlier holders,
        // because their stale markers may never come.
        if sharing == Sharing::Exclusive.label_value() || sharing == Sharing::Mig.label_value() {
            for earlier in &mut self.0 {
                if earlier.instance == instance && earlier.until < until {
                    earlier.until = earlier.until.min(point.time);
                }
            }
        }
        let labels = allocation
            .attrs
            .pairs()
            .filter(|(key, _)| !DEVICE_LABELS.contains(key) && *key != SHARING_LABEL);
        self.0.push(Holder {
            series: point.series,
            instance: instance.into(),
            labels: Labels::from_pairs(labels),
            since: point.time,
            until,
        });
    }

    /// The holders of an instance at `time`. An empty `instance` means the whole card.
    fn at<'a>(&'a self, instance: &'a str, time: Timestamp) -> impl Iterator<Item = &'a Holder> {
        self.0.iter().filter(move |holder| {
            holder.instance == instance && (holder.since..holder.until).contains(&time)
        })
    }

    /// A hash of the set of an instance's holders at `time`, for noticing that the set has changed.
    pub(super) fn hash_at(&self, instance: &str, time: Timestamp) -> u64 {
        let hasher = ahash::RandomState::with_seeds(1, 2, 3, 4);
        self.at(instance, time)
            .fold(0, |sum, holder| sum.wrapping_add(hasher.hash_one(holder.series)))
    }

    /// The labels of each holder that gets a copy of an instance's series for `field`.
    pub(super) fn labels<'a>(
        &'a self,
        instance: &'a str,
        time: Timestamp,
        field: Option<Field>,
        join: Join,
    ) -> Vec<&'a Labels> {
        let mut distinct: Vec<&Labels> = Vec::new();
        for holder in self.at(instance, time) {
            // A holder whose `sharing` label has just changed can have two allocation series.
            if !distinct.contains(&&holder.labels) {
                distinct.push(&holder.labels);
            }
        }
        let adds_up = field.is_none_or(|field| field.row().fold == Fold::Sum);
        if distinct.len() > 1 && adds_up && join == Join::KeepingSums {
            return Vec::new();
        }
        distinct
    }

    /// Forgets the holders that ended so long before the card's `newest` sample that no late sample
    /// will need them.
    pub(super) fn prune(&mut self, newest: Timestamp) {
        self.0.retain(|holder| newest.since(holder.until) < LOOKBACK);
    }

    /// Calls `keep` with each holder's allocation series, so that the store does not evict it.
    pub(super) fn holds(&self, keep: &mut dyn FnMut(SeriesId)) {
        for holder in &self.0 {
            keep(holder.series);
        }
    }
}
