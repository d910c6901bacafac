//! Tests the status page, as JSON and in a browser, against a small fleet with known values.

mod data;
mod page;

use serde_json::{Value, json};

use crate::support::backend::REMOTE_WRITE_IN;
use crate::support::process::Gpupipe;
use crate::support::sample::Sample;
use crate::support::{eventually, get, now_millis, prompb};

const ALL: &str = "'gpu_accounting', 'gpu_diagnose', 'budget'";

/// A gateway's config, with the `[status]` keys given. Its pipeline runs only `processors`.
fn config(status: &str, processors: &str) -> String {
    format!(
        "[status]\n{status}\n[receivers.in]\n{REMOTE_WRITE_IN}\n\
         [processors.gpu_accounting]\ninterval = '200ms'\n[processors.gpu_diagnose]\nwindow = '2m'\n\
         [processors.budget]\ntenant_label = 'namespace'\nmax_series_per_tenant = 100\nshed = ['session']\n\
         [exporters.out]\ntype = 'file'\npath = '/dev/null'\n\
         [pipelines.main]\nreceivers = ['in']\nprocessors = [{processors}]\nexporters = ['out']\n"
    )
}

/// The test fleet. Each row has a card's index, one of the card's series, and the series' value.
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
    // Card 5 is an A30 with four MIG slices: two are working, one is held but idle, and one belongs
    // to no MIG instance.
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
    // Card 6 runs kernels but its profiling is stuck at zero, which must not make it look idle.
    (6, "gpu_kernel_active_ratio", 0.7),
    (6, "gpu_sm_active_ratio", 0.0),
    (6, "gpu_allocation_ratio namespace=research pod=c sharing=exclusive", 1.0),
];

/// A sample of `series`, with the device labels of card `index`.
fn sample(index: u32, series: &str, value: f64, millis: i64) -> Sample {
    let model = if series.contains("model=") { "" } else { " model=NVIDIA-H100" };
    Sample::new(&format!("{series} node=n gpu={index} gpu_uuid=GPU-{index}{model}"), millis, value)
}

/// The time between the fleet's scrapes, in milliseconds.
const INTERVAL: i64 = 30_000;

/// One scrape of [`FLEET`].
fn scrape(millis: i64) -> [Sample; FLEET.len()] {
    FLEET.map(|(index, series, value)| sample(index, series, value, millis))
}

/// Samples of [`FLEET`] for the six minutes up to `end`, which is 0.1 hours for each card.
fn history(end: i64) -> Vec<Sample> {
    (0..=12).rev().flat_map(|ago| scrape(end - INTERVAL * ago)).collect()
}

/// 300 series that put the tenant `batch` over its budget.
fn flood() -> Vec<Sample> {
    let now = now_millis();
    (0..300)
        .map(|n| Sample::new(&format!("tokens namespace=batch session={n}"), now, 1.0))
        .collect()
}

/// Sends the last six minutes, and then the flood. It waits in between until the usage counters have
/// their slots, or their backlog of points would be folded too, and would outnumber the flood's.
fn send_history_and_flood(gpupipe: &Gpupipe) {
    send(gpupipe, &history(now_millis()));
    let usage = json!({ "batch": { "idle_hours": 0.15 } });
    answers(gpupipe, "tenants", json!({ "pipelines": [{ "tenants": usage }] }));
    send(gpupipe, &flood());
}

fn send(gpupipe: &Gpupipe, samples: &[Sample]) {
    for part in samples.chunks(2000) {
        assert_eq!(prompb::write(&gpupipe.remote_write_url(), part), 204);
    }
}

fn api(gpupipe: &Gpupipe, call: &str) -> Value {
    serde_json::from_str(&get(&format!("{}/api/v1/{call}", gpupipe.admin)).1).unwrap()
}

/// Whether the JSON `found` contains all of `expected`. Numbers may differ by a thousandth.
fn fits(found: &Value, expected: &Value) -> bool {
    match (found, expected) {
        (_, Value::Object(keys)) => keys
            .iter()
            .all(|(key, wanted)| found.get(key).is_some_and(|actual| fits(actual, wanted))),
        (Value::Array(a), Value::Array(b)) => {
            a.len() == b.len() && a.iter().zip(b).all(|(a, b)| fits(a, b))
        }
        (Value::Number(a), Value::Number(b)) => {
            (a.as_f64().unwrap() - b.as_f64().unwrap()).abs() < 1e-3
        }
        _ => found == expected,
    }
}

/// Waits until the JSON from `/api/v1/<call>` contains all of `expected`.
#[track_caller]
fn answers(gpupipe: &Gpupipe, call: &str, expected: Value) {
    eventually(|| {
        let found = api(gpupipe, call);
        if fits(&found, &expected) { Ok(()) } else { Err(found.to_string()) }
    });
}
