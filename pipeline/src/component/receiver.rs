//! The trait of components that bring points into gpupipe.

use super::task::{StartError, Stop, Task};
use crate::engine::Appender;

/// A source of points.
pub trait Receiver: Send {
    /// Opens the receiver's ports, files or drivers, and returns the task that feeds `appender`.
    fn start(self: Box<Self>, appender: Appender, stop: Stop) -> Result<Task, StartError>;

    /// Names the thing that this receiver reads, if other receivers can read the same thing.
    /// Receivers that name the same thing merge their points, and so must share all of their
    /// pipelines or none.
    fn reads(&self) -> Option<&'static str> {
        None
    }

    /// Whether the receiver calls [`Appender::keep`], and so needs a `state_dir`.
    fn has_state(&self) -> bool {
        false
    }

    /// Whether the receiver submits through [`Appender::partition`]. Such a receiver restarts when
    /// its pipelines change.
    fn is_partitioned(&self) -> bool {
        false
    }
}
