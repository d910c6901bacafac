//! What the GPU receivers have found, for the receivers that say who holds it.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use gpupipe_gpu::partition;
use gpupipe_model::Labels;
use gpupipe_pipeline::engine::Appender;
use parking_lot::Mutex;

use super::node::Node;
use super::{Instance, Kind, Out, PciAddress};

/// A hardware partition that can be given to a pod or a job.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Part {
    /// `None` on AMD, whose figures are all the card's.
    pub instance: Option<Instance>,
    pub compute_instance: Option<u32>,
    /// What device plugins call it. DCGM knows no such name.
    pub names: Vec<String>,
    /// Of the card's compute.
    pub share: f64,
}

impl Part {
    pub(crate) fn of(instance: &Instance, model: &str) -> Self {
        let share = partition::share(model, &instance.profile).unwrap_or_default();
        Self { instance: Some(instance.clone()), share, ..Self::default() }
    }
}

/// What one process has of a device.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Process {
    pub pid: u32,
    pub instance: Option<Instance>,
    pub bytes: Option<f64>,
    pub kernel_active: Option<f64>,
}

/// A card as it was last seen. It outlasts a fault, since a pod goes on holding a lost GPU.
#[derive(Clone, Debug, Default)]
pub(crate) struct Layout {
    /// The device labels.
    pub labels: Labels,
    pub uuid: String,
    pub index: Option<u32>,
    pub minor: Option<u32>,
    pub address: Option<PciAddress>,
    pub is_amd: bool,
    /// Empty unless it is partitioned.
    pub parts: Vec<Part>,
    /// `None` unless all of them have just been listed.
    pub processes: Option<Vec<Process>>,
}

/// Every card of the process's GPU receivers.
pub(crate) struct Census {
    pub cards: Vec<Layout>,
    /// Every receiver has had its first look, so a card that is missing is not merely late.
    pub is_complete: bool,
}

/// The pipelines that a node's receivers feed, and whether its cards are AMD's.
type Group = (Vec<usize>, bool);

/// Adds points to the batch of a GPU receiver that has found a change.
pub(crate) type Listener = Arc<dyn Fn(&Hardware, &mut Out<'_>) + Send + Sync>;

/// What all GPU receivers of an engine have in common.
#[derive(Default)]
pub(crate) struct Hardware {
    nodes: Mutex<Vec<(Group, Arc<Mutex<Node>>)>>,
    listeners: Mutex<Vec<(Vec<usize>, Listener)>>,
    /// Listing processes costs driver calls, so it waits until some GPU is shared.
    pub wants_processes: Arc<AtomicBool>,
}

impl Hardware {
    /// The node that `inlet`'s receiver reports to.
    pub(super) fn node(&self, appender: &Appender, kind: Kind) -> Arc<Mutex<Node>> {
        let (group, mut nodes) =
            ((appender.pipelines().to_vec(), kind == Kind::Amd), self.nodes.lock());
        let position = nodes.iter().position(|(known, _)| *known == group).unwrap_or_else(|| {
            nodes.push((group, Arc::default()));
            nodes.len() - 1
        });
        nodes[position].1.clone()
    }

    /// `None` if there is no GPU receiver.
    pub(crate) fn census(&self) -> Option<Census> {
        let nodes = self.nodes.lock();
        let mut census = Census { cards: Vec::new(), is_complete: true };
        for (_, node) in nodes.iter() {
            let node = node.lock();
            census.is_complete &= node.is_complete();
            for card in node.layouts() {
                if census.cards.iter().all(|known| known.uuid != card.uuid) {
                    census.cards.push(card);
                }
            }
        }
        (!nodes.is_empty()).then_some(census)
    }

    pub(crate) fn want_processes(&self, wanted: bool) {
        self.wants_processes.store(wanted, Relaxed);
    }

    /// `listener` hears the receivers that feed just the pipelines that `inlet` does. So a card's
    /// holders go out with its first readings.
    pub(crate) fn listen(&self, appender: &Appender, listener: Listener) {
        self.listeners.lock().push((appender.pipelines().to_vec(), listener));
    }

    /// No node may be locked.
    pub(super) fn announce(&self, appender: &Appender, out: &mut Out<'_>) {
        let listeners = self.listeners.lock();
        let own = listeners.iter().filter(|(pipelines, _)| pipelines == appender.pipelines());
        own.for_each(|(_, listener)| listener(self, out));
    }
}
