//! Tests of the demo's narration, and of the Grafana dashboards on a real Prometheus that the demo
//! feeds.

use std::process::Command;

use serde_json::Value;

use crate::support::backend::Backend;
use crate::support::peers::Prometheus;
use crate::support::process::{GPUPIPE, Process, STATE_HOME};
use crate::support::sample::parse_page;
use crate::support::{assert_contains, eventually, files_in, get};

fn demo(more: &[&str]) -> Process {
    let mut command = Command::new(GPUPIPE);
    command.args("demo --nodes 2 --admin 127.0.0.1:0 --listen 127.0.0.1:0".split(' '));
    Process::start(command.args(more), &[])
}

/// Waits for `words` on standard output, and returns the whole output as one line.
fn wait_for_output(demo: &Process, words: &str) -> String {
    eventually(|| {
        let text = demo.read("stdout").split_whitespace().collect::<Vec<_>>().join(" ");
        if text.contains(words) { Ok(text) } else { Err(text) }
    })
}

#[test]
fn the_demo_marks_all_that_it_pushes_as_simulated() {
    let backend = Backend::start();
    let mut demo =
        demo(&["--otlp", &format!("{}/v1/metrics", backend.url), "--header", "X-Team: a \"b\""]);
    let page = wait_for_output(&demo, "serving");
    let address = page.split_once("Status page ").unwrap().1.split(' ').next().unwrap();
    assert_contains(&get(address).1, &["<title>gpupipe</title>"]);
    assert_contains(&page, &["Simulated fleet: 16 GPUs", "research"]);
    let pushed = eventually(|| {
        let pushed = crate::support::otlp::numbers(&backend.export());
        if pushed.sum("gpu_power_watts:sum") > 0.0 { Ok(pushed) } else { Err("no rollup yet") }
    });
    for samples in [pushed, parse_page(&get(&demo.logged("serving ")).1)] {
        let self_metrics = samples.select("gpupipe_aggregate_completeness_ratio").count();
        assert_eq!(samples.select("simulated=true").count(), samples.0.len() - self_metrics);
    }
    assert_eq!(backend.requests()[0].headers["x-team"], "a \"b\"");
    demo.signal("INT");
    assert_eq!(demo.exit_code(), Some(0));
    assert!(!demo.path(STATE_HOME).exists());
}

#[test]
fn the_story_is_true_in_prometheus_and_fills_every_panel() {
    let Some(prometheus) = Prometheus::start("") else { return };
    let demo = demo(&["--remote-write", &format!("{}/api/v1/write", prometheus.url)]);
    wait_for_output(&demo, "3. A flood");
    let story = wait_for_output(&demo, "runs on until Ctrl-C");
    assert_contains(
        &story,
        &["tenant sandbox holds", "shows 100% \"utilisation\"", "with 1% of the SMs"],
    );
    assert_contains(
        &story,
        &["sends 20,000 series", "On sim-0000, GPU 5, the GPU fell off the bus"],
    );
    let number_after = |before: &str| -> f64 {
        story
            .split_once(before)
            .unwrap()
            .1
            .split(' ')
            .next()
            .unwrap()
            .replace(',', "")
            .parse()
            .unwrap()
    };
    let total = number_after("Their sum is ");
    assert_eq!(number_after("before the budget, and "), total);
    assert_eq!(prometheus.values("sum(llm_session_tokens)"), [total]);
    assert!(prometheus.values("count({namespace='serving'})")[0] <= 1000.0);
    assert_eq!(prometheus.values("sum(gpu_xid_errors_total)"), [1.0]);

    let dashboards = files_in("deploy/grafana", ".json");
    assert_eq!(dashboards.len(), 4);
    for (name, text) in dashboards {
        let dashboard: Value = serde_json::from_str(&text).unwrap();
        let mut values = vec![("__rate_interval", "1m"), ("__range", "5m")];
        for variable in dashboard["templating"]["list"].as_array().unwrap() {
            let name = variable["name"].as_str().unwrap();
            let query = variable["query"].as_str().unwrap();
            let Some((metric, label)) = query
                .strip_prefix("label_values(")
                .and_then(|rest| rest.strip_suffix(')')?.split_once(", "))
            else {
                values.push((name, query));
                continue;
            };
            let chosen = variable["allValue"].as_str().unwrap_or(if name == "node" {
                "sim-0000"
            } else {
                "batch"
            });
            assert_ne!(
                prometheus.values(&format!("{metric}{{{label}=~'{chosen}', {label}!=''}}")),
                [0.0; 0]
            );
            values.push((name, chosen));
        }
        for panel in dashboard["panels"].as_array().unwrap() {
            for target in panel["targets"].as_array().unwrap() {
                let fill = |query: String, (name, value): &(&str, &str)| {
                    query.replace(&format!("${name}"), value)
                };
                let query = values.iter().fold(target["expr"].as_str().unwrap().to_owned(), fill);
                let has_data = || prometheus.values(&query).iter().any(|value| value.is_finite());
                eventually(|| if has_data() { Ok(()) } else { Err((&name, &query)) });
            }
        }
    }

    // The SLO rules must query metric names and buckets that gpupipe really sends.
    for line in files_in("deploy/prometheus", "slo.yml")[0].1.lines() {
        let Some(at) = line.find("sum by (namespace) (rate(") else { continue };
        let query = line[at..].split(" or ").next().unwrap();
        assert_ne!(prometheus.values(query), [0.0; 0], "{query}");
    }
}
