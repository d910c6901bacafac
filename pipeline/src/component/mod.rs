//! The traits of the three kinds of component: receivers, processors and exporters.
//!
//! A component's config type builds the component. Building touches neither the network nor a GPU,
//! so `gpupipe check` is just a build; `start` does the rest.

mod build;
mod exporter;
mod processor;
mod receiver;
mod stateful;
mod task;

pub use build::{Config, Context};
pub use exporter::{Exporter, ExporterContext, Stamp, Undelivered};
pub use processor::Processor;
pub use receiver::Receiver;
pub use stateful::Stateful;
pub use task::{Deferred, Receipt, StartError, Stop, Task};
