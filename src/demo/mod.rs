//! `gpupipe demo`: runs the simulator through an ordinary config, with commentary on the terminal.

mod exporter;
mod narrator;
mod observations;

use std::net::TcpListener;

use exporter::DemoExporter;
use gpupipe_pipeline::config::Listen;
use narrator::Narrator;
use serde_json::json;

use crate::config::{self, Plan, Source};

#[derive(clap::Args)]
pub(crate) struct Options {
    /// Nodes of eight GPUs
    #[arg(long, value_name = "N", default_value_t = 8, value_parser = clap::value_parser!(u32).range(1..=2000))]
    nodes: u32,
    /// Address of the status page [default: 127.0.0.1:8888, or a free port]
    #[arg(long, value_name = "ADDR")]
    admin: Option<Listen>,
    /// Address that serves the fleet's metrics [default: 127.0.0.1:9400, or a free port]
    #[arg(long, value_name = "ADDR")]
    listen: Option<Listen>,
    /// The same seed gives the same fleet
    #[arg(long, value_name = "N", default_value_t = 1)]
    seed: u32,
    /// Also push to this remote write URL, path included
    #[arg(long, value_name = "URL")]
    remote_write: Option<String>,
    /// Also push to this OTLP endpoint: by HTTP if it ends with /v1/metrics, otherwise by gRPC
    #[arg(long, value_name = "URL")]
    otlp: Option<String>,
    /// Send this with each push, as in 'Authorization: Bearer ${TOKEN}'; it may be repeated
    #[arg(long, value_name = "'NAME: VALUE'")]
    header: Vec<String>,
}

/// The TOML for the backends that the demo pushes to.
struct Backends {
    /// The exporters' names, as items of a TOML list.
    names: String,
    /// The exporters' tables, and a pipeline that also sends them gpupipe's own metrics.
    tables: String,
}

impl Options {
    /// Writes the config for `--remote-write` and `--otlp`. Strings are quoted as JSON, which is also
    /// valid TOML.
    fn backends(&self) -> Result<Backends, String> {
        let header = |text: &String| match text.split_once(':') {
            Some((name, value)) => Ok(format!("{} = {}", json!(name.trim()), json!(value.trim()))),
            None => Err("error: write --header as 'NAME: VALUE'"),
        };
        let headers = self.header.iter().map(header).collect::<Result<Vec<_>, _>>()?.join(", ");
        let mut exporters = Vec::new();
        if let Some(url) = &self.remote_write {
            exporters.push(("remote_write", format!("url = {}", json!(url))));
        }
        if let Some(url) = &self.otlp {
            let protocol = if url.ends_with("/v1/metrics") { "http" } else { "grpc" };
            exporters.push(("otlp", format!("endpoint = {}\nprotocol = '{protocol}'", json!(url))));
        }
        let mut names = String::new();
        let mut tables = String::new();
        for (name, keys) in exporters {
            names += &format!("'{name}', ");
            // With `drop_oldest`, a backend that is down does not stall the demo.
            tables += &format!(
                "[exporters.{name}]\n{keys}\non_full = 'drop_oldest'\nheaders = {{ {headers} }}\n"
            );
        }
        if !names.is_empty() {
            tables += "[receivers.telemetry]\ninterval = '2s'\nlabels = { simulated = 'true' }\n";
            tables +=
                &format!("[pipelines.own]\nreceivers = ['telemetry']\nexporters = [{names}]\n");
        } else if !headers.is_empty() {
            return Err("error: --header needs --remote-write or --otlp".into());
        }
        Ok(Backends { names, tables })
    }
}

/// Chooses an address to listen on: the `given` address, or else `port` on loopback, or else any free
/// port. The demo prints the address, so port 0 is replaced with a real port.
fn choose_address(given: Option<Listen>, port: u16) -> Listen {
    let open = |address: Listen| TcpListener::bind(address.0)?.local_addr();
    let wanted = given.unwrap_or(Listen::loopback(port));
    open(wanted).or_else(|_| open(given.unwrap_or(Listen::loopback(0)))).map_or(wanted, Listen)
}

/// Builds the demo's config and components. The error is ready to print.
pub(crate) fn plan(options: &Options) -> Result<Plan, String> {
    let admin = choose_address(options.admin, 8888);
    let listen = choose_address(options.listen, 9400);
    let backends = options.backends()?;
    let text = include_str!("demo.toml")
        .replace("@admin@", &admin.to_string())
        .replace("@listen@", &listen.to_string())
        .replace("@nodes@", &options.nodes.to_string())
        .replace("@seed@", &options.seed.to_string())
        .replace("@limit@", &(1000 * options.nodes.div_ceil(25)).to_string())
        .replace("@backends@", &backends.names);
    let mut plan = config::plan(&Source::new("demo.toml", text + &backends.tables))?;

    let narrator = Narrator {
        fleet_state: plan.process_state.fleet_state.clone(),
        admin,
        listen,
        nodes: options.nodes,
    };
    let graph = &mut plan.graph;
    if let Some(pipeline) = graph.pipelines.iter_mut().find(|pipeline| pipeline.name == "demo") {
        pipeline.exporters.push(graph.exporters.len());
    }
    graph.exporters.push(("story".into(), Box::new(DemoExporter::new(narrator))));
    Ok(plan)
}
