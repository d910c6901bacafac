//! The processors, a module each. Each exports its config, which builds it, and at most what
//! `preview` and `explain` must know of it.

pub mod aggregate;
pub mod budget;
pub mod delta_to_cumulative;
pub mod gpu_accounting;
pub mod gpu_diagnose;
pub mod gpu_dialect;
pub mod gpu_normalize;
pub mod limits;
pub mod relabel;

mod cards;
mod handover;
mod nature;
mod sample_time;
mod spelling;
#[cfg(test)]
mod testing;
