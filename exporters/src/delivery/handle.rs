//! The process's queues, by exporter. A queue outlasts a reload, and passes to its exporter's
//! successor with the round that is being sent.

use std::collections::{BTreeSet, HashMap};
use std::sync::{Arc, Weak};

use gpupipe_pipeline::component::{ExporterContext, StartError, Stop};
use gpupipe_pipeline::metrics::Meter;
use gpupipe_wire::Encoder;
use parking_lot::Mutex;

use super::DeliveryConfig;
use super::queue::{Directory, Folder, Limits, Queue};
use super::sender::SendWindow;

pub(super) struct QueueHandle {
    pub queue: Arc<Queue>,
    /// Held by the sender.
    pub window: tokio::sync::Mutex<SendWindow>,
    directory: Option<Arc<Directory>>,
    owner: Mutex<Option<Owner>>,
}

/// The exporter that has a queue.
#[derive(Clone)]
pub(super) struct Owner {
    pub meter: Meter,
    /// Tells it to let go.
    pub retired: Stop,
    pub encoder: Arc<Mutex<Box<dyn Encoder>>>,
    pub is_file: bool,
}

impl Owner {
    /// Totals that began again would hide a part of the next delta from `increase()`.
    fn hand_over_to(&self, successor: &Self) {
        self.retired.cancel();
        if let Some((own, next)) =
            self.encoder.lock().totals().zip(successor.encoder.lock().totals())
        {
            std::mem::swap(own, next);
        }
    }
}

#[derive(Default)]
struct QueueRegistry(Mutex<HashMap<String, Weak<QueueHandle>>>);

impl QueueHandle {
    /// The queue that the exporter has had, or its predecessor's, or else what is on the disk. It
    /// is not yet [taken over](Self::take_over), so a reload can still fail.
    pub(super) fn find(
        context: &ExporterContext,
        name: &str,
        config: &DeliveryConfig,
        meter: &Meter,
    ) -> Result<Arc<Self>, StartError> {
        let (registry, path) = (context.shared.get::<QueueRegistry>(), context.queue_dir(name));
        let running = |name: &str| registry.0.lock().get(name)?.upgrade();
        let has_files = || path.iter().flat_map(std::fs::read_dir).flatten().next().is_some();
        // A file that is added for a look at the data must not swallow a backend's backlog.
        let is_alike = |handle: &Arc<Self>| {
            handle.owner.lock().as_ref().is_some_and(|own| own.is_file == config.packing.is_file())
        };
        let inherited =
            || running(context.predecessor.as_deref().filter(|_| !has_files())?).filter(is_alike);
        if let Some(handle) = running(name).or_else(inherited) {
            return Ok(handle);
        }
        let open = || {
            let directory = path.clone().map(Directory::create).transpose()?.map(Arc::new);
            let folder = directory.clone().map(|own| own as Arc<dyn Folder>);
            let queue = Queue::open(config.settings.limits, folder, context.memory.clone(), meter)?;
            Ok(Arc::new(Self {
                queue,
                window: Default::default(),
                directory,
                owner: Mutex::default(),
            }))
        };
        open().map_err(|error: std::io::Error| {
            let path = path.unwrap_or_default();
            StartError(format!("cannot use {} ({error}). Check `state_dir`", path.display()))
        })
    }

    /// The shards for which `exporter` has a queue, running or on the disk.
    pub(super) fn shards(context: &ExporterContext, exporter: &str) -> BTreeSet<u64> {
        let registry = context.shared.get::<QueueRegistry>();
        let registry = registry.0.lock();
        let is_owned = |handle: Arc<Self>| handle.owner.lock().is_some();
        let running = registry.iter().filter(|(_, handle)| handle.upgrade().is_some_and(is_owned));
        let running = running.filter_map(|(name, _)| {
            let shard = u64::from_str_radix(name.rsplit_once('@')?.1, 16).ok()?;
            (ExporterContext::shard_queue(exporter, shard) == *name).then_some(shard)
        });
        running.chain(context.stored_shards(exporter)).collect()
    }

    /// Makes it the queue of `owner`, who calls it `queue`.
    pub(super) fn take_over(
        self: &Arc<Self>,
        context: &ExporterContext,
        queue: &str,
        limits: Limits,
        owner: Owner,
    ) {
        let (meter, name) = (&owner.meter, owner.meter.name());
        let before = self.owner.lock().replace(owner.clone());
        let points = self.queue.assign(limits, meter);
        let registry = context.shared.get::<QueueRegistry>();
        let mut registry = registry.0.lock();
        registry.retain(|_, own| own.strong_count() > 0 && own.as_ptr() != Arc::as_ptr(self));
        registry.insert(queue.into(), Arc::downgrade(self));

        let help = "Points that a queue took up from an earlier process or exporter.";
        let recovered = meter.counter("gpupipe_points_recovered_total", help, &[]);
        match before.inspect(|own| own.hand_over_to(&owner)).map(|own| own.meter) {
            Some(before) if before.name() == name => return,
            Some(before) => {
                before.dropped("rerouted").add(points);
                tracing::info!(
                    "exporter `{name}`: taking over {points} points from `{}`",
                    before.name()
                );
                if let Some((directory, path)) =
                    self.directory.as_ref().zip(context.queue_dir(queue))
                    && let Err(error) = directory.rename(&path)
                {
                    let old = directory.path();
                    tracing::error!(
                        "exporter `{name}`: cannot rename {} ({error}). Rename it to {} before the \
                         next start",
                        old.display(),
                        path.display()
                    );
                }
            }
            None if points > 0 => tracing::info!("exporter `{name}`: {points} points were queued"),
            None => {}
        }
        recovered.add(points);
    }

    /// Says what is left. Returns how many points that is, and how many of them are lost.
    pub(super) fn close(&self, name: &str) -> (u64, u64) {
        self.owner.lock().take();
        let (points, lost) = self.queue.close();
        if lost > 0 {
            tracing::error!("exporter `{name}`: stopping with {lost} points undelivered");
        }
        if let Some(directory) = self.directory.as_ref().filter(|_| points > lost) {
            let (kept, path) = (points - lost, directory.path());
            tracing::warn!("exporter `{name}`: {kept} points wait in {}", path.display());
        }
        (points, lost)
    }
}
