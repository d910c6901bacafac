//! From a TOML file to a graph of built components. Every error points into the file.

pub(crate) mod diagnostic;
mod outline;
mod schema;
mod section;
mod service;
mod shards;
pub(crate) mod signature;
mod stages;
pub(crate) mod variables;

use std::collections::BTreeMap;

use diagnostic::Diagnostic;
pub(crate) use diagnostic::Source;
use gpupipe_pipeline::component::{Context, Processor};
use gpupipe_pipeline::engine::{Chain, Graph, Pipeline, Signature};
use gpupipe_pipeline::metrics::{Registry, Role};
use gpupipe_pipeline::shard::{KeyLabels, Shard};
use gpupipe_status::{Board, Layout, Watch};
pub(crate) use schema::schema;
use schemars::JsonSchema;
use section::Section;
pub(crate) use section::{Type, of};
use serde::Deserialize;
use serde::de::{IgnoredAny, IntoDeserializer};
pub(crate) use service::Service;
pub(crate) use stages::load_processors;
use toml::Spanned;
use toml::de::{DeTable, DeValue};

use crate::components::Table;

/// A TOML value that knows its place in the file.
type Value<'a> = Spanned<DeValue<'a>>;

type Names = Spanned<Vec<Spanned<String>>>;

#[derive(Clone, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, expecting = "a table with `receivers` and `exporters`")]
#[schemars(rename = "pipeline")]
struct PipelineTable {
    /// The receivers that feed it.
    #[schemars(with = "Vec<String>")]
    receivers: Names,
    /// Its processors, in order. Each pipeline has its own copy of their state.
    #[serde(default)]
    #[schemars(with = "Vec<String>")]
    processors: Vec<Spanned<String>>,
    /// The exporters that it feeds.
    #[schemars(with = "Vec<String>")]
    exporters: Names,
    /// The labels by which its input is split over replicas.
    sharded_by: Option<KeyLabels>,
}

impl PipelineTable {
    fn shard(&self, name: Option<String>) -> Shard {
        Shard { key: self.sharded_by.clone().unwrap_or_default().0, name, is_replayed: false }
    }

    fn chain(
        &self,
        pipeline: &str,
        section: &mut Section<'_, dyn Processor>,
        shard: &Shard,
        registry: &Registry,
        watch: Option<&Watch>,
    ) -> Result<Chain, Diagnostic> {
        let mut chain = Chain::default();
        for processor in &self.processors {
            let meter = registry.meter(Role::Processor, processor.get_ref()).within(pipeline);
            chain.push(section.build(processor, meter.clone(), shard)?, &meter);
        }
        if let Some(watch) = watch {
            chain.insert_observer(watch.place, watch.tap());
        }
        Ok(chain)
    }
}

/// The file, once the component tables have been taken out of it. They are listed so that a
/// misspelt one is told the right name.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct File {
    service: service::Table,
    status: gpupipe_status::Settings,
    #[serde(rename = "receivers")]
    _receivers: IgnoredAny,
    #[serde(rename = "processors")]
    _processors: IgnoredAny,
    #[serde(rename = "exporters")]
    _exporters: IgnoredAny,
    pipelines: BTreeMap<String, PipelineTable>,
}

/// What every config of a process reports to.
#[derive(Clone, Default)]
pub(crate) struct ProcessState {
    pub registry: Registry,
    pub board: Board,
}

/// Everything that a config describes, built and not started.
pub(crate) struct Plan {
    pub service: Service,
    pub graph: Graph,
    pub process_state: ProcessState,
    pub layout: Layout,
    /// A hash of `[service]`.
    pub service_keys: u64,
}

/// Builds what `source` describes. The error is ready to print.
pub(crate) fn plan(source: &Source) -> Result<Plan, String> {
    plan_with(source, ProcessState::default())
}

/// The same, for a process that runs already.
pub(crate) fn plan_with(source: &Source, process_state: ProcessState) -> Result<Plan, String> {
    build(source, process_state).map_err(|diagnostic| diagnostic.render(source))
}

fn build(source: &Source, process_state: ProcessState) -> Result<Plan, Diagnostic> {
    let (types, registry) = (Table::get(), &process_state.registry);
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
    let service = service.build(&context).map_err(|error| section::place(error, table))?;

    let table = rest.get_ref().get("status").unwrap_or(&rest);
    status.check().map_err(|error| section::place(error, table))?;

    let (mut graph, mut layout) = (Graph::default(), Layout::new(status));
    for (name, table) in &pipelines {
        let shard = table.shard(service.replica.clone());
        let outline = outline::of(name, table, (&receivers, &processors, &exporters));
        let watch = layout.add(outline, &process_state.board, registry, service.memory_limit);
        let chain = table.chain(name, &mut processors, &shard, registry, watch.as_ref())?;
        graph.pipelines.push(Pipeline {
            name: name.clone(),
            receivers: receivers.share(&table.receivers, &mut graph.receivers, registry)?,
            chain,
            blueprint: Some(shards::blueprint(source, (name, table), registry, watch)),
            exporters: exporters.share(&table.exporters, &mut graph.exporters, registry)?,
        });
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
    for (name, own) in processors.signatures {
        // A processor is built for each pipeline, and may have another shard in each.
        let merge = |known: &mut Signature| {
            known.keys = if known.keys == own.keys {
                own.keys
            } else {
                signature::mix(known.keys, own.keys)
            };
        };
        graph.signatures.entry(name).and_modify(merge).or_insert(own);
    }
    shards::tie_signatures(&mut graph, &tables);
    let service_keys = rest.get_ref().get("service").map_or(0, |table| signature::of(table, ()));
    Ok(Plan { service, graph, process_state, layout, service_keys })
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
