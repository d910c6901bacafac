//! Tests generated relabel rules against `promtool`.
//!
//! `promtool check service-discovery` relabels a job's static targets and prints each one's labels
//! before and after, without scraping. The same YAML file of rules goes to both programs.

use std::collections::BTreeMap;
use std::path::Path;

use proptest::collection::{btree_map, vec};
use proptest::prelude::*;
use proptest::sample::select;
use proptest::strategy::ValueTree;
use proptest::test_runner::TestRunner;
use serde_json::{Value, json};

use crate::support::backend::{Backend, REMOTE_WRITE_IN};
use crate::support::peers::promtool;
use crate::support::process::{GPUPIPE, Gpupipe};
use crate::support::sample::{Labels, Sample};
use crate::support::{needs, prompb};

const RULE_SETS: usize = 300;
const SERIES: usize = 40;
/// How many `promtool` processes run at once. Each one mostly waits for discovery to time out.
const AT_ONCE: usize = 15;

const NAMES: &[&str] = &["a", "b", "gpu", "k8s_pod", "k8s_ns", "x.y"];
const VALUES: &[&str] = &[
    "a", "b", "ab", "GPU-ab", "12", "٣", "a;b", "a\nb", "Straße", "İΣ", "ᾳǅ", "$1", "a.b", "a{,2}",
    "[-",
];
const REGEXES: &[&str] = &[
    "",
    "(.*)",
    ".+",
    "a|b",
    "(a)(b)?",
    "(.*);(.*)",
    r"\d+",
    r"(\w+)-(\w+)",
    "(?i)gpu-(?P<id>.*)",
    r"\Qa.b\E",
    "a{,2}",
    "[[-]+",
    "(.*?)(b*)",
    r"[^\s;]+",
    r"\p{Greek}|\pL+",
    "(?-s).*",
    "^a$|12",
    r"[[:upper:]]+\b.*",
    "k8s_(.+)",
    "(gpu|a)",
    "__name__|a|b|gpu",
    "x.y",
];
const REPLACEMENTS: &[&str] =
    &["", "$1", "${1}x", "$1x", "$2-$1", "$id", "$0", "$$1", "$", "${1", "a", "new", "é"];

fn rule() -> impl Strategy<Value = Value> {
    let name = || prop_oneof![9 => select(NAMES), 1 => Just("__name__")];
    let (sources, regex) = (|| vec(name(), 0..3), || select(REGEXES));
    let target = || prop_oneof![4 => name(), 1 => select(&["new", "${1}", "t_$1"][..])];
    prop_oneof![
        8 => (sources(), regex(), target(), select(REPLACEMENTS), select(&[";", "", "-"][..])).prop_map(
            |(s, r, t, with, by)| json!({"source_labels": s, "regex": r, "target_label": t, "replacement": with, "separator": by})
        ),
        1 => (sources(), target()).prop_map(|(s, t)| json!({"source_labels": s, "target_label": t})),
        2 => (select(&["keep", "drop", "Drop"][..]), sources(), regex())
            .prop_map(|(a, s, r)| json!({"action": a, "source_labels": s, "regex": r})),
        4 => (select(&["keepequal", "dropequal", "lowercase", "uppercase"][..]), sources(), name())
            .prop_map(|(a, s, t)| json!({"action": a, "source_labels": s, "target_label": t})),
        1 => (sources(), name(), 1..=u64::from(u32::MAX))
            .prop_map(|(s, t, m)| json!({"action": "hashmod", "source_labels": s, "target_label": t, "modulus": m})),
        // No `labelmap` rule maps two names to one, since the winner depends on Prometheus' build.
        2 => (select(&["k8s_(.+)", "(gpu|a)", "(.)"][..]), select(&["$1", "m_$1", "${0}_m"][..]))
            .prop_map(|(r, with)| json!({"action": "labelmap", "regex": r, "replacement": with})),
        2 => (select(&["labeldrop", "labelkeep"][..]), select(&["a|b", "k8s_.*", "__name__|a|gpu|k8s.*", "[^b].*"][..]))
            .prop_map(|(a, r)| json!({"action": a, "regex": r})),
    ]
}

fn series() -> impl Strategy<Value = BTreeMap<&'static str, &'static str>> {
    (select(&["a", "gpu_power"][..]), btree_map(select(NAMES), select(VALUES), 0..6)).prop_map(
        |(name, mut labels)| {
            labels.insert("__name__", name);
            labels
        },
    )
}

/// Rules that set the labels which every target needs. Without those labels, `promtool` reports an
/// error in place of the result.
fn closing_rules() -> [Value; 4] {
    [
        ("__address__", "t"),
        ("instance", "t"),
        ("__scrape_interval__", "1m"),
        ("__scrape_timeout__", "10s"),
    ]
    .map(|(label, value)| json!({"target_label": label, "replacement": value}))
}

fn prometheus_config(rules: &[Value], series: &[impl serde::Serialize]) -> String {
    let targets: Vec<_> =
        series.iter().map(|l| json!({"targets": ["127.0.0.1:1"], "labels": l})).collect();
    json!({"scrape_configs": [{"job_name": "j", "relabel_configs": rules, "static_configs": targets}]})
        .to_string()
}

/// Relabels `series` with `promtool`, and returns each label set before and after. The second is
/// `None` if the series was dropped or has lost its name.
fn ask_promtool(
    program: &Path,
    rules: &[Value],
    series: &[impl serde::Serialize],
) -> Vec<(Labels, Option<Labels>)> {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("p.yml"), prometheus_config(rules, series)).unwrap();
    // On a busy machine discovery can time out before it has found anything.
    crate::support::eventually(|| {
        let arguments = "check service-discovery --timeout=1s p.yml j";
        let output = promtool(program, folder.path(), arguments).output().unwrap();
        assert!(output.status.success(), "{rules:?}: {}", String::from_utf8_lossy(&output.stderr));
        let targets: Option<Vec<Value>> = serde_json::from_slice(&output.stdout).unwrap();
        let target = |target: Value| {
            assert!(target["error"].is_null(), "{rules:?}: {target}");
            let [before, after]: [Labels; 2] = ["discoveredLabels", "labels"]
                .map(|key| serde_json::from_value(target[key].clone()).unwrap());
            (before, after.contains_key("__name__").then_some(after))
        };
        let targets: Vec<_> = targets.into_iter().flatten().map(target).collect();
        if targets.len() == series.len() { Ok(targets) } else { Err("targets are missing") }
    })
}

/// Relabels `series` with gpupipe, and returns the new labels, or `None` for a dropped series.
/// Each sample's value is its position, which identifies it whatever the rules do to its labels.
fn ask_gpupipe(rules: &[Value], series: impl Iterator<Item = Labels>) -> Vec<Option<Labels>> {
    let backend = Backend::start();
    let config = format!(
        "[receivers.in]\n{REMOTE_WRITE_IN}\n{}[processors.relabel]\nfile = 'rules.yml'\n\
         [pipelines.main]\nreceivers = ['in']\nprocessors = ['relabel']\nexporters = ['out']",
        backend.remote_write()
    );
    let gpupipe = Gpupipe::run_with(&config, &[("rules.yml", &json!(rules).to_string())]);
    let sample = |(labels, nth)| Sample { labels, millis: nth, value: nth as f64 };
    let samples: Vec<_> = series.zip(0..).map(sample).collect();
    assert_eq!(prompb::write(&gpupipe.remote_write_url(), &samples), 204);
    gpupipe.assert_drained();
    let mut found = vec![None; samples.len()];
    for sample in backend.samples().0 {
        found[sample.value as usize] = Some(sample.labels);
    }
    found
}

#[test]
fn generated_rules_give_what_promtool_gives() {
    let Some(program) = needs::program("promtool") else { return };
    let mut runner = TestRunner::default();
    let strategy = vec((vec(rule(), 1..5), vec(series(), SERIES)), RULE_SETS);
    let cases = strategy.new_tree(&mut runner).unwrap().current();

    let compare = |(rules, series): &(Vec<Value>, Vec<_>)| {
        let rules = [&rules[..], &closing_rules()].concat();
        let mut expected = ask_promtool(&program, &rules, series);
        // Each series is sent once, at a different time, so that gpupipe refuses none of the series
        // that the rules make identical.
        expected.sort();
        expected.dedup();
        let found = ask_gpupipe(&rules, expected.iter().map(|(before, _)| before.clone()));
        for ((before, expected), found) in expected.iter().zip(&found) {
            assert_eq!(found, expected, "rules {} on {before:?}", json!(rules));
        }
        found.iter().flatten().count()
    };
    let kept: usize = std::thread::scope(|scope| {
        let share = |cases| scope.spawn(move || <[_]>::iter(cases).map(compare).sum::<usize>());
        let threads: Vec<_> = cases.chunks(RULE_SETS / AT_ONCE).map(share).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).sum()
    });
    assert!((RULE_SETS * SERIES / 2..RULE_SETS * SERIES).contains(&kept), "{kept} were kept");
}

#[test]
fn rules_are_refused_exactly_when_promtool_refuses_them() {
    let Some(program) = needs::program("promtool") else { return };
    let folder = tempfile::tempdir().unwrap();
    let write = |name, text: &str| std::fs::write(folder.path().join(name), text).unwrap();
    write(
        "config.toml",
        "receivers.simulator = {}\nexporters.file = {}\nprocessors.relabel.file = 'rules.yml'\n\
         pipelines.main = { receivers = ['simulator'], processors = ['relabel'], exporters = ['file'] }",
    );
    let actions = "replace keep keepequal hashmod lowercase labelmap labeldrop nothing".split(' ');
    let extras = [
        json!({}),
        json!({"source_labels": ["a"]}),
        json!({"target_label": "a"}),
        json!({"target_label": "a", "modulus": 2}),
        json!({"target_label": "a", "regex": "(.*)"}),
        json!({"target_label": "a", "separator": "-"}),
        json!({"target_label": "a", "replacement": "b"}),
        json!({"replacement": ""}),
        json!({"regex": null}),
        json!({"regex": "(?=a)"}),
        json!({"unknown": 1}),
    ];
    for (action, mut rule) in actions.flat_map(|a| extras.iter().map(move |rule| (a, rule.clone())))
    {
        rule["action"] = action.into();
        write("rules.yml", &json!([rule]).to_string());
        write("p.yml", &prometheus_config(std::slice::from_ref(&rule), &[(); 0]));
        let theirs = promtool(&program, folder.path(), "check config p.yml").output().unwrap();
        let mut check = std::process::Command::new(GPUPIPE);
        let ours =
            check.current_dir(&folder).args(["check", "-c", "config.toml"]).output().unwrap();
        assert_eq!(ours.status.code(), Some(if theirs.status.success() { 0 } else { 2 }), "{rule}");
    }
}
