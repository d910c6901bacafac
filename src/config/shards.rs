//! Checks and builds the pipelines whose input is split over replicas or over a receiver's partitions.

use std::sync::Arc;

use gpupipe_pipeline::engine::{Chain, ChainFactory, Graph};
use gpupipe_pipeline::metrics::{Registry, Role};
use gpupipe_pipeline::shard::Shard;
use gpupipe_status::TapConfig;
use toml::de::DeTable;

use super::diagnostic::Diagnostic;
use super::pipeline::PipelineTable;
use super::section::Section;
use super::signature;
use super::source::Source;
use crate::components::ComponentTypes;

/// Returns a function that builds a partition's copy of the processors of the pipeline `name`. The
/// function keeps the config as it is now, so later edits to the file do not affect the copies.
pub(super) fn chain_factory(
    source: &Source,
    name: &str,
    table: &PipelineTable,
    replica_labels: &[String],
    registry: &Registry,
    tap_config: Option<TapConfig>,
) -> ChainFactory {
    let source = source.clone();
    let name = name.to_owned();
    let table = table.clone();
    let replica_labels = replica_labels.to_vec();
    let registry = registry.clone();
    Arc::new(move |partition| {
        let build = || -> Result<Chain, Diagnostic> {
            let mut root =
                DeTable::parse(&source.text).map_err(Diagnostic::of_syntax)?.into_inner();
            let mut section = Section::take(
                &mut root,
                Role::Processor,
                &ComponentTypes::get().processors,
                &source,
            )?;
            let shard = Shard { is_replayed: true, ..table.shard(Some(partition.into())) };
            table.build_chain(
                &name,
                &mut section,
                &shard,
                &replica_labels,
                &registry,
                tap_config.as_ref(),
            )
        };
        build().map_err(|diagnostic| diagnostic.render(&source))
    })
}

/// Refuses a pipeline in which the processors of several partitions could emit the same series.
pub(super) fn check(graph: &Graph, tables: &[&PipelineTable]) -> Result<(), Diagnostic> {
    for (pipeline, table) in graph.pipelines.iter().zip(tables) {
        let mut receivers = pipeline.receivers.iter().map(|&at| &graph.receivers[at]);
        let partitioned = receivers.find(|(_, receiver)| receiver.is_partitioned());
        let Some((name, _)) = partitioned else { continue };
        // State alone is no reason to refuse: a processor with no delay, such as
        // `delta_to_cumulative`, makes each output series from the input of one partition.
        if pipeline.chain.delay().is_zero() {
            continue;
        }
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

/// Adds the signatures of each pipeline's processors to the signature of the pipeline's partitioned
/// receivers. Such a receiver holds copies of the processors, and must restart when they change.
pub(super) fn restart_partitions_on_change(graph: &mut Graph, tables: &[&PipelineTable]) {
    for (receiver_index, (name, receiver)) in graph.receivers.iter().enumerate() {
        if !receiver.is_partitioned() {
            continue;
        }
        let mut pipelines = Vec::new();
        for index in graph.fed_by(receiver_index) {
            let mut processors = Vec::new();
            for processor in tables[index].processors.iter().map(|name| name.get_ref()) {
                let found = graph.signatures.get(&(Role::Processor, processor.clone()));
                processors.push((processor, found.map(|found| (found.kind, found.keys))));
            }
            pipelines.push((&graph.pipelines[index].name, processors));
        }
        if let Some(receiver) = graph.signatures.get_mut(&(Role::Receiver, name.clone())) {
            receiver.keys = signature::mix(receiver.keys, pipelines);
        }
    }
}
