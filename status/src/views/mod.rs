//! The JSON views under `/api/v1/`. Their keys, which docs/status.md lists, must never be removed.

pub(crate) mod cardinality;
pub(crate) mod fleet;
pub(crate) mod gpu;
pub(crate) mod pipeline;
pub(crate) mod tenants;
mod values;
