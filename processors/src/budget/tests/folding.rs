//! Tests of what the budget does with the series that get no slot.

use gpupipe_model::store::Store;
use gpupipe_model::{FamilyType, Kind, Metric, Point, Summary, Temporality, Value};

use super::short;
use crate::budget::Config;
use crate::testing::{FakeBackend, Harness, STALE, at};

/// A budget that gives no series a slot, and allows each tenant `limit` folds.
fn harness(limit: u32, more_settings: &str) -> Harness {
    Harness::new::<Config>(&format!(
        "tenant_label = 't'\nmax_series_per_tenant = {limit}\nfold_reserve = 1.0\nfold_interval = '10s'\n{more_settings}"
    ))
}

#[test]
fn labels_are_shed_in_order_until_the_metric_fits() {
    let mut harness = harness(4, "shed = ['container', 'pod']");
    let mut add = |time: i64, pods: std::ops::Range<i32>, gpus: i32| {
        for (pod, container) in pods.flat_map(|pod| [(pod, 0), (pod, 1)]) {
            harness.send(
                time,
                &[(&format!("w t=a gpu={} pod={pod} container={container}", pod % gpus), 1.0)],
            );
        }
        short(harness.tick(time + 9))
    };
    assert_eq!(add(1, 0..2, 2), ["w gpu=0* pod=0 t=a @10 2", "w gpu=1* pod=1 t=a @10 2"]);
    assert_eq!(
        add(11, 2..10, 2),
        [
            "w gpu=0* pod=0 t=a @20 stale",
            "w gpu=0* t=a @20 10",
            "w gpu=1* pod=1 t=a @20 stale",
            "w gpu=1* t=a @20 10"
        ]
    );
    assert_eq!(
        add(21, 10..20, 8),
        ["w gpu=0* t=a @30 stale", "w gpu=1* t=a @30 stale", "w* t=a @30 40"]
    );
}

#[test]
fn detail_gives_way_to_another_metrics_total_and_then_the_reserve_is_full() {
    let mut harness = harness(2, "shed = ['pod']");
    harness.send(
        1,
        &[("w t=a gpu=0", 1.0), ("w t=a gpu=1", 2.0), ("v t=a gpu=0", 4.0), ("u t=a", 8.0)],
    );
    assert_eq!(short(harness.tick(10)), ["v* t=a @10 4", "w* t=a @10 3"]);
    assert_eq!([harness.dropped("folded"), harness.dropped("max_series_per_tenant")], [3.0, 1.0]);
}

#[test]
fn gauges_fold_as_the_catalogue_or_the_config_says_and_nan_spoils_nothing() {
    let mut harness = harness(9, "folds = [{ match = 'battery', as = 'min' }]");
    let names = [
        "DCGM_FI_DEV_GPU_TEMP",
        "battery",
        "gpu_sm_active_ratio",
        "gpu_throttle_reasons",
        "w",
        "w:max",
    ];
    for name in names {
        for (pod, value) in [3.0, 6.0, f64::NAN, f64::INFINITY].into_iter().enumerate() {
            harness.send(1, &[(&format!("{name} t=a pod={pod}"), value)]);
        }
    }
    let values: Vec<_> = short(harness.tick(10))
        .iter()
        .map(|line| line.rsplit(' ').next().unwrap().to_owned())
        .collect();
    assert_eq!(values, ["6", "3", "4.5", "7", "9", "6"]);
}

#[test]
fn allocations_keep_their_device_and_all_keep_what_the_config_names() {
    let mut harness = harness(9, "shed = ['gpu_uuid']\nkeep = ['cluster']");
    for (uuid, pod) in [(0, 0), (0, 1), (1, 2)].into_iter().chain((3..20).map(|pod| (1, pod))) {
        let labels = format!("t=a cluster=c simulated=true node=n gpu_uuid={uuid} pod={pod}");
        let share = if uuid == 0 { 0.5 } else { 0.03125 };
        harness.send(
            1,
            &[(&format!("gpu_allocation_ratio {labels}"), share), (&format!("w {labels}"), 1.0)],
        );
    }
    assert_eq!(
        short(harness.tick(10)),
        [
            "gpu_allocation_ratio cluster=c gpu_uuid=0 node=n* simulated=true t=a @10 1",
            "gpu_allocation_ratio cluster=c gpu_uuid=1 node=n* simulated=true t=a @10 0.5625",
            "w cluster=c* simulated=true t=a @10 20",
        ]
    );
}

#[test]
fn a_counter_begins_at_0_counts_across_a_failed_scrape_and_ends_after_its_last_increase() {
    let mut harness = harness(9, "");
    let mut out = FakeBackend::default();
    let values = [1e9, 1e9 + 5.0, STALE, 1e9 + 20.0, 2.0, STALE];
    for (time, value) in (1..).step_by(4).zip(values) {
        harness.send(time, &[("e_total t=a pod=1", value)]);
        out.add(harness.tick(time + 1));
    }
    out.add([harness.tick(30), harness.tick(40), harness.tick(50)].concat());
    assert_eq!(out.increase("e_total"), 22.0);
    assert!(out.history("e_total").starts_with("0@1 5@10 ") && out.live("e_total", "t").is_empty());
    assert_eq!(harness.metric("gpupipe_budget_series", "limit"), 0.0);
    harness.sweep();
    assert_eq!(harness.store.interned_series(), 0);
}

#[test]
fn a_type_that_comes_later_turns_a_sum_into_a_counter_with_no_step() {
    let mut harness = harness(9, "");
    let mut out = FakeBackend::default();
    harness.send(1, &[("requests t=a pod=1", 100.0), ("requests t=a pod=2", 50.0)]);
    out.add(harness.tick(10));
    harness.store.describe(Metric::prometheus("requests", FamilyType::Counter));
    harness.send(11, &[("requests t=a pod=1", 107.0), ("requests t=a pod=2", STALE)]);
    out.add(harness.tick(20));
    assert_eq!(out.history("requests"), "150@10 157@20");
}

#[test]
fn deltas_fold_into_deltas_and_a_summary_loses_its_quantiles() {
    let mut harness = harness(9, "");
    let kind = Kind::Sum { temporality: Temporality(1), monotonic: true };
    let [one, two] = ["d t=a pod=1", "d t=a pod=2"].map(|series| harness.series_of(series, kind));
    let summary = harness.series_of("s t=a pod=1", Kind::Summary);
    for (time, count) in [(1, 5), (9, 7)] {
        let value = Value::Summary(Summary { count, sum: count as f64, quantiles: &[[0.5, 1.0]] });
        let points = [one, two, two].map(|series| Point::sample(series, at(time), 2.0));
        harness.process(
            time,
            points.into_iter().chain([Point { value, series: summary, ..points[0] }]),
        );
    }
    harness.store.describe(Metric::prometheus("q", FamilyType::Summary));
    harness.send(9, &[("q t=a quantile=0.5", 1.0)]);
    assert_eq!(
        short(harness.tick(10)),
        [
            "d* t=a @10 8",
            "s_count* t=a @1 0",
            "s_count* t=a @10 2",
            "s_sum* t=a @1 0",
            "s_sum* t=a @10 2"
        ]
    );
    assert_eq!(harness.dropped("unfoldable"), 3.0);
}

#[test]
fn a_series_stays_folded_when_a_slot_frees_and_a_replay_does_not_revive_it() {
    let mut harness = Harness::new::<Config>("max_series = 2\nfold_interval = '10s'");
    assert_eq!(harness.send(1, &[("w pod=1", 1.0), ("w pod=2", 2.0)]), ["w pod=1"]);
    assert_eq!(harness.send(9, &[("w pod=1", STALE), ("w pod=2", 2.0)]), ["w pod=1"]);
    assert_eq!(short(harness.tick(10)), ["w* @10 2"]);
    assert_eq!(harness.send(11, &[("w pod=3", 4.0), ("w pod=2", STALE)]), ["w pod=3"]);
    assert_eq!(harness.send_at(12, 1, &[("w pod=1", 1.0), ("w pod=2", 2.0)]), ["w pod=1"]);
    assert_eq!(short(harness.tick(20)), ["w* @20 stale"]);
}

#[test]
fn another_budgets_fold_never_shares_a_timestamp_with_its_own() {
    let mut harness = Harness::new::<Config>("max_series = 2\nfold_interval = '10s'");
    let mut out = FakeBackend::default();
    for time in [1, 10, 20] {
        out.add(harness.submit(
            time,
            false,
            &[("w otel_metric_overflow=true", time, 100.0), ("w pod=1", time, 1.0)],
        ));
        out.add(harness.tick(time));
    }
    assert_eq!(out.history("w"), "100@1 101@10 101@20");
}

#[test]
fn pods_that_die_without_markers_give_up_their_slots() {
    let mut harness = Harness::new::<Config>("max_series = 10");
    let mut out = FakeBackend::default();
    for minute in 0..40 {
        out.add(harness.tick(minute * 60));
        out.add(harness.submit(
            minute * 60,
            false,
            &[(format!("w pod={minute}"), minute * 60, 1.0)],
        ));
    }
    let admitted = |pods: std::ops::Range<i32>| {
        pods.filter(|pod| !out.history(&format!("pod={pod}")).is_empty()).count()
    };
    assert_eq!([admitted(0..10), admitted(30..40)], [9, 9]);
}

#[test]
fn report_changes_nothing_and_names_the_tenant_the_metric_and_the_label() {
    let mut harness = Harness::new::<Config>(
        "overflow = 'report'\ntenant_label = 't'\nmax_series_per_tenant = 10",
    );
    harness.tick(0);
    for nth in 0..209 {
        let series = format!("w t=loud gpu={} request={nth}", nth % 8);
        assert_eq!(harness.send(1, &[(&series, 1.0), ("w t=quiet", 1.0)]).len(), 2);
    }
    assert_eq!([harness.tick(20), harness.flush(20)].concat(), [""; 0]);
    let overflow = |value| harness.metric("gpupipe_budget_overflow_points_total", value);
    assert_eq!(["loud", "w", "request", "quiet"].map(overflow), [200.0, 200.0, 200.0, 0.0]);
    let tenant = |(name, tenant)| harness.metric(&format!("gpupipe_budget_tenant_{name}"), tenant);
    let asked = [
        ("series", "loud"),
        ("folded_series", "loud"),
        ("max_series", "loud"),
        ("points_per_second", "quiet"),
    ];
    assert_eq!(asked.map(tenant), [10.0, 200.0, 10.0, 209.0 / 19.0]);
    assert_eq!(
        [harness.metric("gpupipe_budget_points_total", "folded"), harness.dropped("folded")],
        [200.0, 0.0]
    );
}

#[test]
fn a_flood_of_tenants_metrics_or_series_costs_fixed_memory_and_spares_the_others() {
    for flood in ["w t=# n=0", "w# t=loud", "w t=loud n=#"] {
        let mut harness = Harness::new::<Config>(
            "max_series = 1000\ntenant_label = 't'\ntenants = { loud = 10, other = 10 }",
        );
        harness.store = Store::new(2 << 20);
        for pod in 0..10 {
            harness.send(0, &[(&format!("w t=other pod={pod}"), 1.0)]);
        }
        for nth in 0..20_000 {
            harness.send(1, &[(&flood.replace('#', &nth.to_string()), 1.0)]);
            if harness.store.is_full() {
                harness.sweep();
            }
        }
        harness.send(2, &[("w t=other pod=late", 1.0)]);
        assert!(short(harness.tick(15)).contains(&"w* t=other @15 2".into()), "{flood}");
        harness.sweep();
        assert!(
            harness.store.interned_series() <= 1000 && harness.self_metric_series() < 3100,
            "{flood}"
        );
        assert!(harness.metric("gpupipe_budget_tenant_folded_series", "test") < 6000.0, "{flood}");
    }
}

#[test]
fn explain_describes_each_shedding_level() {
    let mut harness = Harness::new::<Config>(
        "tenant_label = 't'\nmax_series_per_tenant = 30\nshed = ['container', 'pod']",
    );
    assert_eq!(
        harness.explain("gpu_temperature_celsius t=a gpu=0 pod=p"),
        [
            r#"it counts against 30 live series of "a", with 3 of them kept for folded ones"#,
            r#"with no slot, it is folded by max into gpu_temperature_celsius{gpu="0",otel_metric_overflow="true",pod="p",t="a"}"#,
            r#"with no room for that, into gpu_temperature_celsius{gpu="0",otel_metric_overflow="true",t="a"}"#,
            r#"with no room for that, into gpu_temperature_celsius{otel_metric_overflow="true",t="a"}"#,
        ]
    );
}

#[test]
fn metrics_that_are_one_to_prometheus_share_a_fold() {
    let mut harness = harness(9, "");
    let series = [
        harness.series("p_watts t=a pod=1"),
        harness.otlp_series("p t=a pod=2", "W", ""),
        harness.otlp_series("p.watts t=a pod=3", "{x}", ""),
        harness.otlp_series("p t=a pod=4", "V", ""),
    ];
    harness.process(1, series.map(|series| Point::sample(series, at(1), 1.0)));
    // The classic `h_count` and the OTLP summary `h` would both fold into a series called
    // `h_count`, and cannot be added to each other.
    harness.send(1, &[("h_count t=a", 1.0)]);
    let value = Value::Summary(Summary::default());
    let summary = Point {
        value,
        ..Point::sample(harness.series_of("h t=a pod=1", Kind::Summary), at(1), 0.0)
    };
    harness.process(1, [summary]);
    assert_eq!(
        short(harness.tick(10)),
        ["h_count* t=a @10 0", "p* t=a @10 1", "p_watts* t=a @10 3"]
    );
    assert_eq!(harness.dropped("unfoldable"), 1.0);
}

#[test]
fn untyped_quantiles_are_not_added_and_the_config_can_call_a_count_a_gauge() {
    let mut harness = harness(9, "folds = [{ match = 'worker_count', as = 'sum' }]");
    harness.send(
        1,
        &[
            ("rpc t=a quantile=0.5", 1.0),
            ("worker_count t=a pod=1", 8.0),
            ("worker_count t=a pod=2", 8.0),
        ],
    );
    assert_eq!(short(harness.tick(10)), ["worker_count* t=a @10 16"]);
    assert_eq!(harness.dropped("unfoldable"), 1.0);
}

#[test]
fn with_the_health_reserve_full_an_alarm_still_goes_out_whole() {
    let mut harness =
        Harness::new::<Config>("max_series = 10\nfold_reserve = 1.0\nhealth_reserve = 30");
    let mut out = FakeBackend::default();
    let xid = |gpu| format!("gpu_xid_errors_total gpu={gpu} xid=79");
    let quiet: Vec<_> = (0..100)
        .flat_map(|gpu| [(xid(gpu), 1, 0.0), (format!("gpu_up gpu={gpu}"), 1, 1.0)])
        .collect();
    out.add(harness.submit(1, false, &quiet));
    let down = |gpu| (format!("gpu_up gpu={gpu}"), 2, 0.0);
    out.add(harness.submit(2, false, &[(xid(99), 2, 1.0), (xid(100), 2, 1.0), down(99), down(98)]));
    out.add(harness.flush(15));
    assert_eq!([99, 100].map(|gpu| out.history(&xid(gpu))), ["0@1 1@2", "1@2"]);
    // Once even the room that is reserved for signals showing a fault is full, `gpu_up` is folded.
    // Its fold still shows that a card is down.
    assert_eq!(
        ["gpu=99", "otel_metric_overflow=true"]
            .map(|label| out.history(&format!("gpu_up {label}"))),
        ["0@2", "0@2 0@15"]
    );
    assert_eq!(harness.metric("gpupipe_budget_series", "health_reserve"), 30.0);
}

#[test]
fn a_health_counter_that_increases_across_a_failed_scrape_shows_that_in_order() {
    for was_folded in [false, true] {
        let mut harness =
            Harness::new::<Config>("max_series = 10\nfold_reserve = 1.0\nhealth_reserve = 10");
        let mut out = FakeBackend::default();
        let ecc = |gpu| format!("gpu_ecc_errors_total gpu={gpu}");
        let series = ecc(if was_folded { 9 } else { 0 });
        out.add(harness.submit(
            1,
            false,
            &(0..10).map(|gpu| (ecc(gpu), 1, 5.0)).collect::<Vec<_>>(),
        ));
        // Between the counter's stale marker and its next sample, another series takes whatever
        // room the counter has freed.
        out.add(harness.submit(
            2,
            false,
            &[(series.clone(), 2, STALE), (ecc(10), 2, 0.0), (series.clone(), 3, 6.0)],
        ));
        assert_eq!(out.history(&series), if was_folded { "5@1 6@3" } else { "5@1 stale@2 6@3" });
    }
}

#[test]
fn deltas_have_folds_of_their_own_and_go_on_when_memory_is_full() {
    let mut harness = harness(9, "");
    harness.store = Store::new(1 << 20);
    let kind = Kind::Sum { temporality: Temporality(1), monotonic: true };
    for time in [1, 9] {
        let delta = harness.series_of("jobs t=a pod=x", kind);
        harness.process(time, [Point::sample(delta, at(time), 2.0)]);
        for pod in 0..3000 {
            harness.send(time, &[(&format!("jobs_total t=a pod={pod}"), 1.0)]);
        }
    }
    assert_eq!(short(harness.tick(10)), ["jobs* t=a @10 4", "jobs_total* t=a @10 0"]);
    assert!(harness.dropped("store_full") > 0.0);
}

#[test]
fn folded_histograms_are_within_the_memory_for_folding() {
    let mut harness =
        Harness::new::<Config>("max_series = 100000\nfold_reserve = 1.0\nshed = ['pod']");
    harness.store = Store::new(4 << 20);
    for nth in 0..1000 {
        let series =
            harness.series_of(&format!("h{nth}"), Kind::ExponentialHistogram(Temporality(1)));
        let value = Value::Exponential(Default::default());
        harness.process(1, [Point { value, ..Point::sample(series, at(1), 0.0) }]);
    }
    assert!(
        (10.0..50.0).contains(&harness.dropped("folded")) && harness.dropped("store_full") > 950.0
    );
}
