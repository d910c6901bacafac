//! Fits the state of `gpu_dialect` to a new config.

use gpupipe_gpu::catalogue::Field;
use gpupipe_model::Batch;
use gpupipe_model::store::Store;
use gpupipe_model::time::MILLISECOND;

use super::holders::{Holders, Join};
use super::state::State;
use super::translator::Translator;

/// Makes every output series be worked out again by `translator`. Those that it changes end with their
/// next sample, and those that it has no counterpart for end in `out`.
pub(super) fn adapt(state: &mut State, translator: &Translator, out: &mut Batch, store: &Store) {
    state.plans.retain(|input, plan| {
        let series = store.view(input);
        let field = Field::of_series(&series.metric.name, |key| series.label(key));
        let is_covered = translator.dialect.covers(&series.metric.name, field);
        if !is_covered {
            plan.replace_outputs(Vec::new(), plan.newest + MILLISECOND, out);
        }
        plan.dependencies = None;
        is_covered
    });
    for card in state.cards.values_mut() {
        if let Some(info) = card.details_from {
            card.set_details(translator.dialect.details(store.view(info)));
        }
        if translator.join == Join::None {
            card.holders = Holders::default();
        }
        card.events.retain_mut(|events| {
            let is_counted = translator.formats.get(events.field).is_some();
            if is_counted {
                events.outdate()
            } else {
                events.end(out)
            }
            is_counted
        });
    }
}
