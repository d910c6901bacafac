//! Tests of what the budget keeps across a crash, a restart or an upgrade.

use gpupipe_model::store::Store;
use proptest::prelude::*;

use super::short;
use crate::budget::Config;
use crate::testing::{FakeBackend, Harness, STALE};

const CONFIGS: [&str; 6] = [
    "max_series = 12\nfold_reserve = 0.5\nfold_interval = '10s'\nshed = ['pod']",
    "max_series = 4\nhealth_reserve = 2\nfold_interval = '7s'\nexpire_after = '1m'",
    "max_series = 6\noverflow = 'drop'\nhealth_reserve = 1",
    "max_series = 9\noverflow = 'report'",
    "tenant_label = 't'\nmax_series_per_tenant = 9\nfold_reserve = 0.7\nshed = ['pod', 'gpu']",
    "tenant_label = 'gpu'\nmax_series = 30\nmax_new_per_hour = 9\nfolds = [{ match = 'w', as = 'max' }]",
];
const METRICS: [&str; 7] = [
    "w",
    "e_total",
    "h_bucket le=1",
    "h_count",
    "gpu_power_watts node=n",
    "gpu_energy_joules_total node=n",
    "gpu_xid_errors_total",
];

#[derive(Clone, Debug)]
enum Event {
    /// Samples of a metric, a pod, an age in seconds and a value. The value 0 is a stale marker.
    Request(Vec<(usize, u8, i64, u8)>),
    Tick,
    Pause(u64),
    Reload(usize),
    Suspend,
}

fn any_event() -> impl Strategy<Value = Event> {
    let age = prop_oneof![6 => Just(0), 1 => -20..90i64];
    let sample = (0..METRICS.len(), 0..6u8, age, 0..9u8);
    prop_oneof![
        8 => prop::collection::vec(sample, 1..25).prop_map(Event::Request),
        6 => Just(Event::Tick),
        1 => (1..900u64).prop_map(Event::Pause),
        1 => (0..CONFIGS.len()).prop_map(Event::Reload),
        1 => Just(Event::Suspend),
    ]
}

fn apply(harness: &mut Harness, event: &Event, now: i64) -> Vec<String> {
    match event {
        Event::Request(samples) => {
            let sample = |&(metric, pod, age, value): &(usize, u8, i64, u8)| {
                let labels =
                    format!("t={} gpu={} instance={} pod={pod}", pod % 2, pod % 3, pod / 3);
                let value = if value == 0 { STALE } else { f64::from(value) / 7.0 };
                (format!("{} {labels}", METRICS[metric]), now - age, value)
            };
            harness.submit(now, false, &samples.iter().map(sample).collect::<Vec<_>>())
        }
        Event::Tick => harness.tick(now),
        Event::Pause(seconds) => {
            harness.pause(*seconds);
            Vec::new()
        }
        Event::Reload(config) => harness.reload::<Config>(CONFIGS[*config], now),
        Event::Suspend => harness.suspend(now),
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: ProptestConfig::default().cases / 8, ..Default::default() })]

    #[test]
    fn neither_a_crash_nor_an_eviction_changes_any_output(
        config in 0..CONFIGS.len(),
        is_memory_short in any::<bool>(),
        history in prop::collection::vec((any_event(), 0..12i64, 0..6u8), 1..60),
    ) {
        let [mut calm, mut disturbed] = [(); 2].map(|()| Harness::new::<Config>(CONFIGS[config]));
        if is_memory_short {
            for harness in [&mut calm, &mut disturbed] {
                harness.store = Store::new(16 << 10);
            }
        }
        let mut folds = FakeBackend::default();
        let mut now = 0;
        for (event, seconds, disturbance) in history {
            now += if let Event::Pause(paused) = event { paused as i64 } else { seconds };
            let lines = apply(&mut calm, &event, now);
            prop_assert_eq!(&lines, &apply(&mut disturbed, &event, now));
            folds.add(lines.into_iter().filter(|line| line.contains("overflow")).collect());
            match disturbance {
                0 => disturbed.recover(),
                1 => disturbed.sweep(),
                _ => {}
            }
        }
        let lines = calm.flush(now);
        prop_assert_eq!(&lines, &disturbed.flush(now));
        folds.add(lines);
    }
}

#[test]
fn a_clean_stop_sends_the_increases_so_far_and_changes_no_later_point() {
    let mut harness = Harness::new::<Config>("max_series = 1\nfold_interval = '10s'");
    let mut out = FakeBackend::default();
    for time in [1, 3, 5, 7, 9, 11] {
        harness.send(time, &[("e_total pod=1", time as f64)]);
        if time == 5 {
            out.add(harness.suspend(6));
            harness.recover();
            assert_eq!(harness.metric("gpupipe_budget_series", "limit"), 1.0);
        }
    }
    out.add(harness.tick(11));
    assert_eq!(out.history("e_total"), "0@1 4@5 8@10");
}

const SAMPLE_CONFIG: &str = "tenant_label = 't'\nmax_series_per_tenant = 4\nfold_reserve = 0.75\n\
                             max_new_per_hour = 8\nshed = ['pod']\nfold_interval = '10s'";

/// The stored checkpoint was written at second 21. Pod 1 had the slot, the gauges of pods 2 and 3
/// were folded at 2 and 4, and the folded counter had gone from 100 to 105.
#[test]
fn a_checkpoint_of_version_1_opens() {
    for config in [SAMPLE_CONFIG, &SAMPLE_CONFIG.replace("= 8", "= 9")] {
        let mut harness = Harness::new::<Config>(config);
        harness.import(&include_bytes!("../../../../tests/samples/budget-v1")[5..], 22).unwrap();
        harness.recover();
        let samples = [("w t=a pod=2", 8.0), ("e_total t=a pod=2", 107.0), ("w t=a pod=1", 1.0)];
        assert_eq!(harness.send(23, &samples), ["w pod=1 t=a"]);
        assert_eq!(short(harness.flush(30)), ["e_total* t=a @30 7", "w* t=a @30 12"]);
        assert_eq!(harness.metric("gpupipe_budget_series", "health_reserve"), 1.0);
    }
}

/// The stored checkpoint was left by a process that was killed a few seconds before `NOW`. Pod 1
/// had the slot.
#[test]
fn an_interim_checkpoint_of_version_1_opens() {
    const NOW: i64 = -1_769_300;
    let mut harness = Harness::new::<Config>("max_series = 2\nfold_interval = '10s'");
    harness
        .import(&include_bytes!("../../../../tests/samples/budget-v1-interim")[5..], NOW)
        .unwrap();
    assert_eq!(harness.send(NOW + 1, &[("w pod=2", 2.0), ("w pod=1", 1.0)]), ["w pod=1"]);
    assert_eq!(short(harness.tick(NOW + 10)), [format!("w* @{} 2", NOW + 10)]);
}
