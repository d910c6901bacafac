//! Pipelines whose input is split: over replicas, or over a receiver's partitions.

use std::sync::Arc;

use gpupipe_pipeline::engine::{Blueprint, Chain, Graph};
use gpupipe_pipeline::metrics::{Registry, Role};
use gpupipe_pipeline::shard::Shard;
use gpupipe_status::Watch;
use toml::de::DeTable;

use super::diagnostic::Diagnostic;
use super::section::Section;
use super::{PipelineTable, Source, signature};
use crate::components::Table;

/// Builds the processors of the pipeline `name` from `source` as it is now.
pub(super) fn blueprint(
    source: &Source,
    (name, table): (&str, &PipelineTable),
    registry: &Registry,
    watch: Option<Watch>,
) -> Blueprint {
    let (source, name, table, registry) =
        (source.clone(), name.to_owned(), table.clone(), registry.clone());
    Arc::new(move |partition| {
        let build = || -> Result<Chain, Diagnostic> {
            let mut root =
                DeTable::parse(&source.text).map_err(Diagnostic::of_syntax)?.into_inner();
            let mut section =
                Section::take(&mut root, Role::Processor, &Table::get().processors, &source)?;
            let shard = Shard { is_replayed: true, ..table.shard(Some(partition.into())) };
            table.chain(&name, &mut section, &shard, &registry, watch.as_ref())
        };
        build().map_err(|diagnostic| diagnostic.render(&source))
    })
}

/// Refuses a pipeline whose results could come from several partitions at once, unannounced.
pub(super) fn check(graph: &Graph, tables: &[&PipelineTable]) -> Result<(), Diagnostic> {
    for (pipeline, table) in graph.pipelines.iter().zip(tables) {
        let mut receivers = pipeline.receivers.iter().map(|&at| &graph.receivers[at]);
        let partitioned = receivers.find(|(_, receiver)| receiver.is_partitioned());
        let Some((name, _)) = partitioned.filter(|_| !pipeline.chain.delay().is_zero()) else {
            continue;
        };
        let cause = format!("each partition of `{name}` has its own copy of the processors");
        let fix = if pipeline.receivers.len() > 1 {
            "their results could collide with the other receivers', so give it a pipeline of its own"
        } else if table.sharded_by.is_none() {
            "say how the topic is split, as in sharded_by = [\"node\"]: its senders' `shard_by`"
        } else {
            continue;
        };
        return Err(Diagnostic::new(table.receivers.span(), cause, fix));
    }
    Ok(())
}

/// Makes a change in a pipeline one of its partitioned receivers too, which hold the copies.
pub(super) fn tie_signatures(graph: &mut Graph, tables: &[&PipelineTable]) {
    for (at, (name, _)) in graph.receivers.iter().enumerate().filter(|own| own.1.1.is_partitioned())
    {
        let describe = |index: usize| {
            let (pipeline, table) = (&graph.pipelines[index], tables[index]);
            let processor = |name: &String| {
                let found = graph.signatures.get(&(Role::Processor, name.clone()));
                (name.clone(), found.map(|own| (own.kind, own.keys)))
            };
            let processors: Vec<_> =
                table.processors.iter().map(|name| processor(name.get_ref())).collect();
            (&pipeline.name, processors)
        };
        let pipelines: Vec<_> = graph.fed_by(at).into_iter().map(describe).collect();
        if let Some(own) = graph.signatures.get_mut(&(Role::Receiver, name.clone())) {
            own.keys = signature::mix(own.keys, pipelines);
        }
    }
}
