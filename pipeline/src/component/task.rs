//! The work that components hand to the engine, and the error of a component that cannot start.

use std::pin::Pin;

pub use tokio_util::sync::CancellationToken as Stop;

use crate::metrics::Meter;

/// A component's background work. The task must end soon after its [`Stop`] is cancelled.
pub type Task = Pin<Box<dyn Future<Output = ()> + Send>>;

/// Work that runs after the engine's lock is released, and before the sender is acknowledged.
pub type Deferred = Box<dyn FnOnce() + Send>;

/// A future that gives true once some points have reached the stage that the caller asked about,
/// such as the disk or the backend.
pub type Receipt = Pin<Box<dyn Future<Output = bool> + Send>>;

/// A message for the user: why a component cannot start, and what to do about that.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct StartError(pub String);

impl StartError {
    /// Puts the failed component's kind and name in front of the message.
    pub(crate) fn in_component(self, meter: &Meter) -> Self {
        Self(format!("{} `{}`: {self}", meter.role().word(), meter.name()))
    }
}
