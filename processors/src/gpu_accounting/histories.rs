//! A property test: accounting's counters for random histories of a small fleet must equal totals
//! that are computed directly from those histories.

use std::collections::BTreeMap;

use proptest::prelude::*;

use super::Config;
use crate::testing::{FakeBackend, Harness, STALE};

const MAX_GAP: i64 = 150;
const TENANTS: [&str; 3] = ["a", "b", "c"];
/// The MIG instances of a test card: each one's labels, and its number of compute slices.
const MIG: [(&str, f64); 3] = [
    (" gpu_instance=1 mig_profile=3g.40gb", 3.0),
    (" gpu_instance=5 mig_profile=2g.20gb", 2.0),
    (" gpu_instance=9 mig_profile=1g.10gb", 1.0),
];

/// A holder in the test, given as its tenant's index and its pod's number.
type Holder = (usize, u8);

/// What a card does from one of its samples to the next.
#[derive(Clone, Debug)]
struct Period {
    is_mig: bool,
    /// For each device: its SM activity if that is read, and its holders.
    devices: [(Option<f64>, Vec<Holder>); 3],
    is_owner_unknown: bool,
    watts: u32,
    /// The driver is reloaded at the start of this period, which resets the energy counter.
    resets: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Restart {
    No,
    Clean,
    /// The process crashes, and its last request is sent again.
    Crash,
}

#[derive(Clone, Debug)]
struct Step {
    seconds: i64,
    cards: [Period; 2],
    /// This step's samples are held back, and sent with the next step's.
    is_delayed: bool,
    restart: Restart,
    shuffle: u64,
}

fn period() -> impl Strategy<Value = Period> {
    let activity = prop::option::weighted(0.9, prop::sample::select(vec![0.0, 0.01, 0.5, 1.0]));
    let holders =
        prop::collection::btree_set((0..TENANTS.len(), 0..2u8), 0..4).prop_map(Vec::from_iter);
    let rare = || prop::bool::weighted(0.1);
    (
        prop::bool::weighted(0.3),
        prop::array::uniform3((activity, holders)),
        rare(),
        1..700u32,
        rare(),
    )
        .prop_map(|(is_mig, devices, is_owner_unknown, watts, resets)| Period {
            is_mig,
            devices,
            is_owner_unknown,
            watts,
            resets,
        })
}

fn step() -> impl Strategy<Value = Step> {
    let seconds = prop_oneof![8 => 1..40i64, 1 => MAX_GAP - 1..MAX_GAP + 2, 1 => 200..600i64];
    let restart =
        prop_oneof![16 => Just(Restart::No), 1 => Just(Restart::Clean), 1 => Just(Restart::Crash)];
    (seconds, prop::array::uniform2(period()), prop::bool::weighted(0.2), restart, any::<u64>())
        .prop_map(|(seconds, cards, is_delayed, restart, shuffle)| Step {
            seconds,
            cards,
            is_delayed,
            restart,
            shuffle,
        })
}

impl Period {
    /// Each device's labels, share of the card, activity and holders.
    fn layout(&self) -> impl Iterator<Item = (&'static str, f64, Option<f64>, &[Holder])> {
        let sizes = if self.is_mig { &MIG[..] } else { &[("", 7.0)] };
        sizes
            .iter()
            .zip(&self.devices)
            .map(|(&(labels, slices), (sm, holders))| (labels, slices / 7.0, *sm, &holders[..]))
    }

    fn series(&self, card: usize, joules: f64) -> Vec<(String, f64)> {
        let card_labels = format!("gpu_uuid=U{card} node=n model=H100");
        let mut series = vec![(format!("gpu_energy_joules_total {card_labels}"), joules)];
        for (labels, size, sm, holders) in self.layout() {
            series.extend(sm.map(|sm| (format!("gpu_sm_active_ratio {card_labels}{labels}"), sm)));
            if self.is_owner_unknown {
                series.push((
                    format!("gpu_allocation_ratio {card_labels}{labels} sharing=unknown"),
                    size,
                ));
                continue;
            }
            for (tenant, pod) in holders {
                let name = format!(
                    "gpu_allocation_ratio {card_labels}{labels} namespace={} pod={pod}",
                    TENANTS[*tenant]
                );
                series.push((name, size / holders.len() as f64));
            }
        }
        series
    }

    /// Adds the usage that is expected for `seconds` of this period to `truth`. Each key of `truth`
    /// is a tenant and a kind of usage, separated by a space.
    fn add_usage(&self, seconds: i64, truth: &mut BTreeMap<String, f64>) {
        let mut add = |tenant: &str, state: &str, share: f64| {
            *truth.entry(format!("{tenant} {state}")).or_default() += share * seconds as f64;
            *truth.entry(format!("{tenant} energy")).or_default() +=
                share * (seconds * i64::from(self.watts)) as f64;
        };
        if seconds > MAX_GAP {
            return add("", "unknown", 1.0);
        }
        let mut free = 1.0;
        for (_, size, sm, holders) in self.layout() {
            if self.is_owner_unknown {
                add("", "unknown", size);
            }
            for &(tenant, _) in holders.iter().filter(|_| !self.is_owner_unknown) {
                let state = sm.map_or("unknown", |sm| if sm < 0.05 { "idle" } else { "busy" });
                add(TENANTS[tenant], state, size / holders.len() as f64);
            }
            free -= if self.is_owner_unknown || !holders.is_empty() { size } else { 0.0 };
        }
        add("", "unallocated", free);
    }
}

/// The last value of each published counter. Each key is a tenant and a kind of usage, separated by
/// a space.
fn counted(out: &FakeBackend) -> BTreeMap<String, f64> {
    let mut totals = BTreeMap::new();
    for (series, points) in out.0.iter().filter(|(series, _)| !series.contains("signal=")) {
        let label = |key| series.split(' ').find_map(|word| word.strip_prefix(key));
        let name = format!(
            "{} {}",
            label("namespace=").unwrap_or(""),
            label("state=").unwrap_or("energy")
        );
        totals.insert(name, points.last().unwrap().1.unwrap());
    }
    totals
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 100, ..ProptestConfig::default() })]

    #[test]
    fn time_and_energy_add_up(steps in prop::collection::vec(step(), 2..25)) {
        let mut harness = Harness::new::<Config>("expire_after = '24h'");
        let mut out = FakeBackend::default();
        let mut truth = BTreeMap::new();
        let mut time = 0;
        let mut joules = [9e9, 8e9];
        let mut joules_drawn = 0.0;
        let mut live = Vec::<String>::new();
        let mut unsent = Vec::new();
        let mut last_sent = Vec::new();
        for (nth, step) in steps.iter().enumerate() {
            let is_last = nth + 1 == steps.len();
            let series: Vec<_> = (0..2).flat_map(|card| step.cards[card].series(card, joules[card])).collect();
            let before = std::mem::replace(&mut live, series.iter().map(|(name, _)| name.clone()).collect());
            for name in before {
                if !live.contains(&name) {
                    unsent.push((name, time, STALE));
                }
            }
            for (name, value) in series {
                unsent.push((name, time, value));
            }
            if !step.is_delayed || is_last {
                let hasher = ahash::RandomState::with_seeds(step.shuffle, 0, 0, 0);
                unsent.sort_by_key(|sample| hasher.hash_one(&sample.0));
                for request in unsent.chunks(5) {
                    harness.submit(time, false, request);
                }
                last_sent = std::mem::take(&mut unsent);
            }
            if is_last {
                break;
            }
            out.add(harness.tick(time));
            harness.sweep();
            if step.restart == Restart::Clean {
                out.add(harness.suspend(time));
            }
            if step.restart != Restart::No {
                harness.recover();
                harness.submit(time, false, &last_sent);
            }
            for (card, period) in step.cards.iter().enumerate() {
                period.add_usage(step.seconds, &mut truth);
                let used = (step.seconds * i64::from(period.watts)) as f64;
                // The test resets only an energy counter that is already large, because accounting
                // cannot tell the reset of a small one from an older reading.
                joules[card] = if period.resets && joules[card] > 1e6 { used } else { joules[card] + used };
                joules_drawn += used;
            }
            time += step.seconds;
        }
        out.add(harness.flush(time + 1));

        for (series, points) in &out.0 {
            prop_assert!(points.is_sorted_by_key(|point| point.1), "{series} falls: {points:?}");
        }
        let seconds = out.sum("gpu_usage_seconds_total");
        let energy = out.sum("gpu_usage_energy_joules_total");
        let is_near = |a: f64, b: f64| (a - b).abs() < 1e-3;
        prop_assert!(is_near(seconds, 2.0 * time as f64), "{seconds} s in {time} s");
        prop_assert!(is_near(energy, joules_drawn), "{energy} J for {joules_drawn} J");
        let counted = counted(&out);
        for name in truth.keys().chain(counted.keys()) {
            let [truth, counted] = [&truth, &counted].map(|totals| totals.get(name).copied().unwrap_or(0.0));
            prop_assert!(is_near(truth, counted), "{name}: {counted} for {truth}");
        }
    }
}
