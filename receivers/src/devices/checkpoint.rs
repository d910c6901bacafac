//! Carries a GPU receiver's XID counts, and the allocations of its `owner` key, over a restart or a
//! reload.

use std::sync::Arc;

use gpupipe_model::Timestamp;
use gpupipe_model::state::{read_plain, write_plain};
use gpupipe_pipeline::component::Stateful;
use parking_lot::Mutex;

use super::node::Node;
use super::stored::StoredNode;

/// The first byte of a checkpoint. The node follows, and then the allocations' own checkpoint. A
/// checkpoint of allocations alone is protobuf, which cannot begin with this byte.
const VERSION: u8 = 1;

/// A state that the engine can store.
pub(crate) type SharedState = Arc<Mutex<dyn Stateful>>;

/// The state that a GPU receiver gives the engine to keep.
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
