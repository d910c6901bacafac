//! Builds everything that a config file describes, and checks the rules that span several tables.

use std::collections::BTreeMap;

use gpupipe_pipeline::component::Context;
use gpupipe_pipeline::engine::{Graph, Pipeline};
use gpupipe_pipeline::metrics::{Registry, Role};
use gpupipe_status::{ConfigOutline, FleetState, PipelineOutline};
use serde::Deserialize;
use serde::de::{IgnoredAny, IntoDeserializer};
use toml::Spanned;
use toml::de::{DeTable, DeValue};

use super::diagnostic::Diagnostic;
use super::pipeline::PipelineTable;
use super::section::Section;
use super::service::{Service, ServiceTable};
use super::source::Source;
use super::{shards, signature, variables};
use crate::components::ComponentTypes;

/// The config file, once the component tables have been taken out of it. Those tables still have
/// fields here, so that the error for a misspelt table can suggest the right name.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct File {
    service: ServiceTable,
    status: gpupipe_status::Settings,
    #[serde(rename = "receivers")]
    _receivers: IgnoredAny,
    #[serde(rename = "processors")]
    _processors: IgnoredAny,
    #[serde(rename = "exporters")]
    _exporters: IgnoredAny,
    pipelines: BTreeMap<String, PipelineTable>,
}

/// The state that outlasts a reload: gpupipe's own metrics, and the status page's view of the fleet.
#[derive(Clone, Default)]
pub(crate) struct ProcessState {
    pub registry: Registry,
    pub fleet_state: FleetState,
}

/// Everything that a config describes, built and not started.
pub(crate) struct Plan {
    pub service: Service,
    pub graph: Graph,
    pub process_state: ProcessState,
    pub config_outline: ConfigOutline,
    /// A hash of the `[service]` table, by which a reload notices a change that needs a restart.
    pub service_keys: u64,
}

/// Builds the components of a new process from `source`. The error is ready to print.
pub(crate) fn plan(source: &Source) -> Result<Plan, String> {
    plan_with(source, ProcessState::default())
}

/// Builds the components of `source` for a reload, on the running process's metrics and fleet state.
pub(crate) fn plan_with(source: &Source, process_state: ProcessState) -> Result<Plan, String> {
    build(source, process_state).map_err(|diagnostic| diagnostic.render(source))
}

fn build(source: &Source, process_state: ProcessState) -> Result<Plan, Diagnostic> {
    let types = ComponentTypes::get();
    let registry = &process_state.registry;
    let mut root = DeTable::parse(&source.text).map_err(Diagnostic::of_syntax)?.into_inner();
    let mut receivers = Section::take(&mut root, Role::Receiver, &types.receivers, source)?;
    let mut processors = Section::take(&mut root, Role::Processor, &types.processors, source)?;
    let mut exporters = Section::take(&mut root, Role::Exporter, &types.exporters, source)?;
    let mut rest = Spanned::new(0..0, DeValue::Table(root));
    variables::expand(&mut rest, &[])?;
    let File { service, status, pipelines, .. } =
        File::deserialize(rest.clone().into_deserializer())?;
    let context = Context::new(registry.meter(Role::Exporter, "telemetry"), source.directory());
    let table = rest.get_ref().get("service").unwrap_or(&rest);
    let service =
        service.build(source, &context).map_err(|error| Diagnostic::in_table(error, table))?;

    let table = rest.get_ref().get("status").unwrap_or(&rest);
    status.check().map_err(|error| Diagnostic::in_table(error, table))?;

    let mut graph = Graph::default();
    let mut config_outline = ConfigOutline::new(status);
    for (name, table) in &pipelines {
        let shard = table.shard(service.replica.clone());
        let outline = PipelineOutline {
            name: name.clone(),
            receivers: receivers.outline(table.receivers.get_ref()),
            processors: processors.outline(&table.processors),
            exporters: exporters.outline(table.exporters.get_ref()),
        };
        let tap_config =
            config_outline.add(outline, &process_state.fleet_state, registry, service.memory_limit);
        let replica_labels = &service.replica_labels;
        let chain = table.build_chain(
            name,
            &mut processors,
            &shard,
            replica_labels,
            registry,
            tap_config.as_ref(),
        )?;
        let receivers = receivers.build_shared(&table.receivers, &mut graph.receivers, registry)?;
        let exporters = exporters.build_shared(&table.exporters, &mut graph.exporters, registry)?;
        let mut pipeline = Pipeline::new(name.clone(), receivers, chain, exporters);
        pipeline.chain_factory =
            Some(shards::chain_factory(source, name, table, replica_labels, registry, tap_config));
        graph.pipelines.push(pipeline);
    }
    let tables: Vec<_> = pipelines.values().collect();
    check_merges(&graph, &tables)?;
    shards::check(&graph, &tables)?;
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
    graph.signatures.extend([receivers.signatures, exporters.signatures].concat());
    for (name, copy) in processors.signatures {
        // A processor is built once for each pipeline, and each copy may see a different shard of
        // the input. Combine the hashes of the copies' configs, so that a reload notices a change
        // to any of them.
        let merged = graph.signatures.entry(name).or_insert(copy);
        if merged.keys != copy.keys {
            merged.keys = signature::mix(merged.keys, copy.keys);
        }
    }
    shards::restart_partitions_on_change(&mut graph, &tables);
    let service_keys =
        rest.get_ref().get("service").map_or(0, |table| signature::of_table(table, ()));
    Ok(Plan { service, graph, process_state, config_outline, service_keys })
}

/// Refuses a config in which two receivers that merge their points share only some pipelines. Each
/// merged point is sent by only one of the receivers, so a pipeline with just one would lack points.
fn check_merges(graph: &Graph, tables: &[&PipelineTable]) -> Result<(), Diagnostic> {
    for (index, (name, receiver)) in graph.receivers.iter().enumerate() {
        let Some(what) = receiver.reads() else { continue };
        let pipelines = graph.fed_by(index);
        for (other_index, (other_name, other)) in graph.receivers.iter().enumerate() {
            let other_pipelines = graph.fed_by(other_index);
            if other.reads() == Some(what)
                && pipelines.iter().any(|pipeline| other_pipelines.contains(pipeline))
                && let Some(&alone) =
                    pipelines.iter().find(|pipeline| !other_pipelines.contains(pipeline))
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
