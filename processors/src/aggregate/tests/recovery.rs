//! Tests of what the `aggregate` processor keeps across a restart, with and without its state.

use gpupipe_model::{
    Histogram, Kind, Labels, Metric, PROMETHEUS_TYPE_KEY, Point, Stats, Temporality, Value,
};

use proptest::prelude::*;

use super::{Config, config, line, results};
use crate::testing::{FakeBackend, Harness, STALE, at};

#[test]
fn with_no_checkpoint_a_restart_is_a_reset_and_no_spike() {
    let config = config("e_total", "'total'");
    let mut out = FakeBackend::default();
    let mut harness = Harness::new::<Config>(&config);
    for second in (10..=240).step_by(10) {
        harness.send(second, &[("e_total t=a", 1e9 + second as f64)]);
        out.add(harness.tick(second));
        if second == 150 {
            out.add(harness.flush(second + 1));
            harness = Harness::new::<Config>(&config);
        }
    }
    out.add(harness.tick(250));
    assert_eq!(out.history("e:sum_total"), "0@10 50@60 110@120 140@151 0@160 20@180 80@240");
}

#[test]
fn a_histogram_that_has_its_prometheus_name_is_known_again() {
    let config = config("h", "'histogram'");
    let mut harness = Harness::new::<Config>(&config);
    let mut out = FakeBackend::default();
    harness.tick(0);
    for (time, count) in [(10, 100), (50, 110)] {
        let metadata = Labels::from_pairs([(PROMETHEUS_TYPE_KEY, "histogram")]);
        let kind = Kind::Histogram(Temporality::CUMULATIVE);
        let key = harness.store.plain_key(
            Metric { name: "h".into(), kind, metadata, ..Metric::default() },
            Labels::default(),
        );
        let value = Value::Histogram(Histogram {
            stats: Stats { count, ..Stats::default() },
            ..Histogram::default()
        });
        let point = Point {
            start: at(5),
            value,
            ..Point::sample(harness.store.series(key), at(time), 0.0)
        };
        harness.process(time, [point]);
        harness.recover();
        out.add(harness.tick(time + 1));
    }
    out.add(harness.tick(70));
    assert_eq!(out.history("h:histogram_count"), "0@10 110@60");
}

const SAMPLE_CONFIG: &str = "rules = [{ match = 'w', by = ['t'], outputs = ['sum', 'min', 'p50'] }, \
    { match = 'e_total', outputs = ['total'] }, { match = 'h', outputs = ['histogram'] }]";

/// Sends one scrape of the series that the stored checkpoint `aggregate-v1` was made from.
fn send_scrape(harness: &mut Harness, time: i64) {
    let count = time as u64 / 10;
    harness
        .send(time, &[("w t=a n=1", 1.0), ("w t=a n=2", time as f64), ("e_total", count as f64)]);
    let series = harness.series_of("h", Kind::Histogram(Temporality::CUMULATIVE));
    let stats = Stats { count: 3 * count, sum: Some(time as f64), ..Stats::default() };
    let value = Value::Histogram(Histogram { stats, bounds: &[1.0], counts: &[count, 2 * count] });
    harness.process(time, [Point { value, ..Point::sample(series, at(time), 0.0) }]);
}

/// The stored checkpoint was written at second 75, after scrapes at seconds 10, 40 and 70.
#[test]
fn a_checkpoint_of_version_1_opens() {
    let mut harness = Harness::new::<Config>(SAMPLE_CONFIG);
    harness.import(&include_bytes!("../../../../tests/samples/aggregate-v1")[5..], 80).unwrap();
    harness.recover();
    send_scrape(&mut harness, 100);
    let values = results(harness.tick(130)).into_iter().map(|line| line.replace(" @120", ""));
    assert_eq!(
        values.collect::<Vec<_>>(),
        [
            "w:sum t=a 86",
            "w:min t=a 1",
            "w:p50 t=a 1",
            "e:sum_total 9",
            "h:histogram_bucket le=1 9",
            "h:histogram_bucket le=inf 27",
            "h:histogram_count 27",
            "h:histogram_sum 90",
        ]
    );
}

#[test]
fn a_checkpoint_of_version_1_keeps_its_totals_under_another_window() {
    let mut harness = Harness::new::<Config>(&format!("window = '2m'\n{SAMPLE_CONFIG}"));
    harness.import(&include_bytes!("../../../../tests/samples/aggregate-v1")[5..], 7200).unwrap();
    assert_eq!(results(harness.tick(7200)), [""; 0]);
    send_scrape(&mut harness, 100);
    assert!(harness.flush(7201).contains(&"e:sum_total @120 9".into()));
}

/// The configs that a generated history reloads between.
const CONFIGS: [&str; 4] = [
    "window = '20s'\nmax_wait = '30s'\nrules = [{ match = '{t!=\"\"}', by = ['t'], outputs = ['sum', 'p50', 'total'] }]",
    "window = '7s'\ngrace = '1s'\nrules = [{ match = '{t!=\"\"}', by = ['t'], outputs = ['total', 'rate', 'last'] }]",
    "max_wait = '0s'\nrules = [{ match = 'gpu_power_watts', outputs = ['avg', 'count'] }, \
        { match = 'gpu_energy_joules_total', by = ['t'], outputs = ['total', 'max'] }]",
    "rules = [{ match = '{t=\"1\"}', by = ['t'], outputs = ['sum', 'total'] }, \
        { match = '{node=\"1\"}', by = ['node'], outputs = ['total'], name = 'node:{metric}' }]",
];

proptest! {
    #![proptest_config(ProptestConfig::with_cases(48))]

    /// Runs one random history twice, and recovers from a crash at random steps of the second run. A
    /// step has a kind, a number that picks its series, its sample's age, and a value.
    #[test]
    fn a_recovery_changes_no_output(
        steps in prop::collection::vec((0..40u8, 0..48usize, 0..30i64, 0.0..1e3f64, prop::bool::weighted(0.1)), 1..150),
    ) {
        let mut runs = [false, true].map(|crashes| (crashes, Harness::new::<Config>(CONFIGS[0])));
        let mut backend = FakeBackend::default();
        let mut now = 0;
        for (kind, pick, age, value, is_crash) in steps {
            now += match kind { 0 => age * 40, 1 => age * 4, _ => age % 3 };
            let name = ["gpu_power_watts", "gpu_energy_joules_total", "up"][pick % 3];
            let series = format!("{name} t={} node={} gpu=0 job={}", pick / 3 % 2, pick / 6 % 2, pick / 12);
            let value = match kind { 3..=5 => STALE, 6..=8 => 0.0, _ => value };
            let [plain, crashed] = runs.each_mut().map(|(crashes, harness)| {
                if *crashes && is_crash {
                    harness.recover();
                }
                let mut lines = Vec::new();
                match kind {
                    1 => harness.pause(age as u64 * 4),
                    2 => lines = harness.reload::<Config>(CONFIGS[pick % 4], now),
                    _ => _ = harness.submit(now, false, &[line(&series, now + 3 - age, value)]),
                }
                lines.extend(harness.tick(now));
                lines
            });
            prop_assert_eq!(&plain, &crashed);
            backend.add(plain);
        }
        let [plain, crashed] = runs.map(|(_, mut harness)| harness.flush(now + 1));
        prop_assert_eq!(&plain, &crashed);
        backend.add(plain);
    }
}
