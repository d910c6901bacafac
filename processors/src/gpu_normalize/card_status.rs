//! Computes the derived series that describe a card's condition: `gpu_info`, `gpu_up`,
//! `gpu_profiling_up` and the XID counters.

use gpupipe_gpu::activity::SILENT_READINGS;
use gpupipe_gpu::catalogue::Field;
use gpupipe_gpu::xid;
use gpupipe_model::store::Store;
use gpupipe_model::time::MILLISECOND;
use gpupipe_model::{Batch, Point, Timestamp};

use super::card::Card;
use super::derived::DerivedValues;

impl Card {
    /// Emits the card's derived series for the scrape that has just closed. `is_native` says that a
    /// gpupipe serves the page, which then already has every derived series but the XID counters.
    pub(super) fn emit_derived(&mut self, is_native: bool, out: &mut Batch, store: &mut Store) {
        let time = self.scrape.time;
        let live_fields = || {
            let live = self.outputs.iter().filter(|output| output.is_live(time));
            live.filter_map(|output| output.field)
        };
        // Health metrics do not show that a GPU responds: a lost GPU's last XID stays on the page.
        let is_responding = live_fields().any(|field| !field.row().health);
        let is_on_page = self.scrape.has_lines() || live_fields().next().is_some();
        let is_profiled =
            self.silent_scrapes > 0 || live_fields().any(|field| field.row().is_profiling());
        self.derived.has_had_readings |= is_responding;

        let mut values = DerivedValues::new();
        if is_on_page {
            self.derived.gone_since = None;
            if !is_native {
                self.add_info(&mut values, store);
                if self.derived.has_had_readings {
                    values.push((self.up_series, f64::from(is_responding)));
                }
                if is_profiled {
                    self.add_profiling_up(&mut values, store);
                }
                self.add_allocations(&mut values, store);
            }
            self.add_xid_counters(&mut values, out, store);
        } else {
            self.derived.gone_since.get_or_insert(time);
        }
        self.derived.emit(time, &values, out);
    }

    /// Emits `gpu_up` 0 for a card that has left its page. The card's XID counters go on, as they do
    /// in the GPU receivers, because they say why the card was lost.
    pub(super) fn emit_lost(&mut self, time: Timestamp, out: &mut Batch) {
        let mut values = DerivedValues::new();
        values.push((self.up_series, 0.0));
        for counter in self.xids.counters.values() {
            if let Some(series) = counter.series {
                values.push((series, counter.count()));
            }
        }
        self.derived.emit(time, &values, out);
    }

    fn add_info(&mut self, values: &mut DerivedValues, store: &mut Store) {
        let series = self.derived.info_series.get_or_insert_with(|| {
            store.extend(self.up_series, Field::Info.row().metric(), self.derived.details.pairs())
        });
        values.push((*series, 1.0));
    }

    fn add_profiling_up(&mut self, values: &mut DerivedValues, store: &mut Store) {
        let is_silent = self.silent_scrapes >= SILENT_READINGS;
        let (cached, reason) = if is_silent {
            (&mut self.derived.profiling_silent_series, "silent")
        } else {
            (&mut self.derived.profiling_up_series, "")
        };
        let series = cached.get_or_insert_with(|| {
            store.extend(self.up_series, Field::ProfilingUp.row().metric(), [("reason", reason)])
        });
        values.push((*series, f64::from(!is_silent)));
    }

    /// Adds the card's XID counters to `values`. A new counter first emits a 0, so that a query sees
    /// an increase. A code from the card's first scrape gets no such 0: the XID may be weeks old,
    /// and would raise its alert again at every restart.
    fn add_xid_counters(&mut self, values: &mut DerivedValues, out: &mut Batch, store: &mut Store) {
        let zero_time = (self.scrape.time - MILLISECOND).max(self.derived.time);
        for (&code, counter) in &mut self.xids.counters {
            let count = counter.count();
            let series = *counter.series.get_or_insert_with(|| {
                let labels = [
                    ("xid", &*code.to_string()),
                    ("severity", xid::describe(code.into()).severity.label_value()),
                ];
                let series = store.extend(self.up_series, Field::XidErrors.row().metric(), labels);
                if count > 0.0 && self.scrape.has_previous() {
                    out.push(Point::sample(series, zero_time, 0.0));
                }
                series
            });
            values.push((series, count));
        }
    }
}
