//! The trait of components whose state survives a restart.

use gpupipe_model::Timestamp;

/// A component whose state the engine checkpoints under `state_dir`, if the config has that key.
pub trait Stateful: Send {
    /// Tells the component that its state will be stored. Called before any other method.
    fn attach(&mut self) {}

    /// Tells the component that a reload is removing it, so nothing will restore its state. Called
    /// before the component's final flush.
    fn detach(&mut self) {}

    /// Loads the state that an earlier process stored. On an error the component must be unchanged.
    fn restore(&mut self, state: &[u8], now: Timestamp) -> Result<(), String>;

    /// Returns the encoded state, if a checkpoint is due. Called after each tick and after the flush.
    ///
    /// The checkpoint is on the disk before the component's next tick. So output that is held back
    /// until that tick is never ahead of the stored state.
    fn checkpoint(&mut self) -> Option<Vec<u8>>;
}
