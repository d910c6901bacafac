//! Tests that series budgets and relabelling collisions keep the totals in Prometheus correct.

use super::gateway;
use crate::support::peers::Prometheus;
use crate::support::process::Gpupipe;
use crate::support::prompb::write;
use crate::support::sample::{STALE, Sample};
use crate::support::{becomes, now_millis};

const WATTS: [f64; 8] = [400.0, 400.0, 400.0, 400.0, 400.0, 400.0, 350.0, 300.0];
const LIMIT: f64 = 40.0;
const BUDGET: &str = "tenant_label = 'namespace'\nmax_series_per_tenant = 40\nshed = ['pod']\n\
                      fold_interval = '200ms'";

/// The samples that dcgm-exporter gives for a card with a pod on it. The energy counter grows by
/// 100 J with each step.
fn card(gpu: usize, tenant: &str, pod: usize, step: usize, time: i64) -> Vec<Sample> {
    let labels = format!("Hostname=n1 gpu={gpu} namespace={tenant} pod={tenant}-{gpu}-{pod}");
    let energy = 9e12 + 1e5 * step as f64;
    [
        ("POWER_USAGE", WATTS[gpu]),
        ("GPU_TEMP", 60.0 + gpu as f64),
        ("TOTAL_ENERGY_CONSUMPTION", energy),
    ]
    .map(|(name, value)| Sample::new(&format!("DCGM_FI_DEV_{name} {labels}"), time, value))
    .into()
}

/// Tests that the budget keeps totals right, admits a new tenant and passes a GPU error on while
/// pods come and go. The tenant `loud` has six cards, and its earliest pods end at 0 W without a
/// stale marker, and so fill its budget. Then the tenant `late` starts on the other two cards, and
/// a card falls off the bus (XID 79).
#[test]
fn under_pod_churn_the_xid_is_stored_a_late_tenant_is_admitted_and_the_power_adds_up() {
    let Some(prometheus) = Prometheus::start("") else { return };
    let state = tempfile::tempdir().unwrap();
    let config = format!(
        "state_dir = '{}'\n{}",
        state.path().display(),
        gateway(&prometheus, "budget", BUDGET)
    );
    let mut gpupipe = Gpupipe::run(&config);
    let mut time = now_millis();
    let mut send = |gpupipe: &Gpupipe, step: usize| {
        time = now_millis().max(time + 1);
        let mut samples = Vec::new();
        for gpu in 0..6 {
            if step > 0 && step.is_multiple_of(2) {
                let last = card(gpu, "loud", step / 2 - 1, step - 1, time).into_iter();
                samples.extend(last.map(|mut sample| {
                    let is_power = sample.labels["__name__"].contains("POWER");
                    sample.value = if step > 6 {
                        STALE
                    } else if is_power {
                        0.0
                    } else {
                        sample.value
                    };
                    sample
                }));
            }
            samples.extend(card(gpu, "loud", step / 2, step, time));
        }
        if step >= 16 {
            for gpu in 6..8 {
                samples.extend(card(gpu, "late", 0, step, time));
            }
        }
        let xid =
            "DCGM_FI_DEV_XID_ERRORS Hostname=n1 gpu=3 namespace=loud pod=loud-3-9 err_code=79";
        if step >= 18 {
            samples.push(Sample::new(xid, time, 79.0));
        }
        assert_eq!(write(&gpupipe.remote_write_url(), &samples), 204);
    };
    let check = |late_steps: f64| {
        becomes(|| prometheus.values("sum(DCGM_FI_DEV_POWER_USAGE)"), [3050.0]);
        assert_eq!(prometheus.values("DCGM_FI_DEV_XID_ERRORS{err_code='79', gpu='3'}"), [79.0]);
        assert_eq!(prometheus.values("DCGM_FI_DEV_POWER_USAGE{pod=~'late-.+'}"), [350.0, 300.0]);
        assert_eq!(prometheus.values("max(DCGM_FI_DEV_GPU_TEMP{namespace='loud'})"), [65.0]);
        let energy = "DCGM_FI_DEV_TOTAL_ENERGY_CONSUMPTION[1h]";
        let increases =
            format!("sum by (namespace) (max_over_time({energy}) - min_over_time({energy}))");
        // Each pod of `loud` lives for two steps, so its counter increases once.
        becomes(
            || prometheus.values(&increases),
            [2e5 * (late_steps - 1.0), 6e5 * (16.0 + late_steps) / 2.0],
        );
        let series = prometheus.values("count({namespace='loud', __name__!~'.*XID.*'})");
        assert!((LIMIT * 0.9..=LIMIT).contains(&series[0]), "{series:?}");
    };

    for step in 0..20 {
        send(&gpupipe, step);
    }
    check(4.0);
    let blamed =
        "gpupipe_budget_overflow_points_total tenant=loud metric=DCGM_FI_DEV_POWER_USAGE label=pod";
    becomes(|| gpupipe.self_metric(blamed) > 0.0, true);
    assert_eq!(gpupipe.self_metric("gpupipe_budget_tenant_series tenant=late"), 6.0);
    assert_eq!(
        gpupipe.self_metric("gpupipe_points_dropped_total"),
        gpupipe.self_metric("gpupipe_points_dropped_total reason=folded")
    );
    gpupipe.assert_drained();

    // Restart gpupipe. The budget must remember which series it had admitted, and not admit others
    // in their place, so that nothing is counted twice.
    gpupipe.process.signal("TERM");
    assert_eq!(gpupipe.process.exit_code(), Some(0));
    let gpupipe = Gpupipe::run(&config);
    for step in 20..24 {
        send(&gpupipe, step);
    }
    check(8.0);
    assert_eq!(gpupipe.self_metric("gpupipe_points_dropped_total kind=exporter"), 0.0);
}

#[test]
fn series_that_a_rule_makes_identical_cost_prometheus_no_request() {
    let Some(prometheus) = Prometheus::start("") else { return };
    for (on_collision, name, expected) in [("refuse", "first", 1.0), ("sum", "all", 3.0)] {
        let keys = format!(
            "on_collision = '{on_collision}'\nrules = [{{ action = 'labeldrop', regex = 'pod' }}]"
        );
        let mut gpupipe = Gpupipe::run(&gateway(&prometheus, "relabel", &keys));
        let now = now_millis();
        for (pod, value) in [("a", 1.0), ("b", 2.0)] {
            write(
                &gpupipe.remote_write_url(),
                &[Sample::new(&format!("{name} pod={pod}"), now, value)],
            );
        }
        becomes(|| prometheus.values(name), [expected]);
        gpupipe.assert_drained();
        assert_eq!(gpupipe.self_metric("gpupipe_points_dropped_total kind=exporter"), 0.0);
        assert_eq!(
            gpupipe.self_metric(&format!("gpupipe_relabel_collisions_total metric={name}")),
            1.0
        );
        gpupipe.process.signal("TERM");
        assert_eq!(gpupipe.process.exit_code(), Some(0));
    }
}
