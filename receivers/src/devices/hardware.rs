//! The cards that all GPU receivers have found, shared with the receivers that find their holders.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use gpupipe_pipeline::engine::Appender;
use parking_lot::Mutex;

use super::driver::Kind;
use super::layout::Layout;
use super::node::Node;
use super::series::Output;

/// Every card that the process's GPU receivers have found.
pub(crate) struct CardList {
    pub cards: Vec<Layout>,
    /// Whether every receiver has read each of its GPUs once. If so, a card that is missing from
    /// the list is not merely late.
    pub is_complete: bool,
}

/// The node shared by the receivers that feed the same pipelines and read the same vendor's cards.
struct Group {
    pipelines: Vec<usize>,
    is_amd: bool,
    node: Arc<Mutex<Node>>,
}

/// A callback that adds points to a GPU receiver's batch when the receiver's cards have changed.
pub(crate) type OnChange = Arc<dyn Fn(&Hardware, &mut Output<'_>) + Send + Sync>;

struct Listener {
    pipelines: Vec<usize>,
    on_change: OnChange,
}

/// The state that all GPU receivers of an engine share.
#[derive(Default)]
pub(crate) struct Hardware {
    groups: Mutex<Vec<Group>>,
    listeners: Mutex<Vec<Listener>>,
    /// Whether GPU receivers should list processes. Listing costs driver calls, so this is set
    /// only while some GPU is shared.
    pub wants_processes: Arc<AtomicBool>,
}

impl Hardware {
    /// The node that the receiver with this `appender` reports to.
    pub(super) fn node(&self, appender: &Appender, kind: Kind) -> Arc<Mutex<Node>> {
        let pipelines = appender.pipelines();
        let is_amd = kind == Kind::Amd;
        let mut groups = self.groups.lock();
        for group in groups.iter() {
            if group.pipelines == pipelines && group.is_amd == is_amd {
                return group.node.clone();
            }
        }
        let node = Arc::<Mutex<Node>>::default();
        groups.push(Group { pipelines: pipelines.to_vec(), is_amd, node: node.clone() });
        node
    }

    /// Lists every known card once. Returns `None` if the config has no GPU receiver.
    pub(crate) fn list_cards(&self) -> Option<CardList> {
        let groups = self.groups.lock();
        if groups.is_empty() {
            return None;
        }
        let mut list = CardList { cards: Vec::new(), is_complete: true };
        for group in groups.iter() {
            let node = group.node.lock();
            list.is_complete &= node.is_complete();
            for card in node.layouts() {
                if list.cards.iter().all(|known| known.uuid != card.uuid) {
                    list.cards.push(card);
                }
            }
        }
        Some(list)
    }

    pub(crate) fn want_processes(&self, wanted: bool) {
        self.wants_processes.store(wanted, Relaxed);
    }

    /// Registers a callback for changes found by the GPU receivers that feed exactly the pipelines
    /// that `appender` feeds. A card's holders can then go out with the card's first readings.
    pub(crate) fn listen(&self, appender: &Appender, on_change: OnChange) {
        let pipelines = appender.pipelines().to_vec();
        self.listeners.lock().push(Listener { pipelines, on_change });
    }

    /// Runs the callbacks registered for the pipelines of `appender`. The caller must hold no
    /// node's lock, since the callbacks list the cards.
    pub(super) fn notify_listeners(&self, appender: &Appender, out: &mut Output<'_>) {
        for listener in self.listeners.lock().iter() {
            if listener.pipelines == appender.pipelines() {
                (listener.on_change)(self, out);
            }
        }
    }
}
