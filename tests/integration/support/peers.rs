//! Runs a real Prometheus and a real OpenTelemetry Collector.

use std::collections::BTreeMap;
use std::path::Path;
use std::process::Command;

use super::process::Process;
use super::sample::Labels;
use super::{client, free_address, needs};

pub(crate) struct Prometheus {
    pub url: String,
    _process: Process,
}

impl Prometheus {
    pub(crate) fn start(config: &str) -> Option<Self> {
        Self::start_with(config, &[])
    }

    pub(crate) fn start_with(config: &str, flags: &[&str]) -> Option<Self> {
        let mut command = Command::new(needs::program("prometheus")?);
        command.args(flags).args([
            "--config.file=config.yml",
            "--storage.tsdb.path=data",
            "--web.listen-address=127.0.0.1:0",
            "--web.enable-remote-write-receiver",
        ]);
        let process = Process::start(&mut command, &[("config.yml", config)]);
        process.logged("Server is ready");
        let address = process.logged("msg=\"Listening on\" component=web address=");
        Some(Self { url: format!("http://{address}"), _process: process })
    }

    /// Runs an instant query, and returns the value of each series.
    pub(crate) fn query(&self, promql: &str) -> BTreeMap<Labels, f64> {
        let request = client().get(format!("{}/api/v1/query", self.url)).query("query", promql);
        let text = request.call().unwrap().body_mut().read_to_string().unwrap();
        let answer: serde_json::Value = serde_json::from_str(&text).unwrap();
        let series = |series: &serde_json::Value| {
            let labels = serde_json::from_value(series["metric"].clone()).unwrap();
            (labels, series["value"][1].as_str().unwrap().parse().unwrap())
        };
        answer["data"]["result"].as_array().expect(&text).iter().map(series).collect()
    }

    /// Calls an endpoint under `/api/v1/`, and returns the `data` field of the response.
    pub(crate) fn api(&self, call: &str) -> serde_json::Value {
        let text = super::get(&format!("{}/api/v1/{call}", self.url)).1;
        serde_json::from_str::<serde_json::Value>(&text).unwrap()["data"].take()
    }

    pub(crate) fn values(&self, promql: &str) -> Vec<f64> {
        self.query(promql).into_values().collect()
    }
}

pub(crate) struct Collector {
    pub grpc: String,
    pub http: String,
    _process: Process,
}

impl Collector {
    /// Starts a Collector that passes the OTLP it receives to an exporter of this `kind`.
    /// `settings` is the exporter's config, as YAML in flow style.
    pub(crate) fn start(kind: &str, settings: &str) -> Option<Self> {
        let grpc = free_address();
        let http = free_address();
        let config = format!(
            "receivers: {{otlp: {{protocols: {{grpc: {{endpoint: '{grpc}'}}, http: {{endpoint: '{http}'}}}}}}}}\n\
             exporters: {{{kind}: {{sending_queue: {{enabled: false}}, {settings}}}}}\n\
             service:\n  telemetry: {{metrics: {{level: none}}}}\n  \
             pipelines: {{metrics: {{receivers: [otlp], exporters: [{kind}]}}}}\n"
        );
        let mut command = Command::new(needs::program("otelcol")?);
        let process =
            Process::start(command.arg("--config=config.yml"), &[("config.yml", &config)]);
        process.logged("Everything is ready");
        Some(Self {
            grpc: format!("http://{grpc}"),
            http: format!("http://{http}"),
            _process: process,
        })
    }

    pub(crate) fn forwarding_to(url: &str) -> Option<Self> {
        Self::start("otlp_http", &format!("endpoint: '{url}'"))
    }
}

/// Runs `promtool` in `folder`.
pub(crate) fn promtool(program: &Path, folder: &Path, arguments: &str) -> Command {
    let mut command = Command::new(program);
    command.current_dir(folder).args(arguments.split(' '));
    command
}
