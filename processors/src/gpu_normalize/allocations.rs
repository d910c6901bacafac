//! Computes a card's `gpu_allocation_*` series: each holder's share of the card, and its usage.

use gpupipe_gpu::catalogue::Field;
use gpupipe_gpu::holder::{SHARING_LABEL, Sharing};
use gpupipe_gpu::partition;
use gpupipe_model::Timestamp;
use gpupipe_model::store::{SeriesId, Store};
use gpupipe_model::time::LOOKBACK;
use smallvec::SmallVec;

use super::card::Card;
use super::derived::DerivedValues;
use super::holder::{AllocationSeries, Partition, USAGE_FIELDS};

impl Card {
    /// Adds the allocation series of each live holder to `values`.
    pub(super) fn add_allocations(&mut self, values: &mut DerivedValues, store: &mut Store) {
        if self.holders.iter().all(|holder| !holder.presence.is_live) {
            return;
        }
        let shares = self.partition_shares(store.view(self.up_series).label("model"));
        let is_partitioned = self.partitions.iter().any(|partition| partition.presence.is_live);
        for position in 0..self.holders.len() {
            let holder = &self.holders[position];
            let share = match holder.partition {
                Some(partition) => shares[partition],
                None if is_partitioned => 0.0,
                None => 1.0,
            };
            if !holder.presence.is_live || share == 0.0 {
                continue;
            }
            let sharers = self
                .holders
                .iter()
                .filter(|other| other.presence.is_live && other.partition == holder.partition)
                .count();
            let sharing = if holder.owner.is_shared || sharers > 1 {
                Sharing::TimeSliced
            } else if holder.partition.is_some() {
                Sharing::Mig
            } else {
                Sharing::Exclusive
            };
            let series = self.allocation_series(position, 0, Field::Allocation, sharing, store);
            values.push((series, share / sharers as f64));
            if sharing != Sharing::TimeSliced {
                continue;
            }
            for (index, fields) in USAGE_FIELDS.iter().enumerate() {
                if let Some(usage) = self.holders[position].usage[index]
                    && self.scrape.time.since(usage.time) <= LOOKBACK
                    && self.outputs[usage.output].has_usage_lines_at(usage.time)
                {
                    let series = self.allocation_series(
                        position,
                        index + 1,
                        fields.allocation,
                        sharing,
                        store,
                    );
                    values.push((series, usage.value));
                }
            }
        }
    }

    /// The fraction of the card that each partition takes. A partition that has gone takes 0.
    fn partition_shares(&self, model: &str) -> SmallVec<[f64; 8]> {
        let live_count = self.partitions.iter().filter(|other| other.presence.is_live).count();
        let share = |partition: &Partition| {
            if !partition.presence.is_live {
                return 0.0;
            }
            let profile = &partition.instance.profile;
            let siblings = self.partitions.iter().filter(|other| {
                other.instance.profile == *profile && other.presence.last_seen > Timestamp(0)
            });
            let ids = siblings.map(|sibling| sibling.instance.id.as_str());
            partition::share_among(model, profile, ids).unwrap_or(1.0 / live_count as f64)
        };
        let mut shares: SmallVec<[f64; 8]> = self.partitions.iter().map(share).collect();
        // The partitions' shares are scaled down if they add up to more than 1. That happens only
        // on a GPU model that has more compute slices than gpupipe knows of.
        let total: f64 = shares.iter().sum();
        if total > 1.001 {
            for share in &mut shares {
                *share /= total;
            }
        }
        shares
    }

    /// The series of one field for the holder at `position`. The holder caches the series in `slot`.
    fn allocation_series(
        &mut self,
        position: usize,
        slot: usize,
        field: Field,
        sharing: Sharing,
        store: &mut Store,
    ) -> SeriesId {
        let holder = &mut self.holders[position];
        let sharing = sharing.label_value();
        if let Some(cached) = holder.series[slot]
            && cached.sharing == sharing
        {
            return cached.series;
        }
        let instance =
            holder.partition.map(|partition| self.partitions[partition].instance.labels());
        let labels = holder.owner.labels.pairs().chain(instance.into_iter().flatten());
        let labels = labels.chain([(SHARING_LABEL, sharing)]);
        let series = store.extend(self.up_series, field.row().metric(), labels);
        holder.series[slot] = Some(AllocationSeries { sharing, series });
        series
    }
}
