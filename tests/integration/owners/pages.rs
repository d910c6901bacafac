//! Tests `gpu_normalize` on real exporters' pages, and behind a real Prometheus.

use super::{ALLOCATION, assert_joins};
use crate::support::agent::Agent;
use crate::support::backend::{Backend, REMOTE_WRITE_IN, TEXT};
use crate::support::peers::Prometheus;
use crate::support::process::Gpupipe;
use crate::support::sample::{Sample, Samples, parse_page};
use crate::support::{assert_contains, becomes, needs, now_millis, prompb};

/// A config that runs `gpu_normalize`, then the processor that the dotted keys in `more` define.
fn config(receiver: &str, more: &str, exporter: &str) -> String {
    let names = if more.is_empty() {
        "'gpu_normalize'".into()
    } else {
        format!("'gpu_normalize', '{}'", more.split('.').next().unwrap())
    };
    format!(
        "[receivers.in]\n{receiver}\n[processors]\ngpu_normalize = {{}}\n{more}\n{exporter}\n\
         [pipelines.main]\nreceivers = ['in']\nprocessors = [{names}]\nexporters = ['out']"
    )
}

/// Starts an agent that scrapes a page of the public test data. Returns the page's text too.
fn scraping(name: &str, more: &str) -> Option<(Agent, String)> {
    let page = std::fs::read_to_string(needs::data(&format!("data/{name}.prom"))?).unwrap();
    let backend = Backend::start();
    backend.serve("/metrics", TEXT, &page);
    let receiver = format!("type = 'scrape'\ninterval = '100ms'\ntargets = ['{}']", backend.url);
    let agent =
        Agent { gpupipe: Gpupipe::run(&config(&receiver, more, &backend.remote_write())), backend };
    agent.wait_for_more_points("up", 2);
    Some((agent, page))
}

#[test]
fn real_pages_become_the_portable_schema() {
    type Expected<'a> = &'a [(&'a str, &'a [&'a str])];
    let pages: [(&str, Expected<'_>); 9] = [
        (
            "dcgm-exporter/a100-mig-4-instances-r520",
            &[
                ("gpu_power_watts", &["0 112.252"]),
                ("gpu_energy_joules_total", &["0 6890.956"]),
                ("gpu_sm_clock_hertz", &["0 1410000000"]),
                ("gpu_engine_active_ratio gpu_instance=7", &["0 7 0"]),
                ("gpu_xid_errors_total xid=79", &["0 0"]),
                ("gpu_last_xid", &[]),
                (ALLOCATION, &[]),
            ],
        ),
        (
            "dcgm-exporter/a100-mig-busy-2.x-excerpt",
            &[
                ("gpu_tensor_active_ratio", &["0 13 0.930433"]),
                ("gpu_memory_used_bytes", &["0 5080350720"]),
            ],
        ),
        (
            "dcgm-exporter/h100x8-pod-labels-r580-excerpt",
            &[
                ("gpu_temperature_celsius gpu=0", &["0 30"]),
                ("gpu_allocation_ratio gpu=0", &["0 dynamo-workload 1"]),
                (
                    "gpu_info gpu=1 driver_version=580.105.08 pci_bus_id=00000000:64:00.0 node=gpu-node-1",
                    &["1 1"],
                ),
            ],
        ),
        (
            "dcgm-exporter/t4-pod-labels-r525",
            &[(ALLOCATION, &["0 runai-reservation 1"]), ("gpu_up", &["0 1", "1 1"])],
        ),
        (
            "dcgm-exporter/l4-r580",
            &[
                ("gpu_memory_temperature_celsius", &[]),
                ("gpu_memory_clock_hertz", &["0 405000000"]),
            ],
        ),
        ("dcgm-exporter/vgpu-a100-40c-r580", &[("gpu_power_watts", &[]), ("gpu_up", &["0 1"])]),
        (
            "dcgm-exporter/sentinel-2.0-excerpt",
            &[("gpu_memory_temperature_celsius", &[]), ("gpu_sm_clock_hertz", &["0 139000000"])],
        ),
        (
            "amd-exporter/early-version-excerpt",
            &[
                ("gpu_power_watts", &["41"]),
                ("gpu_memory_total_bytes", &["68702000000"]),
                ("gpu_nodes_total", &["1"]),
            ],
        ),
        (
            "amd-exporter/clock-xgmi-excerpt",
            &[
                ("gpu_sm_clock_hertz", &["0 132000000"]),
                ("gpu_xgmi_link_rx link_index=1", &["0 2776148269"]),
            ],
        ),
    ];
    for (name, expected) in pages {
        let Some((agent, _)) = scraping(name, "") else { return };
        for (selector, series) in expected {
            agent.shows(selector, "gpu gpu_instance namespace", series);
        }
        assert!(
            agent
                .backend
                .samples()
                .0
                .iter()
                .all(|sample| !sample.labels["__name__"].starts_with("DCGM")),
            "{name}"
        );
        agent.assert_in_order();
        agent.gpupipe.assert_drained();
    }
}

#[test]
fn a_page_with_pods_comes_back_from_the_portable_schema_as_it_was() {
    for name in ["t4-pod-labels-r525", "h100x8-pod-labels-r580-excerpt"] {
        let Some((agent, page)) =
            scraping(&format!("dcgm-exporter/{name}"), "gpu_dialect.to = 'dcgm'")
        else {
            return;
        };
        let dcgm_series = |samples: Samples| -> Vec<_> {
            let kept = samples.current("").into_iter().filter(|(labels, _)| {
                labels["__name__"].starts_with("DCGM_FI") && !labels["__name__"].contains("XID")
            });
            let comparable = kept.map(|(mut labels, value)| {
                labels.retain(|key, value| !value.is_empty() && key != "job" && key != "instance");
                (labels, value)
            });
            comparable.collect::<std::collections::BTreeMap<_, _>>().into_iter().collect()
        };
        assert_eq!(dcgm_series(agent.backend.samples()), dcgm_series(parse_page(&page)));
    }
}

/// A dcgm-exporter page with a 400 W card that `pods` share, and a free 70 W card.
fn shared_page(pods: &[&str]) -> String {
    let lines = |gpu: usize, owner: &str, watts| {
        let labels =
            format!("gpu=\"{gpu}\",UUID=\"GPU-{gpu}\",modelName=\"H100\",Hostname=\"n1\"{owner}");
        format!(
            "DCGM_FI_DEV_POWER_USAGE{{{labels}}} {watts}\nDCGM_FI_DEV_FB_USED{{{labels}}} 8192\nDCGM_FI_DEV_GPU_UTIL{{{labels}}} 90\n"
        )
    };
    let held = pods.iter().enumerate().map(|(nth, pod)| {
        lines(
            0,
            &format!(",namespace=\"t{nth}\",pod=\"{pod}\",container=\"c\",vgpu=\"{nth}\""),
            400,
        )
    });
    held.chain([lines(1, "", 70)]).collect()
}

/// Tests that a shared card's power is counted once when its samples come through a Prometheus.
/// That Prometheus scrapes dcgm-exporter, adds the exporter's own pod labels, and forwards each
/// page to gpupipe in several requests.
#[test]
fn behind_a_prometheus_a_shared_card_sums_to_its_power() {
    let Some(backend) = Prometheus::start("") else { return };
    let exporter =
        format!("[exporters.out]\ntype = 'remote_write'\nurl = '{}/api/v1/write'", backend.url);
    let gateway =
        Gpupipe::run(&config(REMOTE_WRITE_IN, "gpu_accounting.interval = '1s'", &exporter));
    let node = Backend::start();
    node.serve("/metrics", TEXT, shared_page(&["a", "b", "c", "d"]));
    let _scraper = Prometheus::start(&format!(
        "scrape_configs: [{{job_name: dcgm, scrape_interval: 500ms, static_configs: [{{targets: ['{}'], labels: {{namespace: mon, pod: x7}}}}]}}]\n\
         remote_write: [{{url: '{}', queue_config: {{min_shards: 4, max_samples_per_send: 2, batch_send_deadline: 50ms}}}}]",
        node.url.trim_start_matches("http://"),
        gateway.remote_write_url()
    ));
    assert_joins(&backend, &["a 100", "b 100", "c 100", "d 100"], &["a 8", "b 8", "c 8", "d 8"]);
    assert_eq!(backend.values("sum by (node) (gpu_power_watts)"), [470.0]);
    node.serve("/metrics", TEXT, shared_page(&["a", "e"]));
    assert_joins(&backend, &["a 200", "e 200"], &["a 8", "e 8"]);
    assert_eq!(backend.values("count(count_over_time(gpu_power_watts[1h]))"), [2.0]);

    let tenants = "sum(gpu_usage_energy_joules_total{namespace!=''}) / sum(gpu_usage_seconds_total{namespace!=''})";
    becomes(|| backend.values(&format!("round({tenants}, 0.001)")), [400.0]);
    assert!(backend.values("{__name__=~'gpu_.*', namespace='mon'}").is_empty());
}

#[test]
fn untyped_counters_of_two_generations_are_one_counter_and_alarms_pass_a_full_budget() {
    let gateway = Gpupipe::run(&config(
        REMOTE_WRITE_IN,
        "budget.max_series = 2\nbudget.overflow = 'drop'",
        "[exporters.out]\ntype = 'prometheus'\nlisten = '127.0.0.1:0'",
    ));
    let send = |lines: [(&str, f64); 2]| {
        let sample =
            |(series, value)| Sample::new(&format!("DCGM_FI_DEV_{series}"), now_millis(), value);
        assert_eq!(prompb::write(&gateway.remote_write_url(), &lines.map(sample)), 204);
    };
    send([
        ("TOTAL_ENERGY_CONSUMPTION UUID=U Hostname=old", 1500.0),
        ("GPU_ENERGY_JOULES_TOTAL UUID=V hostname=new", 1.5),
    ]);
    send([("XID_ERRORS UUID=U Hostname=old", 171.0), ("XID_ERROR UUID=V hostname=new", 171.0)]);
    let lines = |selector| parse_page(&gateway.page()).lines(selector, "node");
    becomes(|| lines("gpu_xid_errors_total xid=171"), ["new 1", "old 1"]);
    assert_eq!(lines("gpu_energy_joules_total"), ["new 1.5", "old 1.5"]);
    assert_eq!(lines("gpu_info"), [""; 0], "the budget is full");
    assert_contains(&gateway.page(), &["# TYPE gpu_energy_joules_total counter"]);
}
