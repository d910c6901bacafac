//! The status page: its JSON against a fleet whose figures are known, and the page in a browser.

mod data;
mod page;

use serde_json::Value;

use crate::support::backend::REMOTE_WRITE_IN;
use crate::support::process::Gpupipe;
use crate::support::sample::Sample;
use crate::support::{eventually, get, now_millis, prompb};

const ALL: &str = "'gpu_accounting', 'gpu_diagnose', 'budget'";

/// A gateway with these processors, of those that it defines.
fn config(status: &str, processors: &str) -> String {
    format!(
        "[status]\n{status}\n[receivers.in]\n{REMOTE_WRITE_IN}\n\
         [processors.gpu_accounting]\ninterval = '200ms'\n[processors.gpu_diagnose]\nwindow = '2m'\n\
         [processors.budget]\ntenant_label = 'namespace'\nmax_series_per_tenant = 100\nshed = ['session']\n\
         [exporters.out]\ntype = 'file'\npath = '/dev/null'\n\
         [pipelines.main]\nreceivers = ['in']\nprocessors = [{processors}]\nexporters = ['out']\n"
    )
}

/// Each card's index, and its series.
const FLEET: [(u32, &str, f64); 24] = [
    (0, "gpu_kernel_active_ratio", 1.0),
    (0, "gpu_sm_active_ratio", 0.9),
    (0, "gpu_sm_occupancy_ratio", 0.41),
    (0, "gpu_tensor_active_ratio", 0.62),
    (0, "gpu_power_watts", 600.0),
    (0, "gpu_allocation_ratio namespace=research pod=trainer sharing=exclusive", 1.0),
    (1, "gpu_kernel_active_ratio", 1.0),
    (1, "gpu_sm_active_ratio", 0.01),
    (1, "gpu_allocation_ratio namespace=batch pod=spinner sharing=exclusive", 1.0),
    (2, "gpu_kernel_active_ratio", 0.0),
    (2, "gpu_sm_active_ratio", 0.0),
    (2, "gpu_allocation_ratio namespace=sandbox pod=one sharing=time_sliced", 0.5),
    (2, "gpu_allocation_ratio namespace=batch pod=two sharing=time_sliced", 0.5),
    (3, "gpu_kernel_active_ratio", 0.0),
    (3, "gpu_sm_active_ratio", 0.0),
    (4, "gpu_up", 0.0),
    (4, "gpu_xid_errors_total xid=79 severity=critical", 1.0),
    // An A30 has four slices: two work, one is held and idle, and one is in no instance.
    (5, "gpu_sm_active_ratio model=A30 gpu_instance=1 mig_profile=2g.12gb", 0.6),
    (
        5,
        "gpu_allocation_ratio model=A30 gpu_instance=1 mig_profile=2g.12gb namespace=research pod=a sharing=mig",
        0.5,
    ),
    (5, "gpu_sm_active_ratio model=A30 gpu_instance=2 mig_profile=1g.6gb", 0.0),
    (
        5,
        "gpu_allocation_ratio model=A30 gpu_instance=2 mig_profile=1g.6gb namespace=sandbox pod=b sharing=mig",
        0.25,
    ),
    // Its profiling has stopped, which must not make it look idle.
    (6, "gpu_kernel_active_ratio", 0.7),
    (6, "gpu_sm_active_ratio", 0.0),
    (6, "gpu_allocation_ratio namespace=research pod=c sharing=exclusive", 1.0),
];

fn sample((index, series, value): (u32, &str, f64), millis: i64) -> Sample {
    let model = if series.contains("model=") { "" } else { " model=NVIDIA-H100" };
    Sample::new(&format!("{series} node=n gpu={index} gpu_uuid=GPU-{index}{model}"), millis, value)
}

/// The last six minutes of [`FLEET`], so each card has a tenth of an hour; and a flood by `batch`.
fn history() -> Vec<Sample> {
    let now = now_millis();
    let times = (0..=12).rev().map(|ago| now - 30_000 * ago);
    let flood =
        (0..300).map(|n| Sample::new(&format!("tokens namespace=batch session={n}"), now, 1.0));
    times.flat_map(|time| FLEET.map(|own| sample(own, time))).chain(flood).collect()
}

fn send(gpupipe: &Gpupipe, samples: &[Sample]) {
    for part in samples.chunks(2000) {
        assert_eq!(prompb::write(&gpupipe.remote_write_url(), part), 204);
    }
}

fn api(gpupipe: &Gpupipe, call: &str) -> Value {
    serde_json::from_str(&get(&format!("{}/api/v1/{call}", gpupipe.admin)).1).unwrap()
}

/// Whether `found` has all that `expected` has, with numbers equal to a thousandth.
fn fits(found: &Value, expected: &Value) -> bool {
    match (found, expected) {
        (_, Value::Object(keys)) => {
            keys.iter().all(|(key, own)| found.get(key).is_some_and(|it| fits(it, own)))
        }
        (Value::Array(a), Value::Array(b)) => {
            a.len() == b.len() && a.iter().zip(b).all(|(a, b)| fits(a, b))
        }
        (Value::Number(a), Value::Number(b)) => {
            (a.as_f64().unwrap() - b.as_f64().unwrap()).abs() < 1e-3
        }
        _ => found == expected,
    }
}

#[track_caller]
fn answers(gpupipe: &Gpupipe, call: &str, expected: Value) {
    eventually(|| {
        let found = api(gpupipe, call);
        fits(&found, &expected).then_some(()).ok_or(found.to_string())
    });
}
