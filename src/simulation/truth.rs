//! Checks an undisturbed run against figures that are worked out from the fleet itself, so that a
//! comparison with that run means something.

use std::collections::BTreeSet;

use super::clock::{MINUTE, Millis, SECOND};
use super::fleet::{Content, Fleet, Reading, TENANTS, Target, WEB};
use super::oracle::{INTERVAL, horizon, is_close};
use super::results::{OVERFLOW, Results, Samples, increase, select, sum_at};

/// When every target has been scraped twice, whatever its skew.
const SETTLED: Millis = MINUTE;

struct Card<'a> {
    node: &'a Target,
    uuid: String,
    model: &'static str,
    history: &'a [Reading],
}

impl Card<'_> {
    /// The readings whose times are in the window that ends at `end`.
    fn window(&self, end: Millis) -> Vec<Reading> {
        let is_in = |&scrape: &usize| (end - MINUTE + 1..=end).contains(&self.node.time_of(scrape));
        (0..self.history.len()).filter(is_in).map(|scrape| self.history[scrape]).collect()
    }

    /// Integrates from `start` to `end`. `rate` is given the readings before and after each moment.
    fn integrate(&self, start: Millis, end: Millis, rate: impl Fn(Reading, Reading) -> f64) -> f64 {
        let mut sum = 0.0;
        for (scrape, pair) in self.history.windows(2).enumerate() {
            let overlap =
                self.node.time_of(scrape + 1).min(end) - self.node.time_of(scrape).max(start);
            sum += rate(pair[0], pair[1]) * overlap.max(0) as f64 / SECOND as f64;
        }
        sum
    }
}

struct Checker<'a> {
    results: &'a Results,
    cards: Vec<Card<'a>>,
    horizon: Millis,
    faults: Vec<String>,
}

/// Lists the results that differ from the truth.
pub(super) fn check(fleet: &Fleet, results: &Results) -> Vec<String> {
    let mut checker =
        Checker { results, cards: Vec::new(), horizon: horizon(fleet), faults: Vec::new() };
    for target in &fleet.targets {
        if let Content::Node { model, cards, .. } = &target.content {
            for (index, history) in cards.iter().enumerate() {
                checker.cards.push(Card { node: target, uuid: target.uuid(index), model, history });
            }
        }
    }
    checker.check_cards();
    checker.check_rollups();
    checker.check_usage();
    checker.check_folds(fleet);
    checker.faults
}

impl Checker<'_> {
    fn expect(&mut self, what: &str, actual: f64, truth: f64) {
        if !is_close(actual, truth) {
            self.faults.push(format!("{what} is {actual}, and the truth is {truth}"));
        }
    }

    fn check_cards(&mut self) {
        let mut checks = Vec::new();
        for Card { node, uuid, history, .. } in &self.cards {
            let power = select(self.results, "gpu_power_watts", &[("gpu_uuid", uuid)]);
            let mut has_xid = false;
            for (scrape, reading) in history.iter().enumerate() {
                let time = node.time_of(scrape);
                if time < self.horizon {
                    let what = format!("the power of {uuid} at {time}");
                    checks.push((what, sum_at(&power, time), reading.watts));
                    has_xid |= reading.has_xid;
                }
            }
            let labels = [("gpu_uuid", &**uuid), ("verdict", "critical_xid")];
            let verdicts = select(self.results, "gpu_verdict", &labels);
            let count = verdicts.iter().filter(|all| all.range(..self.horizon).count() > 0).count();
            checks.push((format!("the XID verdicts of {uuid}"), count as f64, has_xid.into()));
        }
        for (what, actual, truth) in checks {
            self.expect(&what, actual, truth);
        }
    }

    fn check_rollups(&mut self) {
        let models: BTreeSet<_> = self.cards.iter().map(|card| card.model).collect();
        for end in (SETTLED + MINUTE..self.horizon).step_by(MINUTE as usize) {
            for model in &models {
                let cards = self.cards.iter().filter(|card| card.model == *model);
                let windows: Vec<_> = cards.map(|card| card.window(end)).collect();
                let readings = || windows.iter().flatten();
                let mean_watts = |window: &Vec<Reading>| {
                    window.iter().map(|reading| reading.watts).sum::<f64>() / window.len() as f64
                };
                let select = |name| select(self.results, name, &[("model", model)]);
                for (name, truth) in [
                    ("gpu_up:count", windows.len() as f64),
                    ("gpu_power_watts:sum", windows.iter().map(mean_watts).sum()),
                    ("gpu_power_watts:max", readings().map(|card| card.watts).fold(0.0, f64::max)),
                ] {
                    let actual = sum_at(&select(name), end);
                    self.expect(&format!("{name} of {model} at {end}"), actual, truth);
                }
                let joules = increase(&select("gpu_energy_joules:sum_total"), end - MINUTE, end);
                let truth = readings().map(|reading| reading.joules_gained).sum();
                self.expect(&format!("the energy of {model} at {end}"), joules, truth);
            }
            let ratios = select(self.results, "gpupipe_aggregate_completeness_ratio", &[]);
            let mean = sum_at(&ratios, end) / ratios.len() as f64;
            self.expect(&format!("the completeness at {end}"), mean, 1.0);
        }
    }

    fn check_usage(&mut self) {
        let (start, end) = (SETTLED, self.horizon / INTERVAL * INTERVAL);
        let mut expect = |name, labels: &[_], rate: &dyn Fn(Reading, Reading) -> f64| {
            let actual = increase(&select(self.results, name, labels), start, end);
            let truth = self.cards.iter().map(|card| card.integrate(start, end, rate)).sum();
            self.expect(&format!("the increase of {name} {labels:?}"), actual, truth);
        };
        expect("gpu_usage_seconds_total", &[], &|_, _| 1.0);
        expect("gpu_usage_energy_joules_total", &[], &|_, after| after.watts);
        for tenant in TENANTS {
            let holds = |reading: Reading| reading.holder.is_some_and(|holder| holder.0 == tenant);
            for (state, is_busy) in [("busy", true), ("idle", false)] {
                let labels = [("namespace", tenant), ("state", state)];
                let share = |card: Reading, _| f64::from(holds(card) && card.is_busy == is_busy);
                expect("gpu_usage_seconds_total", &labels, &share);
            }
        }
    }

    fn check_folds(&mut self, fleet: &Fleet) {
        let Some(Content::Web { pods }) = fleet.targets.last().map(|web| &web.content) else {
            panic!("the fleet has no tenant over its budget");
        };
        let folds = select(self.results, "requests_total", &[(OVERFLOW, "true")]);
        self.expect("the number of folded counters", folds.len() as f64, 1.0);
        let counters = select(self.results, "requests_total", &[("namespace", WEB)]);
        let truth = pods.iter().flatten().map(|pod| pod.requests_gained).sum();
        self.expect(
            "the increase of requests_total",
            increase(&counters, -MINUTE, fleet.end),
            truth,
        );

        let gauges = select(self.results, "connections", &[("namespace", WEB)]);
        let last = |samples: &&Samples| *samples.range(..self.horizon).next_back()?.1;
        let truth = pods.iter().filter_map(|history| history.last()).map(|pod| pod.connections);
        self.expect("the sum of connections", gauges.iter().filter_map(last).sum(), truth.sum());
    }
}
