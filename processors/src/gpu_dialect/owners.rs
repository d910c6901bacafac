//! A card's holders, from its `gpu_allocation_ratio`, to be put back on its other series.

use gpupipe_gpu::catalogue::{Field, Fold};
use gpupipe_gpu::holder::{DEVICE_LABELS, SHARING_LABEL, Sharing};
use gpupipe_model::store::{SeriesId, SeriesView};
use gpupipe_model::time::LOOKBACK;
use gpupipe_model::{Labels, Point, Timestamp};

const MAX_HOLDERS: usize = 1024;

/// Which series get a holder's labels.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Join {
    None,
    /// With several holders, a figure that adds up is given once and has none.
    KeepingSums,
    /// Each has a copy of every figure.
    Repeating,
}

struct Holder {
    series: SeriesId,
    instance: String,
    labels: Labels,
    since: Timestamp,
    /// Its marker's time, or when a query would drop it.
    until: Timestamp,
}

#[derive(Default)]
pub(super) struct Owners(Vec<Holder>);

impl Owners {
    pub(super) fn observe(&mut self, point: Point<'_>, allocation: SeriesView<'_>) {
        let until = if point.is_stale() { point.time } else { point.time + LOOKBACK };
        let has_room = self.0.len() < MAX_HOLDERS;
        match self.0.iter_mut().rfind(|holder| holder.series == point.series) {
            Some(holder) if point.time <= holder.until => holder.until = until,
            _ if point.is_stale() || !has_room => {}
            _ if allocation.label(SHARING_LABEL) == Sharing::Unknown.word() => {}
            _ => {
                // The last holder's marker may never come.
                let sharing = allocation.label(SHARING_LABEL);
                if [Sharing::Exclusive, Sharing::Mig].iter().any(|alone| alone.word() == sharing) {
                    let rivals = self
                        .0
                        .iter_mut()
                        .filter(|own| own.instance == allocation.label("gpu_instance"));
                    let older = rivals.filter(|own| own.until < point.time + LOOKBACK);
                    older.for_each(|own| own.until = own.until.min(point.time));
                }
                let own = allocation
                    .attrs
                    .pairs()
                    .filter(|(key, _)| !DEVICE_LABELS.contains(key) && *key != SHARING_LABEL);
                self.0.push(Holder {
                    series: point.series,
                    instance: allocation.label("gpu_instance").into(),
                    labels: Labels::from_pairs(own),
                    since: point.time,
                    until,
                });
            }
        }
    }

    /// The holders of the card itself, or of one instance, at `time`.
    fn at<'a>(&'a self, instance: &'a str, time: Timestamp) -> impl Iterator<Item = &'a Holder> {
        let holds = move |holder: &&Holder| {
            holder.instance == instance && (holder.since..holder.until).contains(&time)
        };
        self.0.iter().filter(holds)
    }

    /// It changes when they do.
    pub(super) fn signature(&self, instance: &str, time: Timestamp) -> u64 {
        let hasher = ahash::RandomState::with_seeds(1, 2, 3, 4);
        self.at(instance, time)
            .fold(0, |sum, holder| sum.wrapping_add(hasher.hash_one(holder.series)))
    }

    /// The labels of the holders that each get a copy of a figure.
    pub(super) fn labels<'a>(
        &'a self,
        instance: &'a str,
        time: Timestamp,
        field: Option<Field>,
        join: Join,
    ) -> Vec<&'a Labels> {
        let mut all: Vec<&Labels> = Vec::new();
        for holder in self.at(instance, time) {
            // One whose `sharing` has just changed can be there twice.
            all.extend((!all.contains(&&holder.labels)).then_some(&holder.labels));
        }
        let adds_up = field.is_none_or(|field| field.row().fold == Fold::Sum);
        if all.len() > 1 && adds_up && join == Join::KeepingSums { Vec::new() } else { all }
    }

    /// Forgets those that no sample will be early enough for.
    pub(super) fn prune(&mut self, newest: Timestamp) {
        self.0.retain(|holder| newest.since(holder.until) < LOOKBACK);
    }

    pub(super) fn holds(&self, keep: &mut dyn FnMut(SeriesId)) {
        self.0.iter().for_each(|holder| keep(holder.series));
    }
}
