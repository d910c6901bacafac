//! From a TOML file to a graph of built components. Every error points into the file.

mod diagnostic;
mod section;
mod service;
pub(crate) mod signature;
mod stages;
mod variables;

use std::collections::BTreeMap;

use diagnostic::Diagnostic;
pub(crate) use diagnostic::Source;
use gpupipe_pipeline::component::Context;
use gpupipe_pipeline::engine::{Chain, Graph, Pipeline};
use gpupipe_pipeline::ledger::{Ledger, Role};
use section::Section;
pub(crate) use section::{Type, of};
use serde::Deserialize;
use serde::de::{IgnoredAny, IntoDeserializer};
pub(crate) use service::Service;
pub(crate) use stages::{Limits, Line, Stage, lines};
use toml::Spanned;
use toml::de::{DeTable, DeValue};

use crate::components::{EXPORTERS, PROCESSORS, RECEIVERS};

/// A TOML value that knows its place in the file.
type Value<'a> = Spanned<DeValue<'a>>;

type Names = Spanned<Vec<Spanned<String>>>;

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "a table with `receivers` and `exporters`")]
struct PipelineTable {
    receivers: Names,
    #[serde(default)]
    processors: Vec<Spanned<String>>,
    exporters: Names,
}

/// The file, once the component tables have been taken out of it. They are listed so that a
/// misspelt one is told the right name.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct File {
    service: service::Table,
    #[serde(rename = "receivers")]
    _receivers: IgnoredAny,
    #[serde(rename = "processors")]
    _processors: IgnoredAny,
    #[serde(rename = "exporters")]
    _exporters: IgnoredAny,
    pipelines: BTreeMap<String, PipelineTable>,
}

/// Everything that a config describes, built and not started.
pub(crate) struct Plan {
    pub service: Service,
    pub graph: Graph,
    pub ledger: Ledger,
    /// A hash of `[service]`.
    pub service_keys: u64,
}

/// Builds what `source` describes. The error is ready to print.
pub(crate) fn plan(source: &Source) -> Result<Plan, String> {
    plan_with(source, Ledger::default())
}

/// The same, for a process that has a ledger already.
pub(crate) fn plan_with(source: &Source, ledger: Ledger) -> Result<Plan, String> {
    build(source, ledger).map_err(|diagnostic| diagnostic.render(source))
}

fn build(source: &Source, ledger: Ledger) -> Result<Plan, Diagnostic> {
    let mut root = DeTable::parse(&source.text).map_err(Diagnostic::of_syntax)?.into_inner();
    let mut receivers = Section::take(&mut root, Role::Receiver, RECEIVERS, source)?;
    let mut processors = Section::take(&mut root, Role::Processor, PROCESSORS, source)?;
    let mut exporters = Section::take(&mut root, Role::Exporter, EXPORTERS, source)?;
    let mut rest = Spanned::new(0..0, DeValue::Table(root));
    variables::expand(&mut rest, &[])?;
    let File { service, pipelines, .. } = File::deserialize(rest.clone().into_deserializer())?;
    let context = Context::new(ledger.meter(Role::Exporter, "telemetry"), source.directory());
    let table = rest.get_ref().get("service").unwrap_or(&rest);
    let service = service.build(&context).map_err(|error| section::place(error, table))?;

    let mut graph = Graph::default();
    for (name, table) in &pipelines {
        let mut chain = Chain::default();
        for processor in &table.processors {
            let meter = ledger.meter(Role::Processor, processor.get_ref()).within(name);
            chain.push(processors.build(processor, meter.clone())?, &meter);
        }
        graph.pipelines.push(Pipeline {
            name: name.clone(),
            receivers: receivers.share(&table.receivers, &mut graph.receivers, &ledger)?,
            chain,
            exporters: exporters.share(&table.exporters, &mut graph.exporters, &ledger)?,
        });
    }
    check_merges(&graph, &pipelines.values().collect::<Vec<_>>())?;
    let unused = [receivers.check_unused()?, processors.check_unused()?, exporters.check_unused()?];
    if pipelines.is_empty() {
        return Err(Diagnostic::new(
            source.text.trim_end().len()..source.text.trim_end().len(),
            "there is no pipeline, so nothing would run",
            "add [pipelines.main], with receivers = [\"…\"] and exporters = [\"…\"]",
        ));
    }
    for component in unused.concat() {
        tracing::warn!("{component} is in no pipeline, so it will not run");
    }
    graph
        .signatures
        .extend([receivers.signatures, processors.signatures, exporters.signatures].concat());
    let service_keys = rest.get_ref().get("service").map_or(0, |table| signature::of(table, ()));
    Ok(Plan { service, graph, ledger, service_keys })
}

/// Receivers that merge their points send each from only one of them, so a pipeline that listed
/// just one would lack some.
fn check_merges(graph: &Graph, tables: &[&PipelineTable]) -> Result<(), Diagnostic> {
    for (index, (name, receiver)) in graph.receivers.iter().enumerate() {
        let (Some(what), own) = (receiver.reads(), graph.fed_by(index)) else { continue };
        for (other_index, (other_name, other)) in graph.receivers.iter().enumerate() {
            let theirs = graph.fed_by(other_index);
            if other.reads() == Some(what)
                && own.iter().any(|pipeline| theirs.contains(pipeline))
                && let Some(&alone) = own.iter().find(|pipeline| !theirs.contains(pipeline))
            {
                return Err(Diagnostic::new(
                    tables[alone].receivers.span(),
                    format!(
                        "`{name}` and `{other_name}` both read {what}, and are merged in another pipeline"
                    ),
                    format!(
                        "list `{other_name}` here too, or give this pipeline a receiver of its own"
                    ),
                ));
            }
        }
    }
    Ok(())
}
