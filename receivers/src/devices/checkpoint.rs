//! Carries a GPU receiver's XID counts, and the allocations of its `owner` key, over a restart or a
//! reload.

use std::collections::BTreeMap;
use std::sync::Arc;

use gpupipe_model::Timestamp;
use gpupipe_model::state::{read_plain, write_plain};
use gpupipe_pipeline::component::{StartError, Stateful};
use gpupipe_pipeline::engine::Appender;
use parking_lot::Mutex;

use super::node::Node;
use super::stored::StoredNode;

/// The first byte of a checkpoint. The node follows, and then the allocations' own checkpoint. A
/// checkpoint of allocations alone is protobuf, which cannot begin with this byte.
const VERSION: u8 = 1;

/// A state that the engine can store.
pub(crate) type SharedState = Arc<Mutex<dyn Stateful>>;

/// The node that each GPU receiver last reported to, by the receiver's name. This outlasts a reload.
#[derive(Default)]
struct LastNodes(Mutex<BTreeMap<String, Arc<Mutex<Node>>>>);

/// Gives `node` the counts that this receiver had before a restart or a reload, and has the engine
/// store them from now on, together with the `allocations`.
pub(super) fn keep(
    node: &Arc<Mutex<Node>>,
    allocations: Option<SharedState>,
    appender: &Appender,
) -> Result<(), StartError> {
    appender.keep(Arc::new(Mutex::new(Checkpoint::new(node.clone(), allocations))))?;
    let last_nodes = appender.process_state().get::<LastNodes>();
    let previous = last_nodes.0.lock().insert(appender.meter().name().into(), node.clone());
    if let Some(previous) = previous {
        let stored = previous.lock().stored();
        node.lock().restore(stored);
    }
    Ok(())
}

pub(super) struct Checkpoint {
    node: Arc<Mutex<Node>>,
    allocations: Option<SharedState>,
    /// The node's revision at the last checkpoint.
    revision: u64,
    /// The allocations' latest checkpoint.
    allocation_bytes: Vec<u8>,
}

impl Checkpoint {
    pub(super) fn new(node: Arc<Mutex<Node>>, allocations: Option<SharedState>) -> Self {
        Self { node, allocations, revision: 0, allocation_bytes: Vec::new() }
    }
}

impl Stateful for Checkpoint {
    fn restore(&mut self, state: &[u8], now: Timestamp) -> Result<(), String> {
        let mut node = StoredNode::default();
        let mut rest = state;
        if let Some(bytes) = state.strip_prefix(&[VERSION]) {
            rest = bytes;
            node = read_plain(&mut rest).map_err(|error| error.to_string())?;
        }
        if let Some(allocations) = &self.allocations {
            allocations.lock().restore(rest, now)?;
            self.allocation_bytes = rest.to_vec();
        }
        self.node.lock().restore(node);
        Ok(())
    }

    fn checkpoint(&mut self) -> Option<Vec<u8>> {
        let allocations = self.allocations.as_ref().and_then(|table| table.lock().checkpoint());
        let node = self.node.lock();
        match allocations {
            Some(bytes) => self.allocation_bytes = bytes,
            None if node.revision() == self.revision => return None,
            None => {}
        }
        self.revision = node.revision();
        let mut state = vec![VERSION];
        write_plain(&node.stored(), &mut state).ok()?;
        state.extend(&self.allocation_bytes);
        Some(state)
    }
}
