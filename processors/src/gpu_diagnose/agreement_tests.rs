//! A property test that verdicts and accounting agree on whether a device is working.

use gpupipe_gpu::activity::is_silent;
use proptest::prelude::*;

use super::Config;
use crate::gpu_accounting;
use crate::testing::{FakeBackend, Harness};

/// The labels that make a device a whole card, a MIG instance or an AMD partition.
const DEVICES: &[&str] = &[
    "",
    " gpu_instance=1 mig_profile=3g.40gb",
    " gpu_instance=1 mig_profile=dpx",
    " gpu_instance=1",
];

/// A ratio in whole percent. A few values are common, so that readings often equal thresholds.
fn ratio() -> impl Strategy<Value = f64> {
    let common = prop::sample::select(&[0u8, 5, 10, 80, 100][..]);
    prop_oneof![common, 0..=100u8].prop_map(|percent| f64::from(percent) / 100.0)
}

proptest! {
    #[test]
    fn a_steady_device_is_idle_or_looks_busy_exactly_when_it_is_billed_as_idle(
        [kernel, engine, sm] in prop::array::uniform3(prop::option::of(ratio())),
        [idle_below, kernel_busy_above, sm_idle_below] in prop::array::uniform3(ratio()),
        device in prop::sample::select(DEVICES),
    ) {
        // Cases in which the profiling metrics read 0 although kernels run are skipped. Such a
        // device gets the `profiling_silent` verdict in place of a verdict about its workload.
        prop_assume!(!is_silent(kernel, engine, sm));
        let thresholds = format!(
            "idle_below = {idle_below:?}\nkernel_busy_above = {kernel_busy_above:?}\n\
             sm_idle_below = {sm_idle_below:?}"
        );
        let mut diagnose = Harness::new::<Config>(&format!("window = '1m'\n{thresholds}"));
        let mut accounting = Harness::new::<gpu_accounting::Config>(&thresholds);
        let mut out = FakeBackend::default();
        for time in (0..=120).step_by(10) {
            let mut samples = Vec::new();
            for (metric, value) in [
                ("gpu_kernel_active_ratio", kernel),
                ("gpu_engine_active_ratio", engine),
                ("gpu_sm_active_ratio", sm),
                ("gpu_allocation_ratio namespace=a", Some(0.25)),
            ] {
                if let Some(value) = value {
                    samples.push((format!("{metric} gpu_uuid=U{device}"), time, value));
                }
            }
            out.add(diagnose.submit(time, false, &samples));
            accounting.submit(time, false, &samples);
        }
        out.add(accounting.flush(121));

        let has_idle_verdict = out.sum("verdict=idle") + out.sum("verdict=looks_busy") > 0.0;
        let idle_seconds = out.sum("gpu_usage_seconds_total namespace=a state=idle");
        prop_assert_eq!(idle_seconds, if has_idle_verdict { 30.0 } else { 0.0 });
    }
}
