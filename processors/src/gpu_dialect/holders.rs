//! Tracks a card's holders from its `gpu_allocation_ratio` series, so that their labels can be added
//! to the card's other series.

use gpupipe_gpu::catalogue::Fold;
use gpupipe_gpu::holder::{DEVICE_LABELS, OWNER_LABELS, SHARING_LABEL, Sharing};
use gpupipe_model::store::{SeriesId, SeriesView};
use gpupipe_model::time::LOOKBACK;
use gpupipe_model::{Labels, Point, Timestamp};
use serde::{Deserialize, Serialize};

use super::series::Input;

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
#[derive(Deserialize, Serialize)]
struct Holder {
    /// The holder's `gpu_allocation_ratio` series.
    series: SeriesId,
    /// The id of the instance that is held. Empty if the whole card is held.
    instance: String,
    labels: Labels,
    /// A number that no other period of the card has.
    serial: u32,
    /// The times of the allocation's first sample and its newest.
    since: Timestamp,
    newest: Timestamp,
    /// The latest time at which the period can end: that of its stale marker, or of the first sample
    /// of a holder that has replaced it.
    limit: Timestamp,
}

impl Holder {
    /// When the period ends. With no known end, that is when a query would stop returning the
    /// allocation's last sample.
    fn until(&self) -> Timestamp {
        self.limit.min(self.newest + LOOKBACK)
    }

    /// Whether `labels` name the same pod or job, as those of a second sender do.
    fn is_named_by(&self, labels: &Labels) -> bool {
        let is_name = |(key, _): &(&str, &str)| OWNER_LABELS.contains(key);
        let names = || labels.pairs().filter(is_name);
        names().next().is_some() && self.labels.pairs().filter(is_name).eq(names())
    }
}

/// The present and recent holders of one card.
#[derive(Default, Deserialize, Serialize)]
pub(super) struct Holders {
    periods: Vec<Holder>,
    next_serial: u32,
}

impl Holders {
    /// Begins, extends or ends a holder's period, from a point of the holder's `allocation` series.
    /// The points may be repeated, or come out of order.
    pub(super) fn observe(&mut self, point: Point<'_>, allocation: SeriesView<'_>) {
        let time = point.time;
        let mut own = self.periods.iter_mut().filter(|holder| holder.series == point.series);
        if let Some(holder) = own.rfind(|holder| (holder.since..=holder.until()).contains(&time)) {
            if !point.is_stale() {
                holder.newest = holder.newest.max(time);
            } else if time >= holder.newest {
                holder.limit = time;
            }
            return;
        }
        let sharing = allocation.label(SHARING_LABEL);
        if point.is_stale() || sharing == Sharing::Unknown.label_value() {
            return;
        }
        if self.periods.len() >= MAX_HOLDERS {
            self.prune(time);
            if self.periods.len() >= MAX_HOLDERS {
                return;
            }
        }
        let labels = allocation
            .attrs
            .pairs()
            .filter(|(key, _)| !DEVICE_LABELS.contains(key) && *key != SHARING_LABEL);
        let mut new = Holder {
            series: point.series,
            instance: allocation.label("gpu_instance").into(),
            labels: Labels::from_pairs(labels),
            serial: self.next_serial,
            since: time,
            newest: time,
            limit: Timestamp(u64::MAX),
        };
        self.next_serial = self.next_serial.wrapping_add(1);
        let is_alone =
            [Sharing::Exclusive, Sharing::Mig].map(Sharing::label_value).contains(&sharing);
        for other in self.periods.iter_mut().filter(|other| other.instance == new.instance) {
            // A holder that has the device to itself ends the periods of earlier holders, because
            // their stale markers may never come. A late period ends where the next begins.
            let is_rival = is_alone && !other.is_named_by(&new.labels);
            if is_rival && other.newest < time && time < other.until() {
                other.limit = time;
            } else if (is_rival || other.series == new.series) && time < other.since {
                new.limit = new.limit.min(other.since);
            }
        }
        self.periods.push(new);
    }

    /// The holders of an instance at `time`. An empty `instance` means the whole card.
    fn at<'a>(&'a self, instance: &'a str, time: Timestamp) -> impl Iterator<Item = &'a Holder> {
        self.periods.iter().filter(move |holder| {
            holder.instance == instance && (holder.since..holder.until()).contains(&time)
        })
    }

    /// A hash of the set of an instance's holders at `time`, for noticing that the set has changed.
    pub(super) fn hash_at(&self, instance: &str, time: Timestamp) -> u64 {
        let mix = |holder: &Holder| {
            let spread = (u64::from(holder.serial) + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
            (spread ^ spread >> 29).wrapping_mul(0xbf58_476d_1ce4_e5b9)
        };
        self.at(instance, time).map(mix).fold(0, u64::wrapping_add)
    }

    /// The labels of each holder that gets a copy of an instance's `input` series.
    pub(super) fn labels<'a>(
        &'a self,
        instance: &'a str,
        time: Timestamp,
        input: Input<'_>,
        join: Join,
    ) -> Vec<&'a Labels> {
        // A holder has several allocation series if its labels have just changed, or if it has two
        // senders. The newest of those that share the most labels with the input is taken.
        let likeness = |holder: &Holder| {
            holder.labels.pairs().filter(|&(key, value)| input.series.label(key) == value).count()
        };
        let mut distinct: Vec<&Holder> = Vec::new();
        for holder in self.at(instance, time) {
            let is_same = |known: &&mut &Holder| {
                known.labels == holder.labels || known.is_named_by(&holder.labels)
            };
            match distinct.iter_mut().find(is_same) {
                Some(known) if likeness(holder) >= likeness(known) => *known = holder,
                Some(_) => {}
                None => distinct.push(holder),
            }
        }
        let adds_up = input.field.is_none_or(|field| field.row().fold == Fold::Sum);
        if distinct.len() > 1 && adds_up && join == Join::KeepingSums {
            return Vec::new();
        }
        distinct.into_iter().map(|holder| &holder.labels).collect()
    }

    /// Forgets the holders that ended so long before `time` that no late sample
    /// will need them.
    pub(super) fn prune(&mut self, time: Timestamp) {
        self.periods.retain(|holder| time.since(holder.until()) < LOOKBACK);
    }

    /// Calls `keep` with each holder's allocation series, so that the store does not evict it.
    pub(super) fn holds(&self, keep: &mut dyn FnMut(SeriesId)) {
        for holder in &self.periods {
            keep(holder.series);
        }
    }
}
