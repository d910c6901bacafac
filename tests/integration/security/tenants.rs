//! Tests that a sender can write only as its credential's tenant, and spend only that budget.

use serde_json::json;

use super::{gateway, write_as};
use crate::support::backend::{Backend, OTLP_IN, REMOTE_WRITE_IN, relay};
use crate::support::otlp::JSON;
use crate::support::process::Gpupipe;
use crate::support::sample::{labels, parse_page};
use crate::support::{becomes, now_millis, post};

/// Receiver keys that bind the tokens `a` and `b` to tenants. The token `fleet` has no tenant.
fn tenant_tokens(label: &str) -> String {
    format!(
        "tenant_label = '{label}'\nauth = [{{ bearer_token = 'a', tenant = 'alpha' }}, \
         {{ bearer_token = 'b', tenant = 'beta' }}, {{ bearer_token = 'fleet' }}]"
    )
}

/// Starts a gateway that accepts remote write from tenants, and runs `processors`.
fn tenant_gateway(label: &str, backend: &Backend, processors: &str) -> Gpupipe {
    let receiver = format!("{REMOTE_WRITE_IN}\n{}", tenant_tokens(label));
    Gpupipe::run(&(relay(&receiver, &backend.remote_write()) + processors))
}

#[test]
fn one_sender_cannot_spend_anothers_budget() {
    let backend = Backend::start();
    let gateway = tenant_gateway(
        "team",
        &backend,
        "processors = ['budget']\n[processors.budget]\n\
         tenant_label = 'team'\nmax_series_per_tenant = 10\noverflow = 'drop'",
    );
    let url = gateway.remote_write_url();
    for claim in ["team=beta", "exported_team=beta", "team=gamma", ""] {
        let flood: Vec<_> = (0..50).map(|n| format!("flood n={n} {claim}")).collect();
        assert_eq!(write_as(&url, "Bearer a", &flood), 204);
    }
    let modest: Vec<_> = (0..10).map(|n| format!("modest n={n}")).collect();
    write_as(&url, "Bearer b", &modest);
    write_as(&url, "Bearer fleet", &["trusted team=gamma"]);
    gateway.assert_drained();

    let samples = backend.samples();
    let sums = ["flood team=alpha", "modest team=beta", "trusted team=gamma", ""];
    assert_eq!(sums.map(|selector| samples.sum(selector)), [10.0, 10.0, 1.0, 21.0]);
}

#[test]
fn series_that_differ_only_in_the_claimed_tenant_stay_apart() {
    let gateway = gateway(&tenant_tokens("team"), &[]);
    let url = gateway.remote_write_url();
    write_as(&url, "Bearer a", &["m team=x", "m team=y", "m"]);
    write_as(&url, "Bearer b", &["m"]);
    let found = parse_page(&gateway.page()).lines("m", "team sent_team");
    assert_eq!(found, ["alpha 1", "alpha x 1", "alpha y 1", "beta 1"]);
}

#[test]
fn no_attribute_of_otlp_translates_to_another_tenant() {
    let attributes = |text: &str| {
        let pair = |(key, value)| json!({"key": key, "value": {"stringValue": value}});
        labels(text).into_iter().map(pair).collect::<Vec<_>>()
    };
    let resource = |(nth, (resource, point)): (usize, (&str, &str))| {
        let time = format!("{}000000", now_millis());
        let point = json!({"attributes": attributes(point), "timeUnixNano": time, "asInt": 1});
        let metric = json!({"name": "m", "gauge": {"dataPoints": [point]}});
        let resource = attributes(&format!("service.name=s{nth} {resource}"));
        json!({"resource": {"attributes": resource}, "scopeMetrics": [{"metrics": [metric]}]})
    };
    let claims = [
        ("", ""),
        ("team_id=beta", ""),
        ("team.id=beta", "team-id=beta"),
        ("team_id=alpha", "team_id=beta team.id=beta team/.id=beta"),
    ];
    let body =
        json!({"resourceMetrics": Vec::from_iter(claims.into_iter().enumerate().map(resource))});

    for (placing, series) in [("labels", 4.0), ("target_info", 8.0)] {
        let backend = Backend::start();
        let gateway = Gpupipe::run(&relay(
            &format!("{OTLP_IN}\n{}", tenant_tokens("team_id")),
            &format!("{}resource_attributes = '{placing}'", backend.remote_write()),
        ));
        let headers = [JSON[0], ("authorization", "Bearer a")];
        assert_eq!(post(&gateway.otlp_http_url(), &headers, body.to_string().as_bytes()).0, 200);
        becomes(|| ["team_id=alpha", ""].map(|all| backend.samples().sum(all)), [series; 2]);
    }
}

#[test]
fn gpu_normalize_credits_no_other_tenant() {
    let claims = [
        "namespace=beta pod=p",
        "exported_namespace=beta exported_pod=p namespace=x pod=q",
        "exported_exported_namespace=beta exported_exported_pod=p",
        "pod_namespace=beta pod_name=p",
        "exported_pod_namespace=beta exported_pod_name=p",
    ];
    let line = |(n, claim)| format!("DCGM_FI_DEV_POWER_USAGE gpu={n} UUID=GPU-{n} {claim}");
    let mut lines: Vec<_> = claims.into_iter().enumerate().map(line).collect();
    lines.push("gpu_allocation_ratio instance=i exported_namespace=beta exported_pod=p".into());
    let backend = Backend::start();
    let processors = "processors = ['gpu_normalize']\n[processors.gpu_normalize]";
    let gateway = tenant_gateway("namespace", &backend, processors);
    write_as(&gateway.remote_write_url(), "Bearer a", &lines);
    becomes(|| backend.samples().lines("gpu_allocation_ratio", "namespace"), ["alpha 1"; 6]);
    assert_eq!(backend.samples().select("namespace=beta").count(), 0);
}

#[test]
fn a_card_that_two_namespaces_share_still_counts_once() {
    for label in ["tenant", "namespace"] {
        let backend = Backend::start();
        let processors = "processors = ['gpu_normalize']\n[processors.gpu_normalize]";
        let gateway = tenant_gateway(label, &backend, processors);
        let lines = ["x", "y"].map(|namespace| {
            format!(
                "DCGM_FI_DEV_POWER_USAGE gpu=0 UUID=GPU-0 namespace={namespace} pod={namespace}"
            )
        });
        write_as(&gateway.remote_write_url(), "Bearer a", &lines);
        becomes(|| backend.samples().lines("gpu_allocation_ratio", label), ["alpha 0.5"; 2]);
        let card = if label == "tenant" { "alpha 1" } else { "1" };
        becomes(|| backend.samples().lines("gpu_power_watts", label), [card]);
    }
}
