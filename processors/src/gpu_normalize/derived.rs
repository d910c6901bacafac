//! The series that a page has no lines for, and that the GPU receivers would give: `gpu_info`,
//! `gpu_up`, `gpu_profiling_up`, the XID counters and the allocations.

use gpupipe_gpu::activity::SILENT_READINGS;
use gpupipe_gpu::catalogue::Field;
use gpupipe_gpu::holder::{SHARING_LABEL, Sharing};
use gpupipe_gpu::{partition, xid};
use gpupipe_model::store::{SeriesId, Store};
use gpupipe_model::time::{LOOKBACK, MILLISECOND};
use gpupipe_model::{Batch, Labels, Point, Timestamp};
use smallvec::SmallVec;

use super::card::{Card, Partition};
use super::figure::PARTS;
use super::line::Instance;

type Wanted = SmallVec<[(SeriesId, f64); 24]>;

#[derive(Default)]
pub(super) struct Derived {
    /// The labels of `gpu_info`.
    details: Labels,
    info: Option<SeriesId>,
    /// Without a reason, and as silent.
    profiling: [Option<SeriesId>; 2],
    has_had_readings: bool,
    /// When its lines left the page.
    pub gone: Option<Timestamp>,
    /// The last points, and their time.
    live: Vec<(SeriesId, f64)>,
    pub time: Timestamp,
}

impl Instance {
    pub(super) fn labels(&self) -> [(&str, &str); 2] {
        [("gpu_instance", &self.id), ("mig_profile", &self.profile)]
    }
}

impl Derived {
    pub(super) fn describe(&mut self, details: &Labels) {
        let merged = Labels::from_pairs(self.details.pairs().chain(details.pairs()));
        if merged != self.details {
            (self.details, self.info) = (merged, None);
        }
    }

    pub(super) fn address(&self) -> Option<&str> {
        self.details.get("pci_bus_id")
    }

    pub(super) fn is_live(&self) -> bool {
        !self.live.is_empty()
    }

    pub(super) fn series(&self) -> impl Iterator<Item = SeriesId> {
        let cached = self.profiling.into_iter().chain([self.info]).flatten();
        cached.chain(self.live.iter().map(|&(series, _)| series))
    }

    /// Makes `wanted` the live series, at `time`. If points have gone out for that, only a change
    /// does, just after them.
    pub(super) fn update(&mut self, time: Timestamp, wanted: &[(SeriesId, f64)], out: &mut Batch) {
        if time <= self.time && wanted == self.live {
            return;
        }
        self.time = time.max(self.time + MILLISECOND);
        let has_same_series = wanted.iter().map(|own| own.0).eq(self.live.iter().map(|own| own.0));
        if !has_same_series {
            let ended =
                self.live.iter().filter(|(old, _)| wanted.iter().all(|(new, _)| new != old));
            out.extend(ended.map(|&(series, _)| Point::stale(series, self.time)));
        }
        out.extend(wanted.iter().map(|&(series, value)| Point::sample(series, self.time, value)));
        wanted.clone_into(&mut self.live);
    }
}

impl Card {
    /// `is_native` if the page is a gpupipe's, and so has most of these already.
    pub(super) fn derive(&mut self, is_native: bool, out: &mut Batch, store: &mut Store) {
        let (time, anchor, mut wanted) = (self.round.time, self.anchor, Wanted::new());
        let known = || self.figures.iter().filter_map(|own| Some((own.field?, own)));
        // A lost GPU's last XID stays on the page.
        let answers = known().any(|(field, own)| !field.row().health && own.value(time).is_some());
        let is_there = self.round.has_lines() || known().any(|(_, own)| own.value(time).is_some());
        let is_profiled =
            known().any(|(field, own)| field.row().is_profiling() && own.value(time).is_some());
        let is_profiled = is_profiled || self.silent_rounds > 0;

        let derived = &mut self.derived;
        derived.has_had_readings |= answers;
        derived.gone = (!is_there).then(|| derived.gone.unwrap_or(time));
        if is_there && !is_native {
            let info = || store.extend(anchor, Field::Info.row().metric(), derived.details.pairs());
            wanted.push((*derived.info.get_or_insert_with(info), 1.0));
            wanted.extend(derived.has_had_readings.then_some((anchor, answers.into())));
            if is_profiled {
                let is_silent = self.silent_rounds >= SILENT_READINGS;
                let reason = [("reason", if is_silent { "silent" } else { "" })];
                let series = || store.extend(anchor, Field::ProfilingUp.row().metric(), reason);
                let series = *derived.profiling[usize::from(is_silent)].get_or_insert_with(series);
                wanted.push((series, (!is_silent).into()));
            }
            self.allocations(&mut wanted, store);
        }
        if is_there {
            self.xid_counters(&mut wanted, out, store);
        }
        self.derived.update(time, &wanted, out);
    }

    /// As the GPU receivers do, it keeps its XIDs, which say why it is lost.
    pub(super) fn show_as_lost(&mut self, time: Timestamp, out: &mut Batch) {
        let xids = self.xids.tallies.values().filter_map(|own| Some((own.series?, own.count())));
        let wanted: Wanted = [(self.anchor, 0.0)].into_iter().chain(xids).collect();
        self.derived.update(time, &wanted, out);
    }

    /// A code that the page had when it was first seen gets no leading 0: it may be weeks old, and
    /// would raise its alarm again at every restart.
    fn xid_counters(&mut self, wanted: &mut Wanted, out: &mut Batch, store: &mut Store) {
        let Derived { time: last, .. } = self.derived;
        let zero_time = (self.round.time - MILLISECOND).max(last);
        for (&code, tally) in &mut self.xids.tallies {
            let count = tally.count();
            let series = *tally.series.get_or_insert_with(|| {
                let labels = [
                    ("xid", &*code.to_string()),
                    ("severity", xid::describe(code.into()).severity.word()),
                ];
                let series = store.extend(self.anchor, Field::XidErrors.row().metric(), labels);
                out.extend(
                    (count > 0.0 && self.round.is_later())
                        .then(|| Point::sample(series, zero_time, 0.0)),
                );
                series
            });
            wanted.push((series, count));
        }
    }

    fn allocations(&mut self, wanted: &mut Wanted, store: &mut Store) {
        if self.holders.iter().all(|holder| !holder.presence.is_live) {
            return;
        }
        let (time, model) = (self.round.time, store.view(self.anchor).label("model"));
        let current = self.partitions.iter().filter(|own| own.presence.is_live).count();
        let size = |partition: &Partition| {
            if !partition.presence.is_live {
                return 0.0;
            }
            let profile = &partition.instance.profile;
            let siblings =
                self.partitions.iter().filter(|other| other.instance.profile == *profile);
            let ids = siblings.map(|sibling| sibling.instance.id.as_str());
            partition::share_among(model, profile, ids).unwrap_or(1.0 / current as f64)
        };
        let sizes: SmallVec<[f64; 8]> = self.partitions.iter().map(size).collect();
        // More than 1 only on a model with more slices than is known of it.
        let total = Some(sizes.iter().sum::<f64>()).filter(|&total| total > 1.001).unwrap_or(1.0);
        for at in 0..self.holders.len() {
            let place = self.holders[at].partition;
            let size = place.map_or(f64::from(current == 0), |place| sizes[place] / total);
            if !self.holders[at].presence.is_live || size == 0.0 {
                continue;
            }
            let rivals = self
                .holders
                .iter()
                .filter(|other| other.presence.is_live && other.partition == place)
                .count();
            let holder = &mut self.holders[at];
            let sharing = match place {
                _ if holder.owner.is_shared || rivals > 1 => Sharing::TimeSliced,
                Some(_) => Sharing::Mig,
                None => Sharing::Exclusive,
            };
            let part = |nth: usize| {
                let (figure, then, value) =
                    holder.parts[nth].filter(|_| sharing == Sharing::TimeSliced)?;
                (time.since(then) <= LOOKBACK && self.figures[figure].has_parts_at(then))
                    .then_some(value)
            };
            let values = [
                (Field::Allocation, Some(size / rivals as f64)),
                (PARTS[0].1, part(0)),
                (PARTS[1].1, part(1)),
            ];
            for ((field, value), cached) in values.into_iter().zip(&mut holder.series) {
                let Some(value) = value else { continue };
                let (_, series) = *cached.insert(
                    cached.filter(|(word, _)| *word == sharing.word()).unwrap_or_else(|| {
                        let instance = place
                            .into_iter()
                            .flat_map(|place| self.partitions[place].instance.labels());
                        let labels = holder
                            .owner
                            .labels
                            .pairs()
                            .chain(instance)
                            .chain([(SHARING_LABEL, sharing.word())]);
                        (sharing.word(), store.extend(self.anchor, field.row().metric(), labels))
                    }),
                );
                wanted.push((series, value));
            }
        }
    }
}
