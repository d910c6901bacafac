//! The exporter that encodes batches into a queue, and runs a sender to empty the queue.

use std::sync::Arc;

use gpupipe_model::store::{SeriesId, Store};
use gpupipe_model::{Batch, Timestamp};
use gpupipe_pipeline::component::{
    Deferred, Exporter, ExporterContext, Receipt, StartError, Stop, Task, Undelivered,
};
use gpupipe_pipeline::metrics::Meter;
use gpupipe_wire::Encoder;
use gpupipe_wire::compress::{Compression, Part};
use gpupipe_wire::remote_write::Recompressor;
use parking_lot::Mutex;

use super::block::{Block, Packing};
use super::context::SenderContext;
use super::handle::{Owner, QueueHandle, warn_of_shard_queues};
use super::queue::Queue;
use super::sender;
use super::settings::{DeliveryConfig, Settings};
use super::transport::Transport;
use crate::losses::Losses;

/// The most chunks of one batch that may wait for compression. Further chunks are compressed at
/// once, so that a huge batch is never all in memory uncompressed.
const MAX_DEFERRED: usize = 8;

/// An exporter made of an encoder, a queue and a transport. `C` opens the transport.
pub(crate) struct Delivery<C> {
    /// The encoder. It is shared so that the exporter which replaces this one at a reload can take
    /// over the running totals of delta series.
    encoder: Arc<Mutex<Box<dyn Encoder>>>,
    recompressor: Arc<Recompressor>,
    config: DeliveryConfig,
    connect: C,
    /// The shard that the queue belongs to, if this is part of a sharded exporter.
    shard: Option<u64>,
    /// The queue, once the exporter has been opened.
    handle: Option<(Arc<QueueHandle>, ExporterContext)>,
    /// Cancelled when a reload replaces this exporter, and the new exporter takes over the queue.
    pub(super) retired: Stop,
    meter: Meter,
    losses: Losses,
}

impl<C> Delivery<C> {
    pub(crate) fn new(
        meter: &Meter,
        settings: Settings,
        encoder: impl Fn() -> Box<dyn Encoder> + Send + Sync + 'static,
        packing: Packing,
        connect: C,
    ) -> Self {
        let config = DeliveryConfig { settings, packing, encoder: Arc::new(encoder) };
        Self::for_shard(meter, config, None, connect)
    }

    pub(super) fn for_shard(
        meter: &Meter,
        config: DeliveryConfig,
        shard: Option<u64>,
        connect: C,
    ) -> Self {
        Self {
            encoder: Arc::new(Mutex::new((config.encoder)())),
            recompressor: Arc::default(),
            config,
            connect,
            shard,
            handle: None,
            retired: Stop::new(),
            meter: meter.clone(),
            losses: Losses::new(meter),
        }
    }

    pub(super) fn handle(&self) -> Option<&Arc<QueueHandle>> {
        self.handle.as_ref().map(|(handle, _)| handle)
    }

    pub(super) fn queue_name(&self) -> String {
        let name = self.meter.name();
        self.shard.map_or_else(|| name.into(), |shard| ExporterContext::shard_queue(name, shard))
    }

    pub(super) fn find_queue(&mut self, context: &ExporterContext) -> Result<(), StartError> {
        if self.config.settings.limits.fsync && context.state_dir.is_none() {
            return Err(StartError("`fsync` needs a `state_dir` under [service]".into()));
        }
        let handle = QueueHandle::find(context, &self.queue_name(), &self.config, &self.meter)?;
        self.handle = Some((handle, context.clone()));
        Ok(())
    }
}

impl<C, T> Exporter for Delivery<C>
where
    C: FnMut() -> Result<T, StartError> + Send,
    T: Transport,
{
    fn open(&mut self, context: &ExporterContext) -> Result<(), StartError> {
        warn_of_shard_queues(context, &self.meter);
        self.find_queue(context)
    }

    fn start(&mut self, stop: Stop) -> Result<Task, StartError> {
        let handle = self.handle().cloned().ok_or_else(|| StartError("it is not open".into()))?;
        let transports = (0..self.config.settings.concurrency).map(|_| (self.connect)());
        let transports = transports.collect::<Result<_, _>>()?;
        let context = SenderContext::new(
            handle.queue.clone(),
            self.config.clone(),
            &self.meter,
            stop.clone(),
            self.retired.clone(),
        );
        Ok(Box::pin(async move {
            let send =
                async { sender::run(context, transports, &mut *handle.window.lock().await).await };
            tokio::select! {
                () = send => {}
                () = handle.queue.clone().maintain_disk() => {}
            }
            drop(handle);
            stop.cancelled().await;
        }))
    }

    fn commit(&mut self) {
        if let Some((handle, context)) = &self.handle {
            let owner = Owner {
                meter: self.meter.clone(),
                retired: self.retired.clone(),
                encoder: self.encoder.clone(),
                is_file: self.config.packing.is_file(),
            };
            handle.take_over(context, &self.queue_name(), self.config.settings.limits, owner);
            Queue::register_gauges([&handle.queue], &self.meter);
        }
    }

    fn has_queue(&self) -> bool {
        true
    }

    fn has_room(&self) -> bool {
        self.handle().is_some_and(|handle| handle.queue.has_room())
    }

    fn write(&mut self, batch: &Batch, store: &Store, now: Timestamp) -> Option<Deferred> {
        let queue = self.handle()?.queue.clone();
        let packing = self.config.packing;
        let mut encoder = self.encoder.lock();
        let mut deferred = Vec::<Deferred>::new();
        let mut defer = |finish: Deferred| {
            deferred.push(finish);
            if deferred.len() > MAX_DEFERRED {
                deferred.remove(0)();
            }
        };
        let mut put_part = |part: Part, points| {
            let reservation = queue.reserve(points, part.size());
            let recompressor = self.recompressor.clone();
            let block = move || Block {
                part: Arc::new(recompressor.of(part, points)),
                packing,
                points,
                time: now,
            };
            defer(Box::new(|| reservation.fill(Ok(block()))));
        };
        let mut rejections = None;
        if packing.compression == Compression::Snappy {
            // An encoder that cannot write snappy directly returns `None`.
            rejections = encoder.encode_snappy(batch, store, &mut put_part);
        }
        let rejections = rejections.unwrap_or_else(|| {
            encoder.encode(batch, store, &mut |chunk| {
                let reservation = queue.reserve(chunk.points, chunk.bytes.len());
                defer(Box::new(move || reservation.fill(packing.pack(chunk, now))));
            })
        });
        self.losses.add_all(&rejections);
        Some(Box::new(|| {
            for finish in deferred {
                finish();
            }
        }))
    }

    fn receipt(&self) -> Option<Receipt> {
        self.handle()?.queue.receipt()
    }

    fn delivery(&self) -> Option<Receipt> {
        Some(self.handle()?.queue.delivery())
    }

    fn close(&mut self) -> Undelivered {
        match self.handle.take() {
            Some((handle, _)) if !self.retired.is_cancelled() => handle.close(&self.meter),
            _ => Undelivered::default(),
        }
    }

    fn sweep(&mut self, _: Timestamp) {
        self.encoder.lock().sweep();
    }

    fn holds(&self, keep: &mut dyn FnMut(SeriesId)) {
        self.encoder.lock().holds(keep);
    }
}
