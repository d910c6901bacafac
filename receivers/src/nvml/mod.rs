//! Reads NVIDIA GPUs through NVML, which is loaded at run time.
//!
//! A driver call can hang and cannot be cancelled, so all calls are on a thread of their own, and
//! no round starts while the last is unfinished. A reading that is missing or late gives no point,
//! and the series gets a stale marker: never a 0, and never the old value.

mod driver;

use std::path::PathBuf;
use std::time::Duration;

use driver::{Driver, Gpu, Identity};
use gpupipe_gpu::catalogue::Field;
use gpupipe_gpu::{Card, Subject};
use gpupipe_pipeline::component::{self, Context, Receiver, StartError, Stop, Task};
use gpupipe_pipeline::config::{ConfigError, Period};
use gpupipe_pipeline::engine::Inlet;
use gpupipe_pipeline::ledger::{Count, Meter};
use gpupipe_pipeline::model::{Batch, Timestamp};
use gpupipe_pipeline::store::Store;
use serde::Deserialize;
use tokio::sync::mpsc;

use crate::schedule::Schedule;

/// How long a round may take before its GPUs count as down. Loading the driver is the slow part.
const DEADLINE: Duration = Duration::from_secs(10);

/// `type = "nvml"`
#[derive(Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    /// The time between readings.
    interval: Period,
    /// The library: a path, or a file name for the system's loader to find.
    library: PathBuf,
    /// The `node` label. By default `$NODE_NAME`, or else the host name.
    node: Option<String>,
}

impl Default for Config {
    fn default() -> Self {
        Self { interval: Period::seconds(10), library: "libnvidia-ml.so.1".into(), node: None }
    }
}

impl component::Config<dyn Receiver> for Config {
    fn build(mut self, context: &Context<'_>) -> Result<Box<dyn Receiver>, ConfigError> {
        if self.library.components().count() > 1 {
            self.library = context.resolve(&self.library);
        }
        Ok(Box::new(self))
    }
}

fn node_name() -> String {
    let named = std::env::var("NODE_NAME").ok().filter(|name| !name.is_empty());
    let host = || std::fs::read_to_string("/proc/sys/kernel/hostname").unwrap_or_default();
    named.unwrap_or_else(host).trim().to_owned()
}

impl Receiver for Config {
    fn start(self: Box<Self>, inlet: Inlet, stop: Stop) -> Result<Task, StartError> {
        let Self { interval, library, node } = *self;
        let mut worker = Worker::spawn(library)?;
        let mut node = Node::new(node.unwrap_or_else(node_name), inlet.meter());
        Ok(Box::pin(async move {
            let mut schedule = Schedule::new(interval.0, Duration::ZERO, stop.clone());
            while let Some(now) = schedule.next().await {
                let round = async {
                    let gpus = node.check(worker.read().await, inlet.meter());
                    let fill =
                        |batch: &mut _, store: &mut _, _: &_| node.report(gpus, now, batch, store);
                    inlet.submit_snapshot(0, now, inlet.batch(), fill).await;
                };
                stop.run_until_cancelled(round).await;
            }
        }))
    }
}

type Round = Result<Vec<Gpu>, String>;

/// The thread that talks to the driver. It ends when this is dropped and its call has returned.
struct Worker {
    requests: std::sync::mpsc::Sender<()>,
    rounds: mpsc::Receiver<Round>,
    overdue: bool,
}

impl Worker {
    fn spawn(library: PathBuf) -> Result<Self, StartError> {
        let (requests, inbox) = std::sync::mpsc::channel();
        let (outbox, rounds) = mpsc::channel(1);
        let work = move || {
            let mut driver = Driver::new(library);
            while inbox.recv().is_ok() && outbox.blocking_send(driver.read()).is_ok() {}
        };
        let spawned = std::thread::Builder::new().name("nvml".into()).spawn(work);
        spawned.map_err(|error| StartError(format!("cannot start a thread: {error}")))?;
        Ok(Self { requests, rounds, overdue: false })
    }

    async fn read(&mut self) -> Round {
        let stuck = || "the driver does not answer. Look for XID errors in `dmesg`".to_owned();
        // An overdue round's readings are too old to use.
        if self.overdue && self.rounds.try_recv().is_err() {
            return Err(stuck());
        }
        self.requests.send(()).map_err(|_| stuck())?;
        let round = tokio::time::timeout(DEADLINE, self.rounds.recv()).await.ok().flatten();
        self.overdue = round.is_none();
        round.ok_or_else(stuck)?
    }
}

/// A GPU that has been seen, which stays known so that it can be reported as lost.
struct Known {
    identity: Identity,
    device: Subject,
    info: Subject,
}

struct Node {
    name: String,
    /// By index.
    gpus: Vec<Option<Known>>,
    failure: Option<String>,
    driver_up: Count,
    failed: Count,
    unsupported: Count,
    out_of_range: Count,
}

impl Node {
    fn new(name: String, meter: &Meter) -> Self {
        let help = "GPU readings that gave no point.";
        let missing = |why| meter.count("gpupipe_readings_missing_total", help, &[("reason", why)]);
        Self {
            name,
            gpus: Vec::new(),
            failure: None,
            driver_up: meter.count("gpupipe_driver_up", "1 if the GPU driver answers.", &[]),
            failed: missing("failed"),
            unsupported: missing("unsupported"),
            out_of_range: missing("out_of_range"),
        }
    }

    /// Logs a change in the driver's state, and gives the GPUs that it listed.
    fn check(&mut self, round: Round, meter: &Meter) -> Vec<Gpu> {
        let (name, was_up) = (meter.name(), self.driver_up.get() == 1);
        match &round {
            Ok(gpus) if !was_up => {
                tracing::info!("receiver `{name}`: reading {} GPUs", gpus.len());
                self.driver_up.add(1);
            }
            Err(cause) if self.failure.as_ref() != Some(cause) => {
                tracing::error!("receiver `{name}`: {cause}. It will keep trying");
                self.driver_up.subtract(was_up.into());
            }
            _ => {}
        }
        self.failure = round.as_ref().err().cloned();
        round.unwrap_or_default()
    }

    fn report(&mut self, gpus: Vec<Gpu>, now: Timestamp, batch: &mut Batch, store: &mut Store) {
        self.gpus.resize_with(self.gpus.len().max(gpus.len()), || None);
        // A card that comes back under another index is not also lost under its old one.
        for (index, known) in self.gpus.iter_mut().enumerate() {
            let uuids = gpus.iter().map(|gpu| gpu.identity.as_ref().map(|identity| &identity.uuid));
            known.take_if(|known| {
                uuids
                    .enumerate()
                    .any(|(at, uuid)| at != index && uuid == Some(&known.identity.uuid))
            });
        }
        let mut gpus = gpus.into_iter();
        for (index, known) in (0..).zip(&mut self.gpus) {
            let Gpu { identity, up, readings } = gpus.next().unwrap_or_default();
            if let Some(identity) = identity
                && known.as_ref().is_none_or(|known| known.identity != identity)
            {
                *known = Some(Known::new(&self.name, index, identity));
            }
            // A GPU that was lost before its first reading has only its index.
            let known =
                known.get_or_insert_with(|| Known::new(&self.name, index, Identity::default()));
            known.device.report(Field::Up, up.into(), now, batch, store);
            known.info.report(Field::Info, 1.0, now, batch, store);
            for (field, reading) in readings {
                match reading {
                    Ok(value) if known.device.report(field, value, now, batch, store) => {}
                    Ok(_) => self.out_of_range.add(1),
                    Err(driver::Missing::Unsupported) => self.unsupported.add(1),
                    Err(driver::Missing::Failed | driver::Missing::Lost) => self.failed.add(1),
                }
            }
        }
    }
}

impl Known {
    fn new(node: &str, index: u32, identity: Identity) -> Self {
        let Identity { uuid, model, pci_bus_id, driver_version } = identity.clone();
        let device = Card { node: node.into(), index, uuid, model }.subject();
        let info = device.with(&[
            ("vendor", "nvidia"),
            ("driver_version", &driver_version),
            ("pci_bus_id", &pci_bus_id),
        ]);
        Self { identity, device, info }
    }
}
