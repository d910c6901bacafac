//! Tests of what the `aggregate` processor keeps across a restart, with and without a checkpoint.

use gpupipe_model::{
    Histogram, Kind, Labels, Metric, PROMETHEUS_TYPE_KEY, Point, Stats, Temporality, Value,
};

use super::{Config, config, results};
use crate::testing::{FakeBackend, Harness, at};

#[test]
fn what_senders_kept_during_a_restart_is_not_late() {
    let config = config("w", "'sum'");
    let mut harness = Harness::new::<Config>(&config);
    harness.send(10, &[("w t=a node=1", 1.0), ("w t=a node=2", 10.0)]);
    harness.send(40, &[("w t=a node=1", 1.0), ("w t=a node=2", 10.0)]);
    assert_eq!(harness.restart::<Config>(&config, 50), [""; 0]);
    assert_eq!(harness.tick(135), [""; 0]);
    for time in [70, 100, 130] {
        harness.send_at(140, time, &[("w t=a node=1", 1.0), ("w t=a node=2", 10.0)]);
    }
    assert_eq!(results(harness.tick(145)), ["w:sum t=a @60 11", "w:sum t=a @120 11"]);
}

#[test]
fn a_rule_that_is_unchanged_goes_on_beside_a_new_one() {
    let old = "{ match = 'e_total', outputs = ['total', 'count'] }";
    let mut harness = Harness::new::<Config>(&format!(
        "rules = [{{ match = 'e_total', outputs = ['min'] }}, {old}]"
    ));
    harness.send(10, &[("e_total", 5.0)]);
    harness.restart::<Config>(
        &format!("rules = [{old}, {{ match = 'e_total', outputs = ['max'] }}]"),
        15,
    );
    harness.send(20, &[("e_total", 8.0)]);
    assert_eq!(
        results(harness.tick(70)),
        ["e_total:count @60 1", "e:sum_total @60 3", "e_total:max @60 8"]
    );
}

#[test]
fn a_checkpoint_is_not_used_for_another_window_or_after_hours() {
    for (next, now) in [("window = '30s'", 20), ("", 7220)] {
        let rules = "rules = [{ match = 'e_total', outputs = ['total'] }]";
        let mut harness = Harness::new::<Config>(rules);
        let mut out = FakeBackend::default();
        harness.send(10, &[("e_total", 5.0)]);
        harness.restart::<Config>(&format!("{next}\n{rules}"), 15);
        harness.send(now, &[("e_total", 1000.0)]);
        out.add(harness.tick(now + 50));
        assert_eq!(out.select("e:sum_total").next().unwrap().1[0].1, Some(0.0));
    }
}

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
    assert_eq!(out.history("e:sum_total"), "50@60 110@120 140@151 20@180 80@240");
}

#[test]
fn a_histogram_that_has_its_prometheus_name_is_known_again() {
    let config = config("h", "'histogram'");
    let mut harness = Harness::new::<Config>(&config);
    let mut out = FakeBackend::default();
    harness.tick(0);
    for (time, count) in [(10, 100), (20, 110)] {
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
        harness.restart::<Config>(&config, time + 1);
        out.add(harness.tick(time + 1));
    }
    out.add(harness.tick(70));
    assert_eq!(out.history("h:histogram_count"), "110@60");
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
    harness.restore(&include_bytes!("../../../../tests/samples/aggregate-v1")[5..], 80).unwrap();
    harness.checkpoint();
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
