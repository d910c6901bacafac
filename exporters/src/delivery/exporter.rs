//! The exporter that encodes batches into a queue, and runs a sender to empty the queue.

use std::io;
use std::sync::Arc;

use gpupipe_model::state::StateError;
use gpupipe_model::store::{SeriesId, Store};
use gpupipe_model::{Batch, Timestamp};
use gpupipe_pipeline::component::{
    Deferred, Exporter, ExporterContext, Receipt, Stamp, StartError, Stop, Task, Undelivered,
};
use gpupipe_pipeline::metrics::Meter;
use gpupipe_wire::Encoder;
use gpupipe_wire::compress::{Compression, Part};
use gpupipe_wire::remote_write::Recompressor;
use parking_lot::Mutex;

use super::block::{Block, Packing};
use super::context::SenderContext;
use super::handle::{Owner, QueueHandle, warn_of_shard_queues};
use super::queue::{Queue, Reservation};
use super::sender;
use super::settings::{DeliveryConfig, Settings};
use super::transport::Transport;
use crate::losses::Losses;

/// The most chunks of one batch that may wait for compression. Further chunks are compressed at
/// once, so that a huge batch is never all in memory uncompressed.
const MAX_DEFERRED: usize = 8;

/// Work that compresses a chunk.
type Pack = Box<dyn FnOnce() -> io::Result<Block> + Send>;

/// The chunks of one batch, on their way into the queue.
struct Chunks {
    is_logged: bool,
    /// The chunks that have been compressed, and wait for the input log.
    packed: Vec<(Reservation, io::Result<Block>)>,
    /// The later chunks, which wait for compression.
    plain: Vec<(Reservation, Pack)>,
}

impl Chunks {
    fn push(&mut self, mut reservation: Reservation, pack: Pack) {
        if self.is_logged {
            reservation.await_log();
        }
        self.plain.push((reservation, pack));
        if self.plain.len() > MAX_DEFERRED {
            let (reservation, pack) = self.plain.remove(0);
            if self.is_logged {
                self.packed.push((reservation, pack()));
            } else {
                reservation.fill(pack());
            }
        }
    }

    fn fill(self) {
        for (reservation, block) in self.packed {
            reservation.fill(block);
        }
        for (reservation, pack) in self.plain {
            reservation.fill(pack());
        }
    }
}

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
        if self.config.settings.needs_disk && context.state_dir.is_none() {
            return Err(StartError(
                "`fsync` needs a `state_dir`; remove it, or `state_dir = false` under [service]"
                    .into(),
            ));
        }
        let handle = QueueHandle::find(context, &self.queue_name(), &self.config, &self.meter)?;
        self.handle = Some((handle, context.clone()));
        Ok(())
    }

    /// Encodes a batch and reserves its place in the queue. The returned work fills that place.
    fn enqueue(
        &mut self,
        batch: &Batch,
        store: &Store,
        now: Timestamp,
        stamp: Option<Stamp>,
    ) -> Option<Deferred> {
        let queue = &self.handle()?.queue;
        let packing = self.config.packing;
        let mut encoder = self.encoder.lock();
        encoder.set_time(now);
        let mut chunks =
            Chunks { is_logged: stamp.is_some(), packed: Vec::new(), plain: Vec::new() };
        let mut put_part = |part: Part, points| {
            let reservation = queue.reserve(points, part.size());
            let recompressor = self.recompressor.clone();
            let pack = move || {
                let part = Arc::new(recompressor.of(part, points));
                Ok(Block { part, packing, points, time: now })
            };
            chunks.push(reservation, Box::new(pack));
        };
        let mut rejections = None;
        if packing.compression == Compression::Snappy {
            // An encoder that cannot write snappy directly returns `None`.
            rejections = encoder.encode_snappy(batch, store, &mut put_part);
        }
        let rejections = rejections.unwrap_or_else(|| {
            encoder.encode(batch, store, &mut |chunk| {
                let reservation = queue.reserve(chunk.points, chunk.bytes.len());
                chunks.push(reservation, Box::new(move || packing.pack(chunk, now)));
            })
        });
        self.losses.add_all(&rejections);
        if let Some(stamp) = stamp
            && !chunks.plain.is_empty()
        {
            queue.stamp(stamp);
        }
        Some(Box::new(|| chunks.fill()))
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
                biased;
                () = handle.queue.clone().maintain_disk() => {}
                () = send => {}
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

    fn blocks(&self) -> bool {
        self.config.settings.limits.blocks()
    }

    fn syncs(&self) -> Option<bool> {
        Some(self.config.settings.limits.fsync)
    }

    fn write(&mut self, batch: &Batch, store: &Store, now: Timestamp) -> Option<Deferred> {
        self.enqueue(batch, store, now, None)
    }

    fn write_logged(
        &mut self,
        batch: &Batch,
        store: &Store,
        now: Timestamp,
        stamp: Stamp,
    ) -> Option<Deferred> {
        if self.handle()?.queue.was_queued(stamp) {
            self.absorb(batch, store, now);
            return None;
        }
        self.enqueue(batch, store, now, Some(stamp))
    }

    fn last_stamp(&self) -> Option<Stamp> {
        self.handle()?.queue.last_stamp()
    }

    fn forget_totals(&mut self) {
        if let Some(totals) = self.encoder.lock().totals() {
            totals.clear();
        }
    }

    fn keeps_totals(&self) -> bool {
        self.encoder.lock().totals().is_some()
    }

    fn absorb(&mut self, batch: &Batch, store: &Store, now: Timestamp) {
        let is_delta = |&series: &SeriesId| store.metrics[store.key(series).metric].kind.is_delta();
        if self.keeps_totals() && batch.series().iter().any(is_delta) {
            // Encoding adds exactly those deltas that the earlier process added.
            let mut encoder = self.encoder.lock();
            encoder.set_time(now);
            encoder.encode(batch, store, &mut drop);
        }
    }

    fn save_totals(&mut self, store: &Store) -> Result<Vec<u8>, StateError> {
        self.encoder.lock().totals().map_or(Ok(Vec::new()), |totals| totals.to_bytes(store))
    }

    fn load_totals(&mut self, saved: &[u8], store: &mut Store) -> Result<(), StateError> {
        self.encoder.lock().totals().map_or(Ok(()), |totals| totals.load_bytes(saved, store))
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

    fn sweep(&mut self, now: Timestamp) {
        let mut encoder = self.encoder.lock();
        encoder.sweep();
        if let Some(totals) = encoder.totals() {
            totals.expire(now);
        }
    }

    fn holds(&self, keep: &mut dyn FnMut(SeriesId)) {
        self.encoder.lock().holds(keep);
    }
}
