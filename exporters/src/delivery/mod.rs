//! Batching, the queue and retry, for every exporter that pushes.
//!
//! A batch is encoded under the engine's lock, where each chunk takes its place in the [`queue`].
//! After the lock and before the acknowledgement it is compressed, unless the encoder has done
//! that, and written. The [`sender`] joins waiting blocks into requests.

mod block;
mod handle;
mod lane;
mod outcome;
mod pacing;
mod probe;
pub(crate) mod queue;
mod sender;
pub(crate) mod sharded;
#[cfg(test)]
mod tests;

use std::sync::Arc;
use std::time::Duration;

use block::Block;
pub(crate) use block::{Format, Packing};
use bytes::Bytes;
use gpupipe_model::store::{SeriesId, Store};
use gpupipe_model::{Batch, Timestamp};
use gpupipe_pipeline::component::{
    Deferred, Exporter, ExporterContext, Leftovers, Receipt, StartError, Stop, Task,
};
use gpupipe_pipeline::config::{ConfigError, Flag, Period, Size};
use gpupipe_pipeline::metrics::Meter;
use gpupipe_wire::Encoder;
use gpupipe_wire::compress::{Compression, Part};
use gpupipe_wire::remote_write::Review;
use handle::{Owner, QueueHandle};
pub(crate) use outcome::Outcome;
use parking_lot::Mutex;
use queue::{Limits, Queue};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::losses::Losses;

/// Chunks of one batch that may wait for compression. Beyond that they are compressed at once, so
/// that a huge batch is never all in memory uncompressed.
const MAX_DEFERRED: usize = 8;
const MAX_CONCURRENCY: usize = 32;
const QUEUE_FULL: &str = "the queue is full; raise `max_queue_size` to ride out longer outages";

pub(crate) const GIVE_UP_AFTER: Period = Period::seconds(300);

/// What happens when a queue is full.
#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize, JsonSchema, Serialize)]
#[serde(rename_all = "snake_case")]
#[schemars(inline)]
pub(crate) enum OnFull {
    /// Push back on the receivers, and lose nothing that was acknowledged.
    #[default]
    Block,
    /// Drop and count the oldest data, and hold up no other exporter.
    DropOldest,
}

pub(crate) fn default_queue_size() -> Size {
    Size(128 << 20)
}

pub(crate) fn default_timeout() -> Period {
    Period::seconds(30)
}

/// The keys of an exporter's config that are about delivery.
#[derive(Clone, Copy)]
pub(crate) struct Settings {
    limits: Limits,
    max_age: Option<Duration>,
    concurrency: usize,
    give_up_after: Duration,
}

impl Settings {
    pub(crate) fn new(
        size: Size,
        age: Option<Period>,
        on_full: OnFull,
        fsync: Option<Flag>,
    ) -> Self {
        let fsync = fsync.is_some_and(|fsync| fsync.0);
        Self {
            limits: Limits { max_bytes: size.0 as u64, on_full, fsync },
            max_age: age.map(|age| age.0),
            concurrency: 1,
            give_up_after: GIVE_UP_AFTER.0,
        }
    }

    pub(crate) fn with_concurrency(self, concurrency: Option<u32>) -> Result<Self, ConfigError> {
        match concurrency.unwrap_or(1) as usize {
            concurrency @ 1..=MAX_CONCURRENCY => Ok(Self { concurrency, ..self }),
            _ => {
                let fix = format!("write a number from 1 to {MAX_CONCURRENCY}");
                Err(ConfigError::new("concurrency", "it is out of range", fix))
            }
        }
    }

    pub(crate) fn giving_up_after(self, period: Option<Period>) -> Self {
        Self { give_up_after: period.map_or(self.give_up_after, |period| period.0), ..self }
    }
}

/// The way to one backend. Each lane has its own.
pub(crate) trait Transport: Send + 'static {
    /// The body of a request, given a function that appends its content.
    fn frame(&self, content: impl FnOnce(&mut Vec<u8>)) -> Vec<u8> {
        unframed(content)
    }

    /// Makes one attempt, within a time limit of its own.
    fn send(&mut self, body: Bytes) -> impl Future<Output = Outcome> + Send;
}

/// A body that is just its content.
pub(crate) fn unframed(content: impl FnOnce(&mut Vec<u8>)) -> Vec<u8> {
    let mut body = Vec::new();
    content(&mut body);
    body
}

/// How an exporter encodes and delivers.
#[derive(Clone)]
struct DeliveryConfig {
    settings: Settings,
    packing: Packing,
    /// An encoder's caches belong to one store, so other data than the engine's needs a new one.
    encoder: Arc<dyn Fn() -> Box<dyn Encoder> + Send + Sync>,
}

/// An exporter made of an encoder and a transport. `C` opens the transport.
pub(crate) struct Delivery<C> {
    /// Shared with its successor, which takes the totals of deltas from it.
    encoder: Arc<Mutex<Box<dyn Encoder>>>,
    review: Arc<Review>,
    config: DeliveryConfig,
    connect: C,
    /// The shard whose queue it has, if it is a part of a [`sharded`] exporter.
    shard: Option<u64>,
    /// Once it has been opened.
    handle: Option<(Arc<QueueHandle>, ExporterContext)>,
    retired: Stop,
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
        Self::of(
            meter,
            DeliveryConfig { settings, packing, encoder: Arc::new(encoder) },
            None,
            connect,
        )
    }

    fn of(meter: &Meter, config: DeliveryConfig, shard: Option<u64>, connect: C) -> Self {
        Self {
            encoder: Arc::new(Mutex::new((config.encoder)())),
            review: Arc::default(),
            config,
            connect,
            shard,
            handle: None,
            retired: Stop::new(),
            meter: meter.clone(),
            losses: Losses::new(meter),
        }
    }

    fn handle(&self) -> Option<&Arc<QueueHandle>> {
        self.handle.as_ref().map(|(handle, _)| handle)
    }

    fn queue_name(&self) -> String {
        let name = self.meter.name();
        self.shard.map_or_else(|| name.into(), |shard| ExporterContext::shard_queue(name, shard))
    }

    fn find_queue(&mut self, context: &ExporterContext) -> Result<(), StartError> {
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
        sharded::report_leftovers(context, self.meter.name());
        self.find_queue(context)
    }

    fn start(&mut self, stop: Stop) -> Result<Task, StartError> {
        let handle = self.handle().cloned().ok_or_else(|| StartError("it is not open".into()))?;
        let transports = (0..self.config.settings.concurrency).map(|_| (self.connect)());
        let transports = transports.collect::<Result<_, _>>()?;
        let (queue, config, retired) =
            (handle.queue.clone(), self.config.clone(), self.retired.clone());
        let context = sender::SenderContext::new(queue, config, &self.meter, stop.clone(), retired);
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
            Queue::watch([&handle.queue], &self.meter);
        }
    }

    fn has_queue(&self) -> bool {
        true
    }

    fn has_room(&self) -> bool {
        self.handle().is_some_and(|handle| handle.queue.has_room())
    }

    fn write(&mut self, batch: &Batch, store: &Store, now: Timestamp) -> Option<Deferred> {
        let (queue, packing) = (self.handle()?.queue.clone(), self.config.packing);
        let (mut encoder, mut deferred) = (self.encoder.lock(), Vec::<Deferred>::new());
        let mut defer = |finish: Deferred| {
            deferred.push(finish);
            if deferred.len() > MAX_DEFERRED {
                deferred.remove(0)();
            }
        };
        let mut put_part = |part: Part, points| {
            let place = queue.reserve(points, part.size());
            let review = self.review.clone();
            let block = move || Block {
                part: Arc::new(review.of(part, points)),
                packing,
                points,
                time: now,
            };
            defer(Box::new(|| place.fill(Ok(block()))));
        };
        let packed = (packing.compression == Compression::Snappy)
            .then(|| encoder.encode_snappy(batch, store, &mut put_part));
        let rejections = packed.flatten().unwrap_or_else(|| {
            encoder.encode(batch, store, &mut |chunk| {
                let place = queue.reserve(chunk.points, chunk.bytes.len());
                defer(Box::new(move || place.fill(packing.pack(chunk, now))));
            })
        });
        self.losses.add_all(&rejections);
        Some(Box::new(|| deferred.into_iter().for_each(|finish| finish())))
    }

    fn receipt(&self) -> Option<Receipt> {
        self.handle()?.queue.receipt()
    }

    fn delivery(&self) -> Option<Receipt> {
        Some(self.handle()?.queue.delivery())
    }

    fn close(&mut self) -> Leftovers {
        let own = self.handle.take().filter(|_| !self.retired.is_cancelled());
        let (points, lost) = own.map_or((0, 0), |(handle, _)| handle.close(self.meter.name()));
        Leftovers { points, lost }
    }

    fn sweep(&mut self, _: Timestamp) {
        self.encoder.lock().sweep();
    }

    fn holds(&self, keep: &mut dyn FnMut(SeriesId)) {
        self.encoder.lock().holds(keep);
    }
}
