//! Compares what a backend stores with and without a budget, over generated input. The input has
//! floods, churn, failed scrapes, counter resets, repeats, disorder, both kinds of histogram, a
//! store that forgets series, and restarts.

use std::collections::BTreeSet;

use gpupipe_model::{Batch, Histogram, Kind, Point, Stats, Temporality, Value};
use proptest::prelude::*;

use crate::budget::Config;
use crate::testing::{FakeBackend, Harness, STALE, at};

/// The number of scrapes in a run. They are ten seconds apart.
const SCRAPES: i64 = 12;
const TENANTS: [&str; 3] = ["a", "b", "quiet"];
const GAUGE: &str = "w";
const COUNTER: &str = "e_total";
const CLASSIC_HISTOGRAM: [&str; 4] = ["h_bucket le=1", "h_bucket le=+Inf", "h_count", "h_sum"];
/// A bucket of the classic histogram that only the pods on GPU 2 have.
const EXTRA_BUCKET: &str = "h_bucket le=5";
/// An OTLP histogram, which is four series in Prometheus.
const OTLP_HISTOGRAM: &str = "o";
const DELTA: &str = "d";
/// The number of series that a tenant needs to have a total of every metric.
const SERIES_FOR_TOTALS: u32 = 12;

/// What happens to a pod in one scrape.
#[derive(Clone, Debug)]
struct Step {
    increase: u32,
    is_reset: bool,
    is_failed: bool,
}

#[derive(Clone, Debug)]
struct Pod {
    tenant: &'static str,
    gpu: u8,
    first_scrape: i64,
    /// One step for each scrape of the pod's life. The scrape after those ends the pod's series.
    steps: Vec<Step>,
}

impl Pod {
    /// The value of all of the pod's series, `age` scrapes after its first.
    fn value(&self, age: usize) -> f64 {
        let mut value = 1000;
        for step in self.steps.iter().take(age + 1) {
            if step.is_reset && step.increase < value {
                value = 0;
            }
            value += step.increase;
        }
        value.into()
    }
}

/// True in one of `n` cases.
fn one_in(n: u8) -> impl Strategy<Value = bool> {
    (0..n).prop_map(|number| number == 0)
}

fn any_pod() -> impl Strategy<Value = Pod> {
    let step = (1..20u32, 0..10u8).prop_map(|(increase, event)| Step {
        increase,
        is_reset: event == 0,
        is_failed: event == 1,
    });
    let steps = prop::collection::vec(step, 1..SCRAPES as usize);
    (0..2usize, 0..3u8, 0..SCRAPES - 2, steps).prop_map(|(tenant, gpu, first_scrape, steps)| Pod {
        tenant: TENANTS[tenant],
        gpu,
        first_scrape,
        steps,
    })
}

/// How one scrape reaches the budget, and what happens around it.
#[derive(Debug)]
struct Delivery {
    shuffle_seed: u64,
    /// The number of requests that the scrape's samples are split into.
    requests: usize,
    repeats_previous_scrape: bool,
    /// Whether the store forgets every series that it may, after each request.
    sweeps_store: bool,
    restarts: bool,
}

fn any_delivery() -> impl Strategy<Value = Delivery> {
    (any::<u64>(), 1..4usize, one_in(4), one_in(4), one_in(12)).prop_map(
        |(shuffle_seed, requests, repeats_previous_scrape, sweeps_store, restarts)| Delivery {
            shuffle_seed,
            requests,
            repeats_previous_scrape,
            sweeps_store,
            restarts,
        },
    )
}

struct Sample {
    series: String,
    time: i64,
    value: f64,
}

/// The samples and stale markers of all pods in the scrape with this number.
fn scrape(pods: &[Pod], number: i64) -> Vec<Sample> {
    let mut samples = Vec::new();
    for (index, pod) in pods.iter().enumerate() {
        let Ok(age) = usize::try_from(number - pod.first_scrape) else { continue };
        if age > pod.steps.len() {
            continue;
        }
        let has_ended = age == pod.steps.len();
        let has_failed = !has_ended && age > 0 && pod.steps[age].is_failed;
        let value = if has_ended || has_failed { STALE } else { pod.value(age) };

        let mut metrics = vec![GAUGE, COUNTER, DELTA];
        metrics.extend(CLASSIC_HISTOGRAM);
        if pod.gpu == 2 {
            metrics.push(EXTRA_BUCKET);
        }
        // A slot does not keep an OTLP histogram's buckets, from which a fold could go on after a
        // stale marker. So a failed scrape leaves this histogram out, and does not mark it stale.
        if !has_failed {
            metrics.push(OTLP_HISTOGRAM);
        }
        for metric in metrics {
            let series = format!("{metric} t={} gpu={} pod={index}", pod.tenant, pod.gpu);
            samples.push(Sample { series, time: number * 10 + 1, value });
        }
    }
    samples
}

fn to_batch(harness: &mut Harness, samples: &[Sample]) -> Batch {
    let mut batch = Batch::default();
    for &Sample { ref series, time, value } in samples {
        let (name, _) = series.split_once(' ').unwrap();
        if name == OTLP_HISTOGRAM {
            let series = harness.series_of(series, Kind::Histogram(Temporality::CUMULATIVE));
            let counts = [value as u64; 2];
            let stats =
                Stats { count: counts[0] * 2, sum: Some(counts[0] as f64), ..Stats::default() };
            let histogram = Value::Histogram(Histogram { stats, bounds: &[1.0], counts: &counts });
            batch.push(Point { value: histogram, ..Point::sample(series, at(time), value) });
        } else if name == DELTA {
            let kind = Kind::Sum { temporality: Temporality(1), monotonic: true };
            batch.push(Point::sample(harness.series_of(series, kind), at(time), value));
        } else {
            batch.push(Point::sample(harness.series(series), at(time), value));
        }
    }
    batch
}

/// Stores the points that are newer than their series' last point, and ignores the rest, as a
/// backend does.
fn store_newer(backend: &mut FakeBackend, lines: Vec<String>) {
    for line in lines {
        let (series, point) = line.rsplit_once(" @").unwrap();
        let time: f64 = point.split_once(' ').unwrap().0.parse().unwrap();
        if backend.0.get(series).is_none_or(|points| points.last().unwrap().0 < time) {
            backend.add(vec![line]);
        }
    }
}

/// The labels of the live series that match `selector`, leaving out the folds.
fn admitted_pods(backend: &FakeBackend, selector: &str) -> BTreeSet<String> {
    let mut pods = BTreeSet::new();
    for line in backend.live(selector, "t gpu pod otel_metric_overflow") {
        let (labels, _value) = line.rsplit_once(' ').unwrap();
        if !labels.ends_with("true") {
            pods.insert(labels.to_owned());
        }
    }
    pods
}

fn sum_of_deltas(backend: &FakeBackend) -> f64 {
    backend.select(DELTA).flat_map(|(_, points)| points).filter_map(|&(_, value)| value).sum()
}

proptest! {
    #![proptest_config(ProptestConfig { cases: ProptestConfig::default().cases / 4, ..Default::default() })]

    #[test]
    fn limits_hold_totals_stay_right_and_a_quiet_tenant_is_untouched(
        mut pods in prop::collection::vec(any_pod(), 1..25),
        (limit, reserve_percent) in prop_oneof![(60..120u32, 30..60u32), (120..140u32, 10..11u32)],
        is_total_tight in any::<bool>(),
        shed in prop::sample::select(vec!["[]", "['pod']", "['gpu', 'pod']"]),
        churn in prop::option::of(50..200u32),
        deliveries in prop::collection::vec(any_delivery(), SCRAPES as usize),
    ) {
        let steady = Step { increase: 3, is_reset: false, is_failed: false };
        pods.insert(0, Pod { tenant: "quiet", gpu: 0, first_scrape: 5, steps: vec![steady; 5] });
        let total = if is_total_tight { limit * 5 / 4 } else { limit * 3 };
        // Totals can be expected for all three tenants only if the share of `max_series` that is
        // kept for folds has room for them.
        let has_totals = total * reserve_percent >= 100 * 3 * SERIES_FOR_TOTALS;
        let config = format!(
            "tenant_label = 't'\nmax_series_per_tenant = {limit}\nmax_series = {total}\nshed = {shed}\n\
             fold_reserve = 0.{reserve_percent}\nfold_interval = '10s'\n{}",
            churn.map_or(String::new(), |churn| format!("max_new_per_hour = {churn}")),
        );
        let mut harness = Harness::new::<Config>(&config);
        let mut with_budget = FakeBackend::default();
        let mut without_budget = FakeBackend::default();
        let check_limits = |backend: &FakeBackend| {
            let live = backend.0.values().filter(|points| points.last().unwrap().1.is_some());
            assert!(live.count() <= total as usize);
            for tenant in TENANTS {
                let selector = format!("t={tenant}");
                assert!(backend.live(&selector, "t").len() <= limit as usize, "{tenant} is over");
                let ever = backend.select(&selector).count() as u32;
                assert!(churn.is_none_or(|churn| ever <= churn + SERIES_FOR_TOTALS), "{tenant} has had {ever}");
            }
        };

        for (number, delivery) in (0..).zip(deliveries) {
            let now = number * 10 + 1;
            let mut send = |samples: &[Sample], is_repeat: bool| {
                let input = to_batch(&mut harness, samples);
                let output = harness.process(now, input.iter());
                store_newer(&mut without_budget, harness.lines(&input));
                if is_repeat {
                    store_newer(&mut with_budget, harness.lines(&output));
                } else {
                    with_budget.add(harness.lines(&output));
                }
                check_limits(&with_budget);
                if delivery.sweeps_store {
                    harness.sweep();
                }
            };
            let mut samples = scrape(&pods, number);
            let hasher = ahash::RandomState::with_seeds(delivery.shuffle_seed, 1, 2, 3);
            samples.sort_by_key(|sample| hasher.hash_one(&sample.series));
            for request in samples.chunks(samples.len() / delivery.requests + 1) {
                send(request, false);
            }
            let repeated =
                if delivery.repeats_previous_scrape { scrape(&pods, number - 1) } else { Vec::new() };
            send(&repeated, true);

            if delivery.restarts {
                with_budget.add(harness.suspend(now + 1));
                harness.recover();
                with_budget.add(harness.tick(now + 2));
            }
            for line in harness.tick(now + 9) {
                with_budget.add(vec![line]);
                check_limits(&with_budget);
            }
            if has_totals {
                for tenant in TENANTS {
                    let selector = format!("{GAUGE} t={tenant}");
                    prop_assert_eq!(with_budget.sum(&selector), without_budget.sum(&selector), "scrape {}", number);
                }
                // A classic histogram is admitted whole or folded whole, so all of its series are
                // admitted for the same pods.
                for series in CLASSIC_HISTOGRAM {
                    prop_assert_eq!(admitted_pods(&with_budget, series), admitted_pods(&with_budget, "h_count"));
                }
            }
        }
        with_budget.add(harness.flush(SCRAPES * 10 + 5));
        if !has_totals {
            return Ok(());
        }

        prop_assert_eq!(sum_of_deltas(&with_budget), sum_of_deltas(&without_budget));
        for tenant in TENANTS {
            for counter in [COUNTER, "o_count", "o_sum", "o_bucket le=1"].iter().chain(&CLASSIC_HISTOGRAM) {
                let selector = format!("{counter} t={tenant}");
                prop_assert_eq!(with_budget.increase(&selector), without_budget.increase(&selector), "{}", selector);
            }
        }
        prop_assert!(is_total_tight || with_budget.select("t=quiet").eq(without_budget.select("t=quiet")));
    }
}
