//! gpupipe's processors, one in each public module. A module exports the config type that builds its
//! processor, and at most what the `preview` and `explain` commands need besides.

pub mod aggregate;
pub mod budget;
pub mod delta_to_cumulative;
pub mod gpu_accounting;
pub mod gpu_diagnose;
pub mod gpu_dialect;
pub mod gpu_normalize;
pub mod intake;
pub mod limits;
pub mod relabel;

mod cards;
mod sample_time;
mod series_text;
mod sources;
mod stored;
#[cfg(test)]
mod testing;
mod value_type;
