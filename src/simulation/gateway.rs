//! Builds the shipped gateway, with its listener and its backend inside the process.

use std::path::Path;
use std::sync::Arc;

use gpupipe_exporters::remote_write;
use gpupipe_pipeline::component::{Receipt, Receiver, StartError, Stop, Task};
use gpupipe_pipeline::engine::Appender;
use gpupipe_pipeline::metrics::Role;
use parking_lot::Mutex;
use toml::Table;

use super::backend::Backend;
use super::clock::sleep;
use super::fleet::{WEB, WEB_SLOTS};
use crate::config::{Plan, ProcessState, Source, plan_with};

const SHIPPED: &str = include_str!("../../configs/gateway.toml");

/// The bits of the [`EDITS`] that move series between folds and slots, and so keep only the totals.
pub(super) const REFOLDING_EDITS: u16 = 0b11;

/// Changes of the config that must change no total.
const EDITS: [&str; 11] = [
    "processors.budget.shed = ['container', 'pod', 'unused']",
    "processors.budget.tenants.web = 15",
    "processors.gpu_normalize.owner_labels = ['unused']",
    "processors.gpu_accounting.expire_after = '2h'",
    "processors.gpu_diagnose.ecc_errors = 20",
    "processors.rollup.grace = '20s'",
    "processors.rollup.max_wait = '5m'",
    "processors.budget.max_series = 1_000_000",
    "processors.budget.max_series_per_tenant = 40_000",
    "exporters.backend.concurrency = 1",
    "exporters.backend.max_queue_size = '4MiB'",
];

/// Sets in `config` the keys that the TOML `text` has.
fn edit(config: &mut Table, text: &str) {
    merge(config, text.parse().unwrap());
}

fn merge(table: &mut Table, changes: Table) {
    for (key, change) in changes {
        match (table.get_mut(&key), change) {
            (Some(toml::Value::Table(inner)), toml::Value::Table(change)) => merge(inner, change),
            (_, change) => drop(table.insert(key, change)),
        }
    }
}

/// The shipped config, with a small budget for one tenant and the [`EDITS`] whose bits are set.
fn config(state_dir: &Path, edits: u16) -> Table {
    let mut config = SHIPPED.parse().unwrap();
    // Each pod has two series, and the limit includes a fold for each.
    let limit = 2 * WEB_SLOTS + 2;
    let own_keys = format!(
        "service = {{ state_dir = {state_dir:?}, replica = 'gateway' }}
         processors.budget = {{ tenants.{WEB} = {limit}, fold_reserve = 0.2 }}
         exporters.backend.url = 'http://backend.invalid'"
    );
    edit(&mut config, &own_keys);
    for (bit, text) in EDITS.iter().enumerate() {
        if edits >> bit & 1 == 1 {
            edit(&mut config, text);
        }
    }
    config
}

/// A receiver's port, which holds its appender while the receiver runs.
#[derive(Clone, Default)]
struct Port(Arc<Mutex<Option<Appender>>>);

impl Receiver for Port {
    fn start(self: Box<Self>, appender: Appender, stop: Stop) -> Result<Task, StartError> {
        Ok(Box::pin(async move {
            *self.0.lock() = Some(appender);
            stop.cancelled().await;
            *self.0.lock() = None;
        }))
    }
}

/// The connections of one process to its senders and its backend.
pub(super) struct Network {
    port: Port,
    backend: Arc<Mutex<Backend>>,
    /// Cancelled once the process has been killed. Nothing then leaves it.
    killed: Stop,
}

impl Network {
    pub(super) fn new(backend: Arc<Mutex<Backend>>, killed: Stop) -> Self {
        Self { port: Port::default(), backend, killed }
    }

    /// Builds the gateway's components. None of them opens a socket.
    pub(super) fn plan(&self, state_dir: &Path, edits: u16, process_state: ProcessState) -> Plan {
        let config = config(state_dir, edits);
        let source = Source::new("gateway.toml", config.to_string());
        let mut plan = plan_with(&source, process_state).unwrap_or_else(|error| panic!("{error}"));
        for (name, receiver) in &mut plan.graph.receivers {
            let port = if name == "remote_write" { self.port.clone() } else { Port::default() };
            *receiver = Box::new(port);
        }
        for (name, exporter) in &mut plan.graph.exporters {
            let mut keys = config["exporters"][&*name].as_table().unwrap().clone();
            keys.remove("type");
            let keys: remote_write::Config = keys.try_into().unwrap();
            let meter = plan.process_state.registry.meter(Role::Exporter, name);
            let (backend, killed) = (self.backend.clone(), self.killed.clone());
            let send =
                move |body| -> Receipt { Box::pin(push(body, backend.clone(), killed.clone())) };
            *exporter = keys.build_in_process(&meter, send).ok().unwrap();
        }
        plan
    }

    /// Gives the gateway an uncompressed request, and returns whether it was acknowledged.
    pub(super) async fn post(&self, request: &[u8]) -> bool {
        let Some(appender) = self.port.0.lock().clone() else { return false };
        let mut batch = appender.batch();
        let decoded = gpupipe_wire::remote_write::decode(request, &mut batch).unwrap();
        let submitted = appender.submit(batch, |batch, store| decoded.intern(batch, store)).await;
        submitted.is_ok() && !self.killed.is_cancelled()
    }
}

/// Carries a request to the backend, and its answer back.
async fn push(body: impl AsRef<[u8]>, backend: Arc<Mutex<Backend>>, killed: Stop) -> bool {
    if killed.is_cancelled() || backend.lock().is_down {
        return false;
    }
    backend.lock().store(body.as_ref());
    sleep(fastrand::i64(1..50)).await;
    true
}
