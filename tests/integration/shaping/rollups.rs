//! Checks `aggregate`'s outputs against PromQL over the raw samples, which go to the same
//! Prometheus.

use super::gateway;
use crate::support::peers::Prometheus;
use crate::support::process::Gpupipe;
use crate::support::prompb::write;
use crate::support::sample::{STALE, Sample, counter_increase};
use crate::support::{becomes, now_millis};

/// The aggregation window, in milliseconds. It is short so that the test ends soon.
const WINDOW: i64 = 600;
const WINDOWS: i64 = 6;
const RULES: &str = "window = '600ms'\ngrace = '10s'\nrules = [\
    { match = 'w', by = ['t'], outputs = ['sum', 'avg', 'min', 'max', 'count', 'samples', 'p50', 'p75'] },\
    { match = 'e_total', by = ['t'], outputs = ['total'] },\
    { match = 'h', by = ['t'], outputs = ['histogram'] }]";

/// Samples of nine cards for each of two tenants. Each card is sampled 4 or 6 times a window, at a
/// random phase, and some pass from pod to pod. The cards of `steady` draw constant power, and
/// those of `wild` draw anywhere from 100 to 700 W. They go on for one more window than is compared,
/// since a window waits for a sample that is due at about its end.
fn fleet(start: i64) -> Vec<Sample> {
    let mut random = fastrand::Rng::with_seed(7);
    let mut samples = Vec::new();
    for (tenant, gpu) in
        ["steady", "wild"].into_iter().flat_map(|t| (0..9).map(move |gpu| (t, gpu)))
    {
        let step = [100, 150][gpu % 2];
        let level = random.f64() * 600.0;
        let mut pod = 0;
        let mut energy = 1e9;
        let end = start + WINDOW * (WINDOWS + 1);
        for time in (start + 1 + random.i64(0..step)..end).step_by(step as usize) {
            let series = |name, pod| format!("{name} t={tenant} gpu={gpu} pod={pod}");
            if random.u8(0..12) == 0 && time > start + WINDOW {
                samples.push(Sample::new(&series("w", pod), time, STALE));
                pod += 1;
            }
            let watts = 100.0 + if tenant == "wild" { random.f64() * 600.0 } else { level };
            energy = if random.u8(0..20) == 0 { 1.0 } else { energy + f64::from(random.u8(2..)) };
            samples.push(Sample::new(&series("w", pod), time, watts));
            let counters = ["e_total", "h_bucket le=1", "h_bucket le=+Inf"];
            samples.extend(counters.map(|name| Sample::new(&series(name, 0), time, energy)));
        }
    }
    samples.sort_by_key(|sample| sample.millis);
    samples
}

#[test]
fn outputs_match_promql_over_the_raw_samples_across_a_restart() {
    let Some(prometheus) = Prometheus::start("") else { return };
    let state = tempfile::tempdir().unwrap();
    let config = format!(
        "state_dir = '{}'\n{}",
        state.path().display(),
        gateway(&prometheus, "aggregate", RULES)
    );
    let mut gpupipe = Gpupipe::run(&config);
    let start = (now_millis() / WINDOW - WINDOWS - 1) * WINDOW;
    let samples = fleet(start);
    let (first, rest) = samples.split_at(samples.len() / 2 + 7);
    // Send small requests, so that the series of one group arrive in different requests.
    for part in first.chunks(50) {
        assert_eq!(write(&gpupipe.remote_write_url(), part), 204);
    }
    gpupipe.process.signal("TERM");
    assert_eq!(gpupipe.process.exit_code(), Some(0));
    let gpupipe = Gpupipe::run(&config);
    assert_eq!(write(&gpupipe.remote_write_url(), rest), 204);

    let at = |window: i64| format!("@ {}", (start + window * WINDOW) as f64 / 1e3);
    becomes(
        || prometheus.values(&format!("count_over_time(w:sum[1h] {})", at(WINDOWS))),
        [WINDOWS as f64; 2],
    );
    // Skip the first window: gpupipe allows for nodes that have not reported yet, and PromQL does
    // not.
    for at in (2..=WINDOWS).map(at) {
        let raw = format!("w[600ms] {at}");
        let mean = format!("avg_over_time(w[600ms] {at})");
        let over_steps =
            |function| format!("avg_over_time(({function} by (t) (w))[600ms:1ms] {at})");
        let range = prometheus
            .values("max by (t) (max_over_time(w[1h])) - min by (t) (min_over_time(w[1h]))")[1];
        for (output, promql, tolerance) in [
            // The tolerance is the manual's error bound: for each card, the range of values × the
            // sampling interval ÷ the window.
            ("sum", over_steps("sum"), 9.0 * range / 4.0),
            ("avg", over_steps("avg"), range / 4.0),
            ("min", format!("min by (t) (min_over_time({raw}))"), 0.0),
            ("max", format!("max by (t) (max_over_time({raw}))"), 0.0),
            ("count", format!("count by (t) ({mean})"), 0.0),
            ("samples", format!("sum by (t) (count_over_time({raw}))"), 0.0),
        ] {
            let found = prometheus.values(&format!("w:{output} {at}"));
            let expected = prometheus.values(&promql);
            let errors = [0, 1].map(|tenant| (found[tenant] - expected[tenant]).abs());
            let is_close = errors[0] <= 1e-9 * expected[0] && errors[1] <= tolerance;
            assert!(
                is_close && errors[1] <= 0.1 * expected[1],
                "{output} {at}: {found:?}, not {expected:?}"
            );
        }
        for (tenant, percent) in [("steady", 50), ("wild", 50), ("wild", 75)] {
            let mut means = prometheus.values(&mean.replace("w[", &format!("w{{t='{tenant}'}}[")));
            means.sort_by(f64::total_cmp);
            let found = prometheus.values(&format!("w:p{percent}{{t='{tenant}'}} {at}"))[0];
            assert!(
                (found / means[(means.len() - 1) * percent / 100] - 1.0).abs() < 1e-9,
                "p{percent} {at}"
            );
        }
        assert_eq!(
            prometheus.values(&format!("gpupipe_aggregate_completeness_ratio {at}")),
            [1.0; 3]
        );
    }

    let increases = |tenant: &str| {
        let counter = |gpu: i32| {
            let is_of_card = |sample: &&Sample| {
                ["e_total", tenant, &gpu.to_string()]
                    == ["__name__", "t", "gpu"].map(|key| &*sample.labels[key])
            };
            let compared =
                samples.iter().filter(|sample| sample.millis <= start + WINDOW * WINDOWS);
            let values: Vec<_> = compared.filter(is_of_card).map(|sample| sample.value).collect();
            values.windows(2).map(|pair| counter_increase(pair[0], pair[1])).sum::<f64>()
        };
        (0..9).map(counter).sum::<f64>()
    };
    for name in ["e:sum_total", "h:histogram_bucket{le='1'}"] {
        assert_eq!(
            prometheus.values(&format!("{name} {}", at(WINDOWS))),
            ["steady", "wild"].map(increases)
        );
    }
    assert_eq!(gpupipe.self_metric("gpupipe_points_dropped_total"), 0.0);
}
