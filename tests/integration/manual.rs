//! The manual agrees with the product.

use std::process::Command;

use crate::support::backend::{OTLP_IN, relay};
use crate::support::process::{GPUPIPE, Gpupipe, Process};
use crate::support::sample::parse_page;
use crate::support::{assert_contains, get, nvidia};

/// The README, and every page of `docs/`.
fn manual() -> String {
    let root = std::path::Path::new(env!("CARGO_MANIFEST_DIR"));
    let pages = std::fs::read_dir(root.join("docs")).unwrap().map(|page| page.unwrap().path());
    let pages = pages.filter(|page| page.extension().is_some_and(|kind| kind == "md"));
    pages
        .chain([root.join("README.md")])
        .map(|page| std::fs::read_to_string(page).unwrap())
        .collect()
}

#[test]
fn every_example_passes_check() {
    const PIPELINE: &str = "[receivers.simulator]\n[exporters.file]\n\
                            [pipelines.main]\nreceivers = ['simulator']\nexporters = ['file']";
    let manual = manual();
    assert_contains(
        &manual,
        &["```toml
"],
    );
    for rest in manual.split("```toml\n").skip(1) {
        let example = rest.split("```").next().unwrap();
        let config = [example, if example.contains("[pipelines") { "" } else { PIPELINE }].concat();
        let mut command = Command::new(GPUPIPE);
        let mut check = Process::start(command.args(["check", "-c", "c"]), &[("c", &config)]);
        assert_eq!(check.exit_code(), Some(0));
    }
}

#[test]
fn every_metric_is_described() {
    let gpupipe = Gpupipe::run_with(
        &format!(
            "state_dir = 'state'\n{}[receivers.nvml]\n{}\n[receivers.kubelet]\nsocket = 'none'\n\
         [processors]\naggregate.rules = []\nbudget.max_series = 1\n\
         gpu_normalize = {{}}\ngpu_accounting = {{}}\ngpu_diagnose = {{}}\n\
         [pipelines.gpus]\nreceivers = ['nvml', 'kubelet']\n\
         processors = ['gpu_normalize', 'gpu_accounting', 'gpu_diagnose', 'aggregate', 'budget']\nexporters = ['out']",
            relay(OTLP_IN, "[exporters.out]\ntype = 'file'"),
            nvidia::nvml()
        ),
        &[(nvidia::FILE, "")],
    );
    get(&gpupipe.otlp_http_url());
    let own = parse_page(&get(&format!("{}/metrics", gpupipe.admin)).1);
    let own = own.0.iter().map(|sample| sample.labels["__name__"].as_str());
    let names: Vec<_> =
        own.chain(gpupipe_gpu::catalogue::ROWS.iter().map(|row| row.name)).collect();
    let manual = manual();
    assert_eq!(
        names.into_iter().filter(|name| !manual.contains(name)).collect::<Vec<_>>(),
        [""; 0]
    );
}
