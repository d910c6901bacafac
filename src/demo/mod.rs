//! `gpupipe demo`: an ordinary config with the simulator in it, and a summary on the terminal.

mod summary;

use std::net::TcpListener;

use gpupipe_pipeline::config::Listen;
use gpupipe_pipeline::ledger::Role;
use summary::Summary;

use crate::config::{self, Plan, Source};

#[derive(clap::Args)]
pub(crate) struct Options {
    /// Nodes of eight GPUs
    #[arg(long, value_name = "N", default_value_t = 8, value_parser = clap::value_parser!(u32).range(1..=2000))]
    nodes: u32,
    /// Address of the admin server [default: 127.0.0.1:8888, or a free port]
    #[arg(long, value_name = "ADDR")]
    admin: Option<Listen>,
    /// Address that serves the fleet's metrics [default: 127.0.0.1:9400, or a free port]
    #[arg(long, value_name = "ADDR")]
    listen: Option<Listen>,
    /// The same seed gives the same fleet
    #[arg(long, value_name = "N", default_value_t = 1)]
    seed: u32,
}

/// The address that was `given`, or else `port` on loopback if it is free, or else one that is. The
/// summary prints it, so port 0 becomes a real one.
fn choose_address(given: Option<Listen>, port: u16) -> Listen {
    let open = |address: Listen| TcpListener::bind(address.0)?.local_addr();
    let wanted = given.unwrap_or(Listen::loopback(port));
    open(wanted).or_else(|_| open(given.unwrap_or(Listen::loopback(0)))).map_or(wanted, Listen)
}

/// The error is ready to print.
pub(crate) fn plan(options: &Options) -> Result<Plan, String> {
    let admin = choose_address(options.admin, 8888);
    let listen = choose_address(options.listen, 9400);
    let text = include_str!("demo.toml")
        .replace("@admin@", &admin.to_string())
        .replace("@listen@", &listen.to_string())
        .replace("@nodes@", &options.nodes.to_string())
        .replace("@seed@", &options.seed.to_string());
    let mut plan = config::plan(&Source::new("demo.toml", text))?;

    let footer = format!(
        "The fleet's metrics:  http://{listen}/metrics\n\
         gpupipe's own:        http://{admin}/metrics\n\
         Ctrl-C stops the demo."
    );
    let summary = Summary::new(footer, &plan.ledger.meter(Role::Exporter, "summary"));
    let graph = &mut plan.graph;
    graph.pipelines.iter_mut().for_each(|pipeline| pipeline.exporters.push(graph.exporters.len()));
    graph.exporters.push(("summary".into(), Box::new(summary)));
    Ok(plan)
}
