//! The status page, and its data as JSON.
//!
//! A tap in each GPU pipeline copies the latest readings to the [`FleetState`], which outlasts
//! reloads. The views of the fleet, of one GPU and of the tenants read the fleet state. The views of
//! cardinality and of the pipelines read gpupipe's metrics registry. Nothing here changes a point: a
//! full fleet state only leaves GPUs off the page.

mod card;
mod clock;
mod device;
mod fleet_state;
pub mod last_errors;
mod memory;
mod outline;
mod server;
mod settings;
mod tap;
#[cfg(test)]
mod tests;
mod usage;
mod views;

pub use fleet_state::FleetState;
pub use outline::{ComponentOutline, ConfigOutline, PipelineOutline};
pub use server::Status;
pub use settings::Settings;
pub use tap::TapConfig;
pub use views::fleet::{Fleet, Gpu, Mean, Sums};
