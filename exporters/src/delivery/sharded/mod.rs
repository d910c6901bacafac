//! Sharded delivery: each member (replica) of a backend owns some keys, and gets those keys'
//! series.
//!
//! Each member has its own queue, so a member that is down holds up no other. The *layout* is the
//! set of members by which new points are assigned to queues. Invariants:
//! - All waiting points of a key are in one queue, which keeps its series in order.
//! - So the layout changes only when every queue is empty. Until then, points go to the queues by
//!   the old layout, and the [`router`] divides each request among its keys' current owners.
//! - Before the first layout there is only the unsharded queue, which an exporter with one endpoint
//!   has too.
//! - A queue's stamps count only under the layout that they were written with. Under another, its
//!   part of a batch would be other points.

mod discovery;
mod members;
mod router;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use discovery::{Discovery, KnownMembers, set_members};
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use gpupipe_model::store::{SeriesMap, Store};
use gpupipe_model::{Batch, Timestamp};
use gpupipe_net::http::Url;
use gpupipe_pipeline::component::{
    Deferred, Exporter, ExporterContext, Receipt, Stamp, StartError, Stop, Task, Undelivered,
};
use gpupipe_pipeline::metrics::Meter;
use gpupipe_pipeline::throttle::Throttle;
use gpupipe_wire::otlp::OtlpEncoder;
pub(crate) use members::{Discover, MAX_MEMBERS, Source, id};
use members::{layout_id, owner};
use parking_lot::Mutex;
pub(crate) use router::Dial;
use router::{Router, Routes};
use tokio::sync::mpsc::{UnboundedSender, unbounded_channel};
use tokio::time::Instant;
use tracing::Instrument;

use super::block::Packing;
use super::exporter::Delivery;
use super::handle::QueueHandle;
use super::queue::{CURSOR, Queue};
use super::settings::{DeliveryConfig, Settings};
use super::transport::Transport;
use crate::shard_key::ShardKey;

/// The age of queued points at which a change of members stops pausing the receivers. The pause
/// lets the queues empty so that keys can be reassigned, and lasts only while no point has waited
/// this long.
const MAX_DRAIN: Duration = Duration::from_secs(2);
/// At the start, receivers are paused for up to this long for the first DNS answer. Points that are
/// queued before that answer share one queue, and would wait for any member that is down.
const FIRST_ANSWER: Duration = Duration::from_millis(500);
/// The wait before trying again to assign keys to the current members, after a member's queue could
/// not be opened.
const LAYOUT_RETRY: Duration = Duration::from_secs(60);

type Connect<T> = Box<dyn FnMut() -> Result<Router<T>, StartError> + Send>;

/// One shard's queue and its sender.
struct ShardQueue<T> {
    delivery: Delivery<Connect<T>>,
    stop: Stop,
    ended: Stop,
}

/// The state of a sharded exporter that has started.
struct Running<T> {
    dial: Dial<T>,
    stop: Stop,
    since: Instant,
    /// Passes new tasks to the exporter's main task: at most two for each member and layout change.
    tasks: UnboundedSender<Task>,
}

/// An exporter with a queue for each member. `C` opens the client, given the members' URLs.
pub(crate) struct Sharded<C, T> {
    source: Source,
    connect: C,
    config: DeliveryConfig,
    routes: Arc<Routes>,
    meter: Meter,
    context: Option<ExporterContext>,
    running: Option<Running<T>>,
    /// The queues by shard. The key `None` is the unsharded queue from before the first layout.
    shard_queues: BTreeMap<Option<u64>, ShardQueue<T>>,
    /// The shards that new points are assigned to. If it is empty, they go to the unsharded queue.
    layout: Vec<u64>,
    /// A hash of `layout` and of the shard key.
    layout_id: u64,
    /// The shard of each series under the current layout.
    shard_of: SeriesMap<Option<u64>>,
    /// When to try a new layout again, after a member's queue could not be opened.
    retry: Option<Instant>,
    log: Throttle,
}

impl<C, T: Transport> Sharded<C, T> {
    pub(crate) fn new(
        meter: &Meter,
        settings: Settings,
        packing: Packing,
        key: ShardKey,
        source: Source,
        connect: C,
    ) -> Self {
        let routes = Routes { key, compression: packing.compression, state: Mutex::default() };
        Self {
            source,
            connect,
            config: DeliveryConfig {
                settings,
                packing,
                encoder: Arc::new(|| Box::<OtlpEncoder>::default()),
            },
            routes: Arc::new(routes),
            meter: meter.clone(),
            context: None,
            running: None,
            shard_queues: BTreeMap::new(),
            layout: Vec::new(),
            layout_id: 0,
            shard_of: SeriesMap::default(),
            retry: None,
            log: Throttle::default(),
        }
    }

    fn queues(&self) -> impl Iterator<Item = &Arc<Queue>> {
        self.shard_queues
            .values()
            .filter_map(|shard_queue| Some(&shard_queue.delivery.handle()?.queue))
    }

    /// Opens a shard's queue and starts its sender. The caller must still call `commit` on the
    /// shard's `delivery`, which makes it the queue's owner.
    fn add_shard_queue(&mut self, shard: Option<u64>) -> Result<&mut ShardQueue<T>, StartError> {
        let (Some(context), Some(Running { dial, stop, tasks, .. })) =
            (&self.context, &self.running)
        else {
            return Err(StartError("it is not open".into()));
        };
        let routes = self.routes.clone();
        let dial = dial.clone();
        let connect: Connect<T> =
            Box::new(move || Ok(Router::new(routes.clone(), shard, dial.clone())));
        let mut delivery = Delivery::for_shard(&self.meter, self.config.clone(), shard, connect);
        let predecessor = context.predecessor.clone().filter(|_| shard.is_none());
        delivery.find_queue(&ExporterContext { predecessor, ..context.clone() })?;
        let stop = stop.child_token();
        let ended = Stop::new();
        let task = delivery.start(stop.clone())?;
        let guard = ended.clone().drop_guard();
        let task = Box::pin(async move {
            let _guard = guard;
            task.await;
        });
        tasks.send(task).ok();
        Ok(self.shard_queues.entry(shard).or_insert(ShardQueue { delivery, stop, ended }))
    }

    /// Opens a shard's queue unless it is open already. Returns false if the queue cannot be
    /// opened.
    fn ensure_shard_queue(&mut self, shard: u64) -> bool {
        if self.shard_queues.contains_key(&Some(shard)) {
            return true;
        }
        match self.add_shard_queue(Some(shard)) {
            Ok(shard_queue) => {
                shard_queue.delivery.commit();
                true
            }
            Err(error) => {
                if self.log.allows() {
                    tracing::error!(parent: self.meter.span(), "{error}");
                }
                false
            }
        }
    }

    /// Stops the sender of an empty queue, and removes the queue's folder.
    fn remove(&self, ShardQueue { mut delivery, stop, ended }: ShardQueue<T>) {
        let (Some(context), Some(running)) = (&self.context, &self.running) else { return };
        let folder = context.queue_dir(&delivery.queue_name());
        let disk = context.disk.clone();
        stop.cancel();
        let task = Box::pin(async move {
            ended.cancelled().await;
            // Close the queue and remove its folder, unless the member has rejoined meanwhile and a
            // new sender has taken over the queue.
            if !delivery.retired.is_cancelled() {
                delivery.close();
                if let Some(folder) = folder {
                    if disk.entries(&folder) == [CURSOR] {
                        disk.folder(&folder).and_then(|folder| folder.remove(CURSOR)).ok();
                    }
                    std::fs::remove_dir(folder).ok();
                }
            }
        });
        running.tasks.send(task).ok();
    }

    fn wants_layout(&self) -> bool {
        let state = self.routes.state.lock();
        !state.is_laid_out()
            && !state.members.is_empty()
            && self.retry.is_none_or(|retry| Instant::now() >= retry)
    }

    /// Changes the layout to the current members, with a queue for each. Every queue must be empty.
    fn lay_out(&mut self) {
        let members: Vec<_> = self.routes.state.lock().members.keys().copied().collect();
        if members.iter().all(|&member| self.ensure_shard_queue(member)) {
            let has_left =
                |shard: &Option<u64>, _: &mut _| shard.is_some_and(|id| !members.contains(&id));
            let left: Vec<_> = self.shard_queues.extract_if(.., has_left).collect();
            for (_, shard_queue) in left {
                self.remove(shard_queue);
            }
            self.routes.state.lock().layout.clone_from(&members);
            self.set_layout(members);
        } else {
            self.retry = Some(Instant::now() + LAYOUT_RETRY);
        }
        Queue::register_gauges(self.queues(), &self.meter);
    }

    fn lay_out_if_empty(&mut self) {
        if self.wants_layout() && self.queues().all(|queue| queue.points() == 0) {
            self.lay_out();
        }
    }

    fn set_layout(&mut self, layout: Vec<u64>) {
        self.layout_id = layout_id(self.routes.key.labels(), &layout);
        self.layout = layout;
        self.shard_of = SeriesMap::default();
    }

    /// Calls `write` with each shard's part of `batch`, and joins the work that it returns.
    fn divide(
        &mut self,
        batch: &Batch,
        store: &Store,
        write: impl Fn(&mut Delivery<Connect<T>>, &Batch) -> Option<Deferred>,
    ) -> Option<Deferred> {
        let Self { shard_of, layout, routes, shard_queues, .. } = self;
        let mut find_shard = |series| {
            shard_of.get(series).unwrap_or_else(|| {
                let shard = owner(&routes.key.of(&store.view(series)), layout.iter().copied());
                shard_of.insert(series, shard);
                shard
            })
        };
        let first = find_shard(*batch.series().first()?);
        if batch.series().iter().all(|&series| find_shard(series) == first) {
            return write(&mut shard_queues.get_mut(&first)?.delivery, batch);
        }
        let mut parts = BTreeMap::<_, Batch>::new();
        for point in batch.iter() {
            parts.entry(find_shard(point.series)).or_default().push(point);
        }
        let write = |(shard, part)| write(&mut shard_queues.get_mut(shard)?.delivery, part);
        let work: Vec<_> = parts.iter().filter_map(write).collect();
        Some(Box::new(|| {
            for finish in work {
                finish();
            }
        }))
    }

    /// Combines the receipts of all queues into one that succeeds if they all do. A receipt is a
    /// future that completes once a queue's points are stored or delivered.
    fn join_receipts(
        &self,
        receipt_of: impl Fn(&Delivery<Connect<T>>) -> Option<Receipt>,
    ) -> Option<Receipt> {
        let all: Vec<_> = self
            .shard_queues
            .values()
            .filter_map(|shard_queue| receipt_of(&shard_queue.delivery))
            .collect();
        if all.is_empty() {
            return None;
        }
        Some(Box::pin(async { !futures_util::future::join_all(all).await.contains(&false) }))
    }
}

impl<C, T> Exporter for Sharded<C, T>
where
    C: FnMut(&[Url]) -> Result<Dial<T>, StartError> + Send,
    T: Transport,
{
    fn open(&mut self, context: &ExporterContext) -> Result<(), StartError> {
        self.context = Some(context.clone());
        Ok(())
    }

    fn start(&mut self, stop: Stop) -> Result<Task, StartError> {
        let routes = self.routes.clone();
        let meter = self.meter.clone();
        let (dial, discovery): (_, Task) = match self.source.clone() {
            Source::List(urls) => {
                set_members(
                    &routes,
                    urls.iter().map(|url| (id(url), url.clone())).collect(),
                    &meter,
                );
                ((self.connect)(&urls)?, Box::pin(std::future::pending()))
            }
            Source::Dns { query, refresh, mut tracker } => {
                let known: Arc<KnownMembers> =
                    self.context.as_ref().map(|context| context.shared.get()).unwrap_or_default();
                if let Some(members) = known.get(meter.name(), &tracker.endpoint) {
                    tracker.inherit(&members);
                }
                let dial = (self.connect)(std::slice::from_ref(&tracker.endpoint))?;
                let span = meter.span().clone();
                let discovery =
                    Discovery { resolver: query.open()?, refresh, tracker, routes, known, meter };
                (dial, Box::pin(discovery.run().instrument(span)))
            }
        };
        let (tasks, mut added) = unbounded_channel();
        self.running = Some(Running { dial, stop, since: Instant::now(), tasks });
        self.add_shard_queue(None)?;
        Ok(Box::pin(async move {
            let mut tasks = FuturesUnordered::new();
            let mut discovery = discovery;
            // The first task is the sender of the queue that belongs to no shard. It runs until the
            // exporter stops, so the loop below does not end before then.
            tasks.extend(added.recv().await);
            while !tasks.is_empty() || !added.is_empty() {
                tokio::select! {
                    Some(task) = added.recv() => tasks.push(task),
                    Some(()) = tasks.next() => {}
                    () = &mut discovery => {}
                }
            }
        }))
    }

    /// Takes over the shard queues of the exporter that this one replaces. The old exporter can add
    /// and remove queues until the reload is committed, so they are listed only now.
    fn commit(&mut self) {
        for shard_queue in self.shard_queues.values_mut() {
            shard_queue.delivery.commit();
        }
        let is_laid_out = self.queues().all(|queue| queue.points() == 0);
        let shards =
            self.context.as_ref().map(|context| QueueHandle::shards(context, self.meter.name()));
        let mut shards = Vec::from_iter(shards.unwrap_or_default());
        shards.retain(|&shard| self.ensure_shard_queue(shard));
        self.set_layout(if is_laid_out { shards } else { Vec::new() });
        Queue::register_gauges(self.queues(), &self.meter);
    }

    fn has_queue(&self) -> bool {
        true
    }

    fn has_room(&self) -> bool {
        // When the members have changed, report no room until the queues are empty, which pauses
        // the receivers. Keys can be reassigned only when every queue is empty, and under steady
        // load that would never happen.
        let is_draining = self.wants_layout()
            && self.queues().any(|queue| queue.points() > 0)
            && self.queues().all(|queue| queue.age() < MAX_DRAIN);
        let is_new =
            self.running.as_ref().is_some_and(|running| running.since.elapsed() < FIRST_ANSWER);
        let awaits_dns = is_new && self.routes.state.lock().members.is_empty();
        !is_draining
            && !awaits_dns
            && self.shard_queues.values().all(|shard_queue| shard_queue.delivery.has_room())
    }

    fn blocks(&self) -> bool {
        self.config.settings.limits.blocks()
    }

    fn syncs(&self) -> Option<bool> {
        Some(self.config.settings.limits.fsync)
    }

    fn write(&mut self, batch: &Batch, store: &Store, now: Timestamp) -> Option<Deferred> {
        self.lay_out_if_empty();
        self.divide(batch, store, |delivery, part| delivery.write(part, store, now))
    }

    fn write_logged(
        &mut self,
        batch: &Batch,
        store: &Store,
        now: Timestamp,
        stamp: Stamp,
    ) -> Option<Deferred> {
        let under = |layout_id: u64| Stamp { log: stamp.log ^ layout_id, ..stamp };
        // A replay keeps the earlier process's layout for as long as some queue has its batches.
        if self.wants_layout()
            && !self.queues().any(|queue| queue.was_queued(under(self.layout_id)))
        {
            self.lay_out_if_empty();
        }
        let stamp = under(self.layout_id);
        self.divide(batch, store, |delivery, part| delivery.write_logged(part, store, now, stamp))
    }

    fn last_stamp(&self) -> Option<Stamp> {
        let stamps = self.queues().filter_map(|queue| queue.last_stamp());
        let last = stamps.max_by_key(|stamp| stamp.sequence)?;
        Some(Stamp { log: last.log ^ self.layout_id, ..last })
    }

    fn receipt(&self) -> Option<Receipt> {
        self.join_receipts(Delivery::receipt)
    }

    fn delivery(&self) -> Option<Receipt> {
        self.join_receipts(Delivery::delivery)
    }

    fn close(&mut self) -> Undelivered {
        let mut total = Undelivered::default();
        for shard_queue in self.shard_queues.values_mut() {
            let Undelivered { points, lost } = shard_queue.delivery.close();
            total.points += points;
            total.lost += lost;
        }
        total
    }

    fn sweep(&mut self, now: Timestamp) {
        for shard_queue in self.shard_queues.values_mut() {
            shard_queue.delivery.sweep(now);
        }
    }
}
