//! The stage that the engine puts before a pipeline's first processor that counts or keeps time. It
//! removes single timestamps from the future, and merges the copies that HA replicas send.
//!
//! | Module | What it owns |
//! |---|---|
//! | `clocks` | Holding points that are ahead of their source's clock |
//! | `routes` | Which series have replica labels, and what they become |
//! | `replicas` | The tables of merged series and targets, their bounds and their timers |
//! | `target` | Which replica's scrapes of a target are forwarded, at each time |
//! | `merging` | What happens to each point of a replica |
//! | `failover` | When a waiting point is forwarded, and when another replica takes over |
//! | `series` | The state of a merged series, and its output |
//! | `copies` | What is known of each replica's copy of a series |
//! | `splice` | Keeping counters and deltas right when a series changes replica |

mod clocks;
mod config;
mod copies;
mod failover;
mod kept_point;
mod merging;
mod metrics;
mod processor;
mod replicas;
mod routes;
mod series;
mod splice;
mod target;
#[cfg(test)]
mod tests;

pub use config::{Config, DEFAULT_REPLICA_LABELS};
