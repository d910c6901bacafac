//! The trait of a receiver's state that survives a restart or a reload.

use gpupipe_model::Timestamp;

/// A receiver's state, which the engine [keeps](crate::engine::Appender::keep) in the input log.
pub trait Stateful: Send {
    /// Loads the state that was last saved. On an error the state must be unchanged.
    fn restore(&mut self, state: &[u8], now: Timestamp) -> Result<(), String>;

    /// Returns the encoded state if it has changed. It is called after every batch and tick, so it
    /// must be cheap otherwise. The bytes are written to the log at once.
    fn checkpoint(&mut self) -> Option<Vec<u8>>;
}
