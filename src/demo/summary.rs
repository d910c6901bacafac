//! An exporter that prints who holds the simulated GPUs, and what they do with them.
//!
//! It makes the joins that a dashboard would make in PromQL. The simulator submits a node at a
//! time, so each join is within one batch.

use std::collections::{BTreeMap, HashMap};
use std::fmt::Write as _;
use std::io::Write as _;
use std::sync::Arc;
use std::time::Duration;

use gpupipe_gpu::catalogue::Field;
use gpupipe_pipeline::component::{Deferred, Exporter, StartError, Stop, Task};
use gpupipe_pipeline::ledger::{Count, Meter};
use gpupipe_pipeline::model::{Batch, Timestamp};
use gpupipe_pipeline::store::Store;
use parking_lot::Mutex;

const FIRST_AFTER: Duration = Duration::from_secs(1);
const EVERY: Duration = Duration::from_secs(10);
const IDLE_BELOW: f64 = 0.05;

/// Sums over a tenant's allocations, each weighted by its share of the card.
#[derive(Default)]
struct Usage {
    gpus: f64,
    engine: f64,
    sm: f64,
    idle: f64,
    watts: f64,
}

impl Usage {
    fn add(&mut self, other: &Self) {
        self.gpus += other.gpus;
        self.engine += other.engine;
        self.sm += other.sm;
        self.idle += other.idle;
        self.watts += other.watts;
    }
}

#[derive(Default)]
struct Node {
    gpus: u32,
    lost: u32,
    xids: f64,
    watts: f64,
    tenants: BTreeMap<String, Usage>,
}

type Nodes = Mutex<HashMap<String, Node>>;

pub(super) struct Summary {
    nodes: Arc<Nodes>,
    footer: String,
    sent: Count,
}

impl Summary {
    pub(super) fn new(footer: String, meter: &Meter) -> Self {
        Self { nodes: Arc::default(), footer, sent: meter.sent() }
    }
}

impl Exporter for Summary {
    fn start(&mut self, stop: Stop) -> Result<Task, StartError> {
        let (nodes, footer) = (self.nodes.clone(), self.footer.clone());
        Ok(Box::pin(async move {
            let mut wait = FIRST_AFTER;
            while stop.run_until_cancelled(tokio::time::sleep(wait)).await.is_some() {
                let table = table(&nodes.lock());
                writeln!(std::io::stdout(), "\n{table}\n{footer}").ok();
                wait = EVERY;
            }
        }))
    }

    fn write(&mut self, batch: &Batch, store: &Store, _: Timestamp) -> Option<Deferred> {
        self.sent.add(batch.len() as u64);
        let readings = |field: Field| {
            let values = batch.iter().filter_map(|p| Some((store.view(p.series), p.number()?)));
            values.filter(move |(series, _)| series.metric.name == field.row().name)
        };
        let of_device = |field, uuid: &str, instance: &str| {
            let mut found = readings(field).filter(|(s, _)| {
                s.label("gpu_uuid") == uuid && s.label("gpu_instance") == instance
            });
            found.next().map_or(0.0, |(_, value)| value)
        };
        let name = readings(Field::Up).next()?.0.label("node");
        let mut node = Node {
            gpus: readings(Field::Up).count() as u32,
            lost: readings(Field::Up).filter(|&(_, up)| up == 0.0).count() as u32,
            xids: readings(Field::XidErrors).map(|(_, count)| count).sum(),
            watts: readings(Field::Power).map(|(_, watts)| watts).sum(),
            tenants: BTreeMap::new(),
        };
        for (allocation, share) in readings(Field::Allocation) {
            let (uuid, instance) = (allocation.label("gpu_uuid"), allocation.label("gpu_instance"));
            let sm = of_device(Field::SmActive, uuid, instance);
            node.tenants.entry(allocation.label("namespace").into()).or_default().add(&Usage {
                gpus: share,
                engine: share * of_device(Field::EngineActive, uuid, instance),
                sm: share * sm,
                idle: share * f64::from(sm < IDLE_BELOW),
                watts: share * of_device(Field::Power, uuid, ""),
            });
        }
        self.nodes.lock().insert(name.into(), node);
        None
    }
}

fn table(nodes: &HashMap<String, Node>) -> String {
    let mut fleet = Node::default();
    for node in nodes.values() {
        fleet.gpus += node.gpus;
        fleet.lost += node.lost;
        fleet.xids += node.xids;
        fleet.watts += node.watts;
        for (tenant, usage) in &node.tenants {
            fleet.tenants.entry(tenant.clone()).or_default().add(usage);
        }
    }
    let Node { gpus, lost, xids, watts, tenants } = fleet;
    let mut out = format!(
        "Simulated fleet: {gpus} GPUs, {:.1} kW, {lost} lost, {xids} critical XIDs\n\n\
         tenant      GPUs held   look busy   SMs active   GPUs idle      power\n",
        watts / 1e3
    );
    for (tenant, Usage { gpus, engine, sm, idle, watts }) in tenants {
        let (engine, sm, kilowatts) = (100.0 * engine / gpus, 100.0 * sm / gpus, watts / 1e3);
        writeln!(
            out,
            "{tenant:<10}{gpus:>11.1}{engine:>11.0}%{sm:>12.0}%{idle:>12.1}{kilowatts:>8.1} kW"
        )
        .ok();
    }
    out
}
