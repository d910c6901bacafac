//! The components and pipelines of one config, built and ready for the engine to start.

use std::collections::HashMap;

use super::pipeline::{Pipeline, names_fed_by};
use crate::component::{Exporter, Receiver};
use crate::metrics::Role;

/// A digest of a component's config, by which a reload tells whether the component has changed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Signature {
    /// The component's `type`.
    pub kind: &'static str,
    /// A hash of the component's keys, and of the files that those keys name.
    pub keys: u64,
}

/// The components of one config, built and not yet started.
#[derive(Default)]
pub struct Graph {
    /// Each receiver, with its name.
    pub receivers: Vec<(String, Box<dyn Receiver>)>,
    /// The pipelines, which refer to receivers and exporters by their positions in this graph.
    pub pipelines: Vec<Pipeline>,
    /// Each exporter, with its name.
    pub exporters: Vec<(String, Box<dyn Exporter>)>,
    /// Each component's signature. A component with no signature counts as changed at every reload.
    pub signatures: HashMap<(Role, String), Signature>,
}

/// A receiver that cooperates with other receivers through
/// [`Appender::shared`](super::Appender::shared). A change to one such receiver restarts them all.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct CoupledReceiver {
    pub name: String,
    signature: Option<Signature>,
    pipelines: Vec<String>,
}

impl Graph {
    /// Lists the positions of the pipelines that `receiver` feeds.
    pub fn fed_by(&self, receiver: usize) -> Vec<usize> {
        let feeds = |&index: &usize| self.pipelines[index].receivers.contains(&receiver);
        (0..self.pipelines.len()).filter(feeds).collect()
    }

    /// Whether any component has a queue or other state that a restart must not lose.
    pub(super) fn has_state(&self) -> bool {
        self.receivers.iter().any(|(_, receiver)| receiver.has_state())
            || self.pipelines.iter().any(|pipeline| pipeline.chain.has_state())
            || self.exporters.iter().any(|(_, exporter)| exporter.has_queue())
    }

    pub(super) fn signature(&self, role: Role, name: &str) -> Option<Signature> {
        self.signatures.get(&(role, name.to_owned())).copied()
    }

    /// Lists the receivers that can only restart together, sorted by name.
    pub(super) fn coupled_receivers(&self) -> Vec<CoupledReceiver> {
        let mut coupled = Vec::new();
        for (index, (name, receiver)) in self.receivers.iter().enumerate() {
            if receiver.reads().is_some() {
                coupled.push(CoupledReceiver {
                    name: name.clone(),
                    signature: self.signature(Role::Receiver, name),
                    pipelines: names_fed_by(&self.pipelines, index),
                });
            }
        }
        coupled.sort();
        coupled
    }
}
