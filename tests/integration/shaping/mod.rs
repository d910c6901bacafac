//! Tests of `budget`, `aggregate` and `relabel`, writing to a real Prometheus.

mod budget;
mod rollups;

use crate::support::backend::{REMOTE_WRITE_IN, relay};
use crate::support::peers::Prometheus;

/// The config of a gateway that relays remote write to Prometheus through one processor with these
/// `keys`.
fn gateway(prometheus: &Prometheus, processor: &str, keys: &str) -> String {
    let exporter =
        format!("[exporters.out]\ntype = 'remote_write'\nurl = '{}/api/v1/write'", prometheus.url);
    let pipeline = relay(REMOTE_WRITE_IN, &exporter);
    format!("{pipeline}processors = ['{processor}']\n[processors.{processor}]\n{keys}")
}
