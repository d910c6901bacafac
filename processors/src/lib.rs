//! The processors, a module each. Each exports just its config, which builds it.

pub mod aggregate;
pub mod budget;
pub mod gpu_dialect;
pub mod relabel;

#[cfg(test)]
mod testing;
