//! Generated streams, with a budget and with none: floods, churn, failed scrapes, resets, repeats,
//! disorder, histograms of both kinds, a store that forgets, and restarts.

use std::collections::BTreeSet;

use gpupipe_model::{Histogram, Kind, Point, Stats, Temporality, Value};
use proptest::prelude::*;

use crate::budget::Config;
use crate::testing::{Rig, STALE, Stored, at};

const ROUNDS: i64 = 12;
const TENANTS: [&str; 3] = ["a", "b", "quiet"];
/// A gauge, a counter, a classic histogram, an OTLP one of four series, a bucket that only some pods
/// have, and a delta.
const LINES: [&str; 9] = [
    "w",
    "e_total",
    "h_bucket le=1",
    "h_bucket le=+Inf",
    "h_count",
    "h_sum",
    "o",
    "h_bucket le=5",
    "d",
];
/// So many series does a tenant need for its totals.
const TOTALS: u32 = 12;

#[derive(Clone, Debug)]
struct Pod {
    tenant: usize,
    gpu: u8,
    born: i64,
    /// For each round of its life: its rise, and on 0 a reset, on 1 a failed scrape.
    steps: Vec<(u32, u8)>,
}

fn pod() -> impl Strategy<Value = Pod> {
    (
        0..2usize,
        0..3u8,
        0..ROUNDS - 2,
        prop::collection::vec((1..20u32, 0..10u8), 1..ROUNDS as usize),
    )
        .prop_map(|(tenant, gpu, born, steps)| Pod { tenant, gpu, born, steps })
}

/// A line of a pod, with its time and value.
type Sample = (String, i64, f64);

fn round(pods: &[Pod], round: i64) -> Vec<Sample> {
    let mut samples = Vec::new();
    for (nth, Pod { tenant, gpu, born, steps }) in pods.iter().enumerate() {
        let Some(age) = usize::try_from(round - born).ok().filter(|&age| age <= steps.len()) else {
            continue;
        };
        let count = steps.iter().take(age + 1).fold(1000, |sum, &(rise, event)| {
            if event == 0 && rise < sum { rise } else { sum + rise }
        });
        let is_up = steps.get(age).is_some_and(|&(_, event)| event != 1 || age == 0);
        // What an OTLP histogram gains across a marker is not kept, so it has no failed scrapes.
        let lines = LINES.iter().filter(|&&line| line != "o" || is_up || age == steps.len());
        let lines = lines.filter(|&&line| line != "h_bucket le=5" || *gpu == 2);
        samples.extend(lines.map(|line| {
            let series = format!("{line} t={} gpu={gpu} pod={nth}", TENANTS[*tenant]);
            (series, round * 10 + 1, if is_up { count.into() } else { STALE })
        }));
    }
    samples
}

/// Returns what went in, and what came out.
fn send(rig: &mut Rig, now: i64, samples: &[Sample]) -> [Vec<String>; 2] {
    let mut batch = gpupipe_model::Batch::default();
    for (series, time, value) in samples {
        if series.starts_with("o ") {
            let series = rig.series_of(series, Kind::Histogram(Temporality::CUMULATIVE));
            let counts = [*value as u64; 2];
            let stats =
                Stats { count: counts[0] * 2, sum: Some(counts[0] as f64), ..Stats::default() };
            let histogram = Value::Histogram(Histogram { stats, bounds: &[1.0], counts: &counts });
            batch.push(Point { value: histogram, ..Point::sample(series, at(*time), *value) });
        } else if series.starts_with("d ") {
            let kind = Kind::Sum { temporality: Temporality(1), monotonic: true };
            batch.push(Point::sample(rig.series_of(series, kind), at(*time), *value));
        } else {
            batch.push(Point::sample(rig.series(series), at(*time), *value));
        }
    }
    let out = rig.process(now, batch.iter());
    [rig.lines(&batch), rig.lines(&out)]
}

/// As a backend does, leaves out what is not newer than its series' last point.
fn store(backend: &mut Stored, lines: Vec<String>) {
    for line in lines {
        let (series, point) = line.rsplit_once(" @").unwrap();
        let time: f64 = point.split_once(' ').unwrap().0.parse().unwrap();
        if backend.0.get(series).is_none_or(|points| points.last().unwrap().0 < time) {
            backend.add(vec![line]);
        }
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: ProptestConfig::default().cases / 4, ..Default::default() })]

    /// `events` say, for each round: where its samples are cut into requests, and whether an earlier
    /// round comes again, the store forgets all that it may, and the process restarts.
    #[test]
    fn limits_hold_totals_stay_right_and_a_quiet_tenant_is_untouched(
        mut pods in prop::collection::vec(pod(), 1..25),
        (limit, reserve) in prop_oneof![(60..120u32, 30..60u32), (120..140u32, 10..11u32)],
        is_tight in any::<bool>(),
        shed in prop::sample::select(vec!["[]", "['pod']", "['gpu', 'pod']"]),
        churn in prop::option::of(50..200u32),
        events in prop::collection::vec((any::<u64>(), 1..4usize, 0..4u8, 0..4u8, 0..12u8), ROUNDS as usize),
    ) {
        pods.insert(0, Pod { tenant: 2, gpu: 0, born: 5, steps: vec![(3, 9); 5] });
        // When the overall limit binds, its reserve may be too small for every tenant's totals.
        let total = if is_tight { limit * 5 / 4 } else { limit * 3 };
        let has_totals = total * reserve >= 300 * TOTALS;
        let config = format!(
            "tenant_label = 't'\nmax_series_per_tenant = {limit}\nmax_series = {total}\nshed = {shed}\n\
             fold_reserve = 0.{reserve}\nfold_interval = '10s'\n{}",
            churn.map_or(String::new(), |churn| format!("max_new_per_hour = {churn}")),
        );
        let mut rig = Rig::new::<Config>(&config);
        let (mut with, mut without) = (Stored::default(), Stored::default());
        let check_limits = |with: &Stored| {
            assert!(with.0.values().filter(|points| points.last().unwrap().1.is_some()).count() <= total as usize);
            for tenant in TENANTS {
                let selector = format!("t={tenant}");
                assert!(with.live(&selector, "t").len() <= limit as usize, "{tenant} is over");
                let ever = with.select(&selector).count() as u32;
                assert!(churn.is_none_or(|churn| ever <= churn + TOTALS), "{tenant} has had {ever}");
            }
        };
        for (nth, (seed, requests, repeat, forget, restart)) in (0..).zip(events) {
            let (now, mut samples) = (nth * 10 + 1, round(&pods, nth));
            let hasher = ahash::RandomState::with_seeds(seed, 1, 2, 3);
            samples.sort_by_key(|sample| hasher.hash_one(&sample.0));
            let again = if repeat == 0 { round(&pods, nth - 1) } else { Vec::new() };
            let requests = samples.chunks(samples.len() / requests + 1).map(|own| (own, false));
            for (request, is_repeat) in requests.chain([(&again[..], true)]) {
                let [sent, passed] = send(&mut rig, now, request);
                store(&mut without, sent);
                if is_repeat { store(&mut with, passed) } else { with.add(passed) }
                check_limits(&with);
                if forget == 0 {
                    rig.sweep();
                }
            }
            if restart == 0 {
                with.add(rig.restart::<Config>(&config, now + 1));
                with.add(rig.tick(now + 2));
            }
            for line in rig.tick(now + 9) {
                with.add(vec![line]);
                check_limits(&with);
            }
            for tenant in TENANTS.iter().filter(|_| has_totals) {
                let selector = format!("w t={tenant}");
                prop_assert_eq!(with.sum(&selector), without.sum(&selector), "round {}", nth);
            }
            // A histogram is admitted whole, or folded whole.
            let histograms = |line| with.live(line, "t gpu pod otel_metric_overflow").into_iter();
            let owners = |line| histograms(line).map(|own| own.rsplit_once(' ').unwrap().0.to_owned());
            let plain = |line| owners(line).filter(|own| !own.ends_with("true")).collect::<BTreeSet<_>>();
            prop_assert!(!has_totals || LINES[2..6].iter().all(|line| plain(line) == plain("h_count")));
        }
        with.add(rig.flush(ROUNDS * 10 + 5));
        if !has_totals {
            return Ok(());
        }
        let deltas = |own: &Stored| own.select("d").flat_map(|(_, points)| points).filter_map(|point| point.1).sum::<f64>();
        prop_assert_eq!(deltas(&with), deltas(&without));
        for (tenant, line) in TENANTS.iter().flat_map(|tenant| {
            LINES[1..6].iter().chain(&["o_count", "o_sum", "o_bucket le=1"]).map(move |line| (tenant, line))
        }) {
            let selector = format!("{line} t={tenant}");
            prop_assert_eq!(with.increase(&selector), without.increase(&selector), "{}", selector);
        }
        prop_assert!(is_tight || with.select("t=quiet").eq(without.select("t=quiet")));
    }
}
