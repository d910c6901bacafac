//! The process's queues, by exporter name.
//!
//! A queue outlives a reload: it passes to the exporter's successor, together with the send window
//! that is in flight.

use std::collections::{BTreeSet, HashMap};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Weak};

use gpupipe_pipeline::component::{ExporterContext, StartError, Stop, Undelivered};
use gpupipe_pipeline::disk::Folder;
use gpupipe_pipeline::metrics::Meter;
use gpupipe_wire::Encoder;
use parking_lot::Mutex;

use super::queue::{CURSOR, Queue};
use super::sender::SendWindow;
use super::settings::{DeliveryConfig, Limits};

/// A queue with everything that passes to the next exporter at a reload.
pub(super) struct QueueHandle {
    pub queue: Arc<Queue>,
    /// The send window. The running sender holds this lock, so only one sender runs at a time.
    pub window: tokio::sync::Mutex<SendWindow>,
    directory: Option<Arc<dyn Folder>>,
    owner: Mutex<Option<Owner>>,
}

/// The exporter that currently owns a queue.
#[derive(Clone)]
pub(super) struct Owner {
    pub meter: Meter,
    /// Cancelled to tell the exporter that a successor has taken its queue.
    pub retired: Stop,
    pub encoder: Arc<Mutex<Box<dyn Encoder>>>,
    pub is_file: bool,
}

impl Owner {
    /// Stops this exporter, and gives the running totals of its delta series to `successor`, which
    /// replaces it at a reload. Totals that restarted from zero would hide part of the next delta
    /// from PromQL's `increase()`.
    fn hand_over_to(&self, successor: &Self) {
        self.retired.cancel();
        if let Some(old_totals) = self.encoder.lock().totals()
            && let Some(new_totals) = successor.encoder.lock().totals()
        {
            new_totals.take_over(old_totals);
        }
    }
}

#[derive(Default)]
struct QueueRegistry(Mutex<HashMap<String, Weak<QueueHandle>>>);

impl QueueHandle {
    /// Finds the queue for an exporter: its running queue, or else that of the exporter which it
    /// replaces, running or on the disk, or else its own on the disk. The queue is not yet [taken
    /// over](Self::take_over), so the reload can still fail.
    pub(super) fn find(
        context: &ExporterContext,
        name: &str,
        config: &DeliveryConfig,
        meter: &Meter,
    ) -> Result<Arc<Self>, StartError> {
        let registry = context.shared.get::<QueueRegistry>();
        let path = context.queue_dir(name);
        let running = |name: &str| registry.0.lock().get(name)?.upgrade();
        if let Some(handle) = running(name) {
            return Ok(handle);
        }
        let open = |path| Self::open(context, path, config.settings.limits, meter);
        // Inherit the replaced exporter's queue only if both exporters write to a file, or neither
        // does. A `file` exporter that is added to look at the data must not take the points that
        // are waiting for a backend.
        let is_file = config.packing.is_file();
        if let Some(predecessor) = &context.predecessor
            && !path.as_deref().is_some_and(|path| has_records(context, path))
        {
            if let Some(handle) = running(predecessor) {
                if handle.owner.lock().as_ref().is_some_and(|old| old.is_file == is_file) {
                    return Ok(handle);
                }
            } else if let Some(old_path) = context.queue_dir(predecessor)
                && has_records(context, &old_path)
            {
                let handle = open(Some(old_path))?;
                if handle.queue.stored_packing().is_some_and(|old| old.is_file() == is_file) {
                    return Ok(handle);
                }
            }
        }
        open(path)
    }

    /// Opens the queue in the folder `path`, or one in memory.
    fn open(
        context: &ExporterContext,
        path: Option<PathBuf>,
        limits: Limits,
        meter: &Meter,
    ) -> Result<Arc<Self>, StartError> {
        let open = || {
            let directory = path.as_deref().map(|path| context.disk.folder(path)).transpose()?;
            let ExporterContext { disk, memory, .. } = context.clone();
            let queue = Queue::open(limits, disk, directory.clone(), memory, meter)?;
            let window = Default::default();
            Ok(Arc::new(Self { queue, window, directory, owner: Mutex::default() }))
        };
        open().map_err(|error: io::Error| {
            let path = path.unwrap_or_default();
            StartError(format!("cannot use {} ({error}). Check `state_dir`", path.display()))
        })
    }

    /// The shards for which `exporter` has a queue, running or on the disk.
    pub(super) fn shards(context: &ExporterContext, exporter: &str) -> BTreeSet<u64> {
        let registry = context.shared.get::<QueueRegistry>();
        let registry = registry.0.lock();
        let mut shards = BTreeSet::from_iter(context.stored_shards(exporter));
        for (name, handle) in registry.iter() {
            if handle.upgrade().is_some_and(|handle| handle.owner.lock().is_some())
                && let Some((_, suffix)) = name.rsplit_once('@')
                && let Ok(shard) = u64::from_str_radix(suffix, 16)
                && ExporterContext::shard_queue(exporter, shard) == *name
            {
                shards.insert(shard);
            }
        }
        shards
    }

    /// Gives the queue to `owner` under the name `queue`, and retires its previous owner.
    pub(super) fn take_over(
        self: &Arc<Self>,
        context: &ExporterContext,
        queue: &str,
        limits: Limits,
        owner: Owner,
    ) {
        let meter = &owner.meter;
        let previous = self.owner.lock().replace(owner.clone());
        let points = self.queue.assign(limits, meter);
        let registry = context.shared.get::<QueueRegistry>();
        let mut registry = registry.0.lock();
        registry.retain(|_, other| other.strong_count() > 0 && other.as_ptr() != Arc::as_ptr(self));
        registry.insert(queue.into(), Arc::downgrade(self));

        if let Some(previous) = previous {
            previous.hand_over_to(&owner);
            let old_name = previous.meter.name();
            if old_name == meter.name() {
                return;
            }
            previous.meter.dropped("rerouted").add(points);
            tracing::info!(parent: meter.span(), "taking over {points} points from `{old_name}`");
        } else if points > 0 {
            tracing::info!(parent: meter.span(), "{points} points were queued");
        }
        meter.recovered().add(points);
        if let Some(directory) = &self.directory
            && let Some(path) = context.queue_dir(queue)
            && path != directory.path()
            && let Err(error) = move_folder(context, &**directory, &path)
        {
            tracing::error!(
                parent: meter.span(),
                "cannot rename {} ({error}). Rename it to {} before the next start",
                directory.path().display(),
                path.display()
            );
        }
    }

    /// Closes the queue at shutdown, and logs and returns the points that are still undelivered.
    pub(super) fn close(&self, meter: &Meter) -> Undelivered {
        self.owner.lock().take();
        let Undelivered { points, lost } = self.queue.close();
        if lost > 0 {
            tracing::error!(parent: meter.span(), "stopping with {lost} points undelivered");
        }
        if let Some(directory) = &self.directory
            && points > lost
        {
            let kept = points - lost;
            tracing::warn!(
                parent: meter.span(),
                "{kept} points wait in {}",
                directory.path().display()
            );
        }
        Undelivered { points, lost }
    }
}

/// Whether `folder` holds more than the cursor, which an empty queue may leave behind.
fn has_records(context: &ExporterContext, folder: &Path) -> bool {
    context.disk.entries(folder).iter().any(|name| name != CURSOR)
}

/// Moves a queue to `path`, where an earlier queue may have left its cursor.
fn move_folder(context: &ExporterContext, folder: &dyn Folder, path: &Path) -> io::Result<()> {
    if context.disk.entries(path) == [CURSOR] {
        context.disk.folder(path)?.remove(CURSOR)?;
    }
    folder.rename(path)?;
    folder.sync()
}

/// Warns about shard queues on the disk, which an exporter that is no longer sharded does not
/// deliver.
pub(super) fn warn_of_shard_queues(context: &ExporterContext, meter: &Meter) {
    for shard in context.stored_shards(meter.name()) {
        if let Some(path) = context.queue_dir(&ExporterContext::shard_queue(meter.name(), shard))
            && has_records(context, &path)
        {
            tracing::warn!(
                parent: meter.span(),
                "{} is a shard's queue. To deliver it, write the endpoint as endpoints = [\"…\"], \
                 with shard_by = []",
                path.display()
            );
        }
    }
}
