//! Fits the budget's state to a changed config.
//!
//! Slots are charged again at once, and those that no longer fit are [displaced](Pool::Displaced).
//! Folds are [retired](super::folds::FoldSet::is_retired) and their members marked for review. Each
//! such series is then [moved](super::moves) at its next sample, which brings its labels.

use std::sync::Arc;

use gpupipe_model::Timestamp;
use gpupipe_model::store::Store;

use super::config::Config;
use super::slot::Charge;
use super::state::State;
use super::tenant::Pool;

impl State {
    /// Goes on under `config`, in place of `old`.
    pub(super) fn reconfigure(
        &mut self,
        old: &Config,
        config: &Arc<Config>,
        store: &Store,
        now: Timestamp,
    ) {
        let has_same_rules = old.has_same_rules(config);
        let has_same_tenants = old.tenant_label == config.tenant_label;
        self.set_config(config);
        self.retire_folds(|tenant| {
            !has_same_rules || old.limit_of(tenant) != config.limit_of(tenant)
        });
        self.recently_ended.mark_for_review();
        if !has_same_tenants {
            self.folds.rekey(store);
            self.upstream_folds.clear();
        }

        // All room is freed before any is charged again, so that the earliest slots keep theirs.
        for delayed in std::mem::take(&mut self.delayed_refunds) {
            self.quotas.refund_charge(delayed.charge);
        }
        let imported = self.imported_slots.values().filter_map(|slot| slot.charge);
        for charge in self.slots.iter().map(|(_, slot)| slot.charge).chain(imported) {
            self.quotas.refund_charge(charge);
        }
        for (_, slot) in self.slots.iter_mut() {
            let view = store.view(slot.series);
            if !has_same_tenants {
                slot.charge.tenant = self.quotas.find_or_add_tenant(config.tenant_of(&view), now);
                if let Some(key) = self.folds.upstream_fold_key(&view) {
                    self.upstream_folds.insert(key, slot.identity);
                }
            }
            let is_reserved = matches!(slot.charge.pool, Pool::Health | Pool::Alarm);
            if is_reserved && !has_same_rules && !config.protects(&view) {
                slot.charge.pool = Pool::Regular;
            }
            if !self.quotas.charge_again(slot.charge) {
                slot.charge.pool = Pool::Displaced;
                let Charge { tenant, pool, cost } = slot.charge;
                self.quotas.charge(tenant, pool, cost.into());
            }
        }
        for slot in self.imported_slots.values_mut() {
            slot.charge =
                slot.charge.filter(|&charge| has_same_tenants && self.quotas.charge_again(charge));
        }
    }

    /// Retires the folds of the tenants whose names `is_changed` accepts, and marks their members for
    /// review.
    pub(super) fn retire_folds(&mut self, is_changed: impl Fn(&str) -> bool) {
        let sets: Vec<_> = self.folds.sets.iter().map(|(index, set)| (index, set.tenant)).collect();
        for (index, tenant) in sets {
            if is_changed(&self.quotas.tenants[tenant as usize].name) {
                self.folds.retire(index as u32, &mut self.quotas);
            }
        }
        for (_, member) in self.members.all.iter_mut() {
            if !member.flags.needs_review && self.folds.is_retired(member.fold) {
                member.flags.needs_review = true;
                self.histograms.remove_folded(member.histogram, false);
                self.histograms.add_folded(member.histogram, true);
            }
        }
    }
}
