//! Tests the JSON API behind the status page.

use serde_json::json;

use super::{
    ALL, FLEET, INTERVAL, answers, api, config, flood, history, sample, scrape, send,
    send_history_and_flood,
};
use crate::support::backend::Backend;
use crate::support::process::Gpupipe;
use crate::support::sample::{STALE, Sample};
use crate::support::{assert_contains, eventually, get, now_millis};

#[test]
fn every_view_has_the_fleets_values() {
    let gpupipe = Gpupipe::run(&config("prices = { H100 = 2 }", ALL));
    send_history_and_flood(&gpupipe);
    let gpu = |state, activity: Option<f64>| json!({ "state": state, "activity": activity });
    let fleet = json!({
        "simulated": false,
        "partial": false,
        "gpus": [
            gpu("working", Some(0.9)), gpu("looks_busy", Some(0.01)), gpu("idle", Some(0.0)),
            gpu("free", Some(0.0)), gpu("down", None), gpu("working", Some(0.3)), gpu("working", Some(0.7)),
        ],
        "totals": {
            "gpus": 7, "working": 2.5, "looks_busy": 1, "idle": 1.25, "free": 1.25, "down": 1, "unknown": 0,
            "unprofiled": 1, "watts": 600, "idle_cost_per_hour": 2, "looks_busy_cost_per_hour": 2,
        },
        "tenants": {
            "research": { "gpus": 2.5, "working": 2.5, "activity": 0.76 },
            "batch": { "gpus": 1.5, "looks_busy": 1, "idle": 0.5, "idle_cost_per_hour": 1 },
            "sandbox": { "gpus": 0.75, "idle": 0.75 },
        },
    });
    answers(&gpupipe, "fleet", fleet);
    let device = json!({
        "sm": 0.9, "occupancy": 0.41, "tensor": 0.62, "dram": null,
        "holders": [{ "tenant": "research", "pod": "trainer", "share": 1 }],
        "verdict": { "verdict": "compute_bound" },
    });
    answers(&gpupipe, "gpu?uuid=GPU-0", json!({ "node": "n", "devices": [device] }));
    answers(
        &gpupipe,
        "gpu?uuid=GPU%2D4",
        json!({ "xids": [{ "xid": "79", "action": "restart the machine" }] }),
    );

    let tenants = json!({
        "research": { "allocated_hours": 0.25, "busy_hours": 0.25, "cost": 0.4, "unpriced_hours": 0.05 },
        "batch": { "allocated_hours": 0.15, "idle_hours": 0.15, "idle_cost": 0.3, "kernel_hours": 0.1 },
        "sandbox": { "idle_hours": 0.075, "idle_cost": 0.1, "unpriced_hours": 0.025 },
        "": { "allocated_hours": 0, "cost": 0, "unallocated_hours": 0.125, "unknown_hours": 0.1 },
    });
    answers(&gpupipe, "tenants", json!({ "pipelines": [{ "name": "main", "tenants": tenants }] }));

    let cardinality = eventually(|| {
        let budget = api(&gpupipe, "cardinality")["budgets"][0].take();
        Some(budget)
            .filter(|budget| budget["tenants"]["batch"]["folded_series"].as_f64() >= Some(210.0))
            .ok_or("no flood")
    });
    assert_eq!(cardinality["tenants"]["batch"]["max_series"], 100.0);
    assert!(super::fits(
        &cardinality["blame"][0],
        &json!({ "tenant": "batch", "metric": "tokens", "label": "session" })
    ));

    let pipeline = json!({
        "receivers": [{ "name": "in", "type": "remote_write", "points": history(now_millis()).len() + flood().len(), "last_error": null }],
        "processors": [{}, {}, { "dropped": [{ "reason": "folded", "intended": true }] }],
        "exporters": [{ "name": "out", "queue": { "points": 0 } }],
    });
    answers(&gpupipe, "pipeline", json!({ "pipelines": [pipeline] }));
    gpupipe.assert_drained();
}

#[test]
fn a_reload_keeps_the_values_and_stale_markers_end_them() {
    let gpupipe = Gpupipe::run(&config("", ALL));
    // Usage has a point at this time under both of the intervals that the test sets.
    let now = now_millis() / 600 * 600;
    send(&gpupipe, &history(now - INTERVAL));
    let batch = |usage| json!({ "pipelines": [{ "tenants": { "batch": usage } }] });
    answers(&gpupipe, "tenants", batch(json!({ "idle_hours": 0.15, "cost": null })));
    assert!(gpupipe.reload(&config("prices = { '*' = 10 }", ALL).replace("200ms", "300ms")));
    answers(&gpupipe, "tenants", batch(json!({ "idle_hours": 0.15, "cost": 1.5 })));
    send(&gpupipe, &scrape(now));
    answers(&gpupipe, "tenants", batch(json!({ "idle_hours": 0.1625, "cost": 1.625 })));

    // End the series of the idle card's holders and of the card that nobody holds, as if the
    // holders had left and that second card had stopped answering.
    let ended = [11, 12, 13, 14].map(|at| {
        let (index, series, _) = FLEET[at];
        sample(index, series, STALE, now_millis())
    });
    send(&gpupipe, &ended);
    answers(&gpupipe, "fleet", json!({ "totals": { "idle": 0.25, "free": 1.25, "unknown": 1 } }));

    // A card that reports a critical error and then stops reporting must still show that error.
    let fault = |value| {
        let series = [
            "gpu_up",
            "gpu_xid_errors_total xid=48",
            "gpu_verdict kind=health verdict=critical_xid",
        ];
        send(&gpupipe, &series.map(|series| sample(7, series, value, now_millis())));
    };
    fault(1.0);
    fault(STALE);
    let kept = json!({ "state": "unknown", "health": [{ "verdict": "critical_xid" }], "xids": [{ "xid": "48" }] });
    answers(&gpupipe, "gpu?uuid=GPU-7", kept);
    send(&gpupipe, &[sample(7, "gpu_up", 1.0, now_millis())]);
    answers(&gpupipe, "gpu?uuid=GPU-7", json!({ "health": [], "xids": [] }));

    assert!(gpupipe.reload(&config("enabled = false", ALL)));
    assert_eq!(get(&format!("{}/api/v1/fleet", gpupipe.admin)).0, 404);
    assert_contains(&get(&gpupipe.admin).1, &["/metrics  gpupipe's own"]);
}

#[test]
fn a_fleet_too_large_for_the_page_still_passes_whole() {
    let gpupipe =
        Gpupipe::run(&format!("memory_limit = '64MiB'\n{}", config("", "'gpu_diagnose'")));
    let up = |n| Sample::new(&format!("gpu_up gpu_uuid=GPU-{n}"), now_millis(), 1.0);
    send(&gpupipe, &(0..10_000).map(up).collect::<Vec<_>>());
    let fleet = api(&gpupipe, "fleet");
    let shown = fleet["gpus"].as_array().unwrap().len() as f64;
    assert!(fleet["partial"] == true && shown > 1000.0, "{shown}");
    assert_eq!(gpupipe.self_metric("gpupipe_status_skipped_total"), 10_000.0 - shown);
    crate::support::becomes(|| gpupipe.self_metric("gpupipe_points_sent_total"), 10_000.0);
}

#[test]
fn a_failing_exporter_shows_its_error_and_no_secret() {
    let backend = Backend::start();
    backend.refuse_with(Some(401));
    let exporter = backend.remote_write() + "\nauth.bearer_token = 'hunter2'\n";
    let config =
        config("", "").replace("[exporters.out]\ntype = 'file'\npath = '/dev/null'\n", &exporter);
    let gpupipe = Gpupipe::run(&config);
    send(&gpupipe, &[Sample::new("a", now_millis(), 1.0)]);
    let view = eventually(|| {
        Some(api(&gpupipe, "pipeline"))
            .filter(|view| view.to_string().contains("message"))
            .ok_or("no error")
    });
    let exporter = &view["pipelines"][0]["exporters"][0];
    assert_contains(exporter["last_error"]["message"].as_str().unwrap(), &["401"]);
    assert_eq!(exporter["queue"]["points"], 1.0);
    assert!(!view.to_string().contains("hunter2"));
}

#[test]
fn the_page_and_its_data_need_the_admin_credential() {
    let gpupipe = Gpupipe::run(&format!(
        "admin_auth = {{ username = 'a', password = 'b' }}\n{}",
        config("", ALL)
    ));
    for path in ["/", "/page/main.js", "/api/v1/fleet", "/api/v1/pipeline"] {
        assert_eq!(get(&format!("{}{path}", gpupipe.admin)).0, 401);
        assert_eq!(get(&format!("{}{path}", gpupipe.admin.replace("//", "//a:b@"))).0, 200);
    }
}
