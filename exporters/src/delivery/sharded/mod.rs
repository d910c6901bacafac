//! Delivery to the replicas of a backend, each of which owns some keys.
//!
//! Each member has a queue, so one that is down holds up no other. Invariants:
//! - All waiting points of a key are in one queue, which keeps its series in order.
//! - So the queues are laid out anew only when all are empty. Until then, points go to the queues as
//!   before, and the [`router`] divides each request among the members that own its keys now.
//! - Before the first layout there is only the queue that an exporter with one endpoint has.

mod members;
mod router;

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use gpupipe_model::store::{SeriesMap, Store};
use gpupipe_model::{Batch, Timestamp};
use gpupipe_net::dns::Resolver;
use gpupipe_net::http::Url;
use gpupipe_pipeline::component::{
    Deferred, Exporter, ExporterContext, Leftovers, Receipt, StartError, Stop, Task,
};
use gpupipe_pipeline::metrics::Meter;
use gpupipe_pipeline::throttle::Throttle;
use gpupipe_wire::otlp::OtlpEncoder;
pub(crate) use members::{Discover, MAX_MEMBERS, Source, id};
use members::{MemberTracker, Members, owner};
use parking_lot::Mutex;
pub(crate) use router::Dial;
use router::{Router, Routes};
use tokio::sync::mpsc::{UnboundedSender, unbounded_channel};
use tokio::time::Instant;

use super::handle::QueueHandle;
use super::queue::Queue;
use super::{Delivery, DeliveryConfig, Packing, Settings, Transport};
use crate::shard_key::ShardKey;

/// Receivers are held back for a new layout only while no point has waited for longer than this.
const MAX_DRAIN: Duration = Duration::from_secs(2);
/// They are held back for this long for the first answer of DNS too. What is queued before it
/// would wait for any member that is down.
const FIRST_ANSWER: Duration = Duration::from_millis(500);

type Connect<T> = Box<dyn FnMut() -> Result<Router<T>, StartError> + Send>;

/// One queue and its sender.
struct ShardQueue<T> {
    delivery: Delivery<Connect<T>>,
    stop: Stop,
    ended: Stop,
}

/// The members that each exporter last had from DNS, by its name and endpoint. A reload keeps them.
#[derive(Default)]
struct Discovered(Mutex<HashMap<String, (String, Arc<Members>)>>);

/// What it has once it has started.
struct Running<T> {
    dial: Dial<T>,
    stop: Stop,
    since: Instant,
    /// At most two for each member, at each change of the layout.
    tasks: UnboundedSender<Task>,
}

/// `C` opens the client, given the URLs that it will be used for.
pub(crate) struct Sharded<C, T> {
    source: Source,
    connect: C,
    config: DeliveryConfig,
    routes: Arc<Routes>,
    meter: Meter,
    context: Option<ExporterContext>,
    running: Option<Running<T>>,
    /// By shard. `None` is the queue from before the first layout.
    shard_queues: BTreeMap<Option<u64>, ShardQueue<T>>,
    /// The shards that new points go to. With none, they go to that queue.
    layout: Vec<u64>,
    places: SeriesMap<Option<u64>>,
    /// A member's queue could not be opened, and is not tried again before this.
    retry: Option<Instant>,
    log: Throttle,
}

/// Warns of queues that an exporter which is no longer sharded will not deliver.
pub(super) fn report_leftovers(context: &ExporterContext, exporter: &str) {
    let folder = |shard| context.queue_dir(&ExporterContext::shard_queue(exporter, shard));
    for path in context.stored_shards(exporter).into_iter().filter_map(folder) {
        if std::fs::read_dir(&path).is_ok_and(|mut files| files.next().is_some()) {
            tracing::warn!(
                "exporter `{exporter}`: {} is a shard's queue. To deliver it, write the endpoint \
                 as endpoints = [\"…\"], with shard_by = []",
                path.display()
            );
        }
    }
}

impl<C, T: Transport> Sharded<C, T> {
    pub(crate) fn new(
        meter: &Meter,
        (settings, packing): (Settings, Packing),
        (key, source): (ShardKey, Source),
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
            places: SeriesMap::default(),
            retry: None,
            log: Throttle::default(),
        }
    }

    fn queues(&self) -> impl Iterator<Item = &Arc<Queue>> {
        self.shard_queues.values().filter_map(|own| Some(&own.delivery.handle()?.queue))
    }

    /// Opens a queue and starts its sender. It has yet to be committed.
    fn add_shard_queue(&mut self, shard: Option<u64>) -> Result<&mut ShardQueue<T>, StartError> {
        let (Some(context), Some(Running { dial, stop, tasks, .. })) =
            (&self.context, &self.running)
        else {
            return Err(StartError("it is not open".into()));
        };
        let (routes, dial) = (self.routes.clone(), dial.clone());
        let connect: Connect<T> =
            Box::new(move || Ok(Router::new(routes.clone(), shard, dial.clone())));
        let mut delivery = Delivery::of(&self.meter, self.config.clone(), shard, connect);
        let predecessor = context.predecessor.clone().filter(|_| shard.is_none());
        delivery.find_queue(&ExporterContext { predecessor, ..context.clone() })?;
        let (stop, ended) = (stop.child_token(), Stop::new());
        let (task, guard) = (delivery.start(stop.clone())?, ended.clone().drop_guard());
        let task = Box::pin(async move {
            let _guard = guard;
            task.await;
        });
        tasks.send(task).ok();
        Ok(self.shard_queues.entry(shard).or_insert(ShardQueue { delivery, stop, ended }))
    }

    /// False if there is no such queue, and none can be opened.
    fn ensure_shard_queue(&mut self, shard: u64) -> bool {
        if self.shard_queues.contains_key(&Some(shard)) {
            return true;
        }
        let opened =
            self.add_shard_queue(Some(shard)).map(|shard_queue| shard_queue.delivery.commit());
        if let Some(error) = opened.as_ref().err().filter(|_| self.log.allows()) {
            tracing::error!("exporter `{}`: {error}", self.meter.name());
        }
        opened.is_ok()
    }

    /// Ends an empty queue, and removes its folder.
    fn remove(&self, ShardQueue { mut delivery, stop, ended }: ShardQueue<T>) {
        let (Some(context), Some(running)) = (&self.context, &self.running) else { return };
        let folder = context.queue_dir(&delivery.queue_name());
        stop.cancel();
        let task = Box::pin(async move {
            ended.cancelled().await;
            // Unless the member has come back meanwhile.
            if !delivery.retired.is_cancelled() {
                delivery.close();
                folder.map(std::fs::remove_dir);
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

    /// Gives each member a queue. All must be empty.
    fn lay_out(&mut self) {
        let members: Vec<_> = self.routes.state.lock().members.keys().copied().collect();
        if members.iter().all(|&member| self.ensure_shard_queue(member)) {
            let has_left =
                |shard: &Option<u64>, _: &mut _| shard.is_some_and(|own| !members.contains(&own));
            let left: Vec<_> = self.shard_queues.extract_if(.., has_left).collect();
            left.into_iter().for_each(|(_, shard_queue)| self.remove(shard_queue));
            self.routes.state.lock().layout.clone_from(&members);
            (self.layout, self.places) = (members, SeriesMap::default());
        } else {
            self.retry = Some(Instant::now() + 30 * MAX_DRAIN);
        }
        Queue::watch(self.queues(), &self.meter);
    }

    /// All of the receipts that `of` gives.
    fn gather(&self, of: impl Fn(&Delivery<Connect<T>>) -> Option<Receipt>) -> Option<Receipt> {
        let all: Vec<_> = self.shard_queues.values().filter_map(|own| of(&own.delivery)).collect();
        let all = Some(all).filter(|all| !all.is_empty())?;
        Some(Box::pin(async { !futures_util::future::join_all(all).await.contains(&false) }))
    }
}

/// Makes `members` the ones that requests go to.
fn announce(routes: &Routes, members: Members, meter: &Meter) {
    let help = "The endpoints that a sharded exporter divides its keys among.";
    meter.gauge("gpupipe_shard_members", help, &[]).set(members.len() as u64);
    let mut state = routes.state.lock();
    if *state.members != members {
        let mut servers: Vec<_> = members.values().map(Url::host_and_port).collect();
        servers.sort();
        tracing::info!("exporter `{}`: sharding over {}", meter.name(), servers.join(", "));
        state.members = Arc::new(members);
    }
}

async fn discover(
    (resolver, refresh, mut tracker): (Resolver, Duration, MemberTracker),
    routes: Arc<Routes>,
    known: Arc<Discovered>,
    meter: Meter,
) {
    let help = "Look-ups of a sharded exporter's endpoints that failed, or found none or too many.";
    let (failures, log) =
        (meter.counter("gpupipe_shard_lookup_failures_total", help, &[]), Throttle::default());
    loop {
        let (answer, name) = (resolver.look_up().await, meter.name());
        let members = tracker.update(answer.as_deref().unwrap_or_default(), Instant::now());
        let fault = match answer {
            Ok(servers) if servers.is_empty() => Some("there is no such record".into()),
            Ok(servers) if servers.len() > MAX_MEMBERS => {
                Some(format!("only {MAX_MEMBERS} are used"))
            }
            other => other.err(),
        };
        failures.add(fault.is_some().into());
        if let Some(cause) = fault.filter(|_| log.allows()) {
            tracing::warn!("exporter `{name}`: looking up {}: {cause}", resolver.name());
        }
        // Agents that start before their gateways should not wait long for them.
        let wait = if members.is_empty() { refresh.min(MAX_DRAIN) } else { refresh };
        announce(&routes, members, &meter);
        let members = routes.state.lock().members.clone();
        known.0.lock().insert(name.into(), (tracker.endpoint.host_and_port(), members));
        tokio::time::sleep(wait).await;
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
        let (routes, meter) = (self.routes.clone(), self.meter.clone());
        let (dial, discovery): (_, Task) = match self.source.clone() {
            Source::List(urls) => {
                announce(&routes, urls.iter().map(|url| (id(url), url.clone())).collect(), &meter);
                ((self.connect)(&urls)?, Box::pin(std::future::pending()))
            }
            Source::Dns { query, refresh, mut tracker } => {
                let known: Arc<Discovered> =
                    self.context.as_ref().map(|context| context.shared.get()).unwrap_or_default();
                match known.0.lock().get(meter.name()) {
                    Some((from, members)) if *from == tracker.endpoint.host_and_port() => {
                        tracker.inherit(members)
                    }
                    _ => {}
                }
                let dial = (self.connect)(std::slice::from_ref(&tracker.endpoint))?;
                (dial, Box::pin(discover((query.open()?, refresh, tracker), routes, known, meter)))
            }
        };
        let (tasks, mut added) = unbounded_channel();
        self.running = Some(Running { dial, stop, since: Instant::now(), tasks });
        self.add_shard_queue(None)?;
        Ok(Box::pin(async move {
            let (mut tasks, mut discovery) = (FuturesUnordered::new(), discovery);
            // The first queue's task lasts until the exporter is stopped.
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

    /// Only now is it certain which queues its predecessor has.
    fn commit(&mut self) {
        self.shard_queues.values_mut().for_each(|shard_queue| shard_queue.delivery.commit());
        let is_laid_out = self.queues().all(|queue| queue.points() == 0);
        let shards =
            self.context.as_ref().map(|context| QueueHandle::shards(context, self.meter.name()));
        let mut shards = Vec::from_iter(shards.unwrap_or_default());
        shards.retain(|&shard| self.ensure_shard_queue(shard));
        self.layout = if is_laid_out { shards } else { Vec::new() };
        Queue::watch(self.queues(), &self.meter);
    }

    fn has_queue(&self) -> bool {
        true
    }

    fn has_room(&self) -> bool {
        // Under a steady load, the queues would never all be empty at once.
        let is_draining = self.wants_layout()
            && self.queues().any(|queue| queue.points() > 0)
            && self.queues().all(|queue| queue.age() < MAX_DRAIN);
        let is_new = self.running.as_ref().is_some_and(|own| own.since.elapsed() < FIRST_ANSWER);
        let is_asking = is_new && self.routes.state.lock().members.is_empty();
        !is_draining
            && !is_asking
            && self.shard_queues.values().all(|shard_queue| shard_queue.delivery.has_room())
    }

    fn write(&mut self, batch: &Batch, store: &Store, now: Timestamp) -> Option<Deferred> {
        if self.wants_layout() && self.queues().all(|queue| queue.points() == 0) {
            self.lay_out();
        }
        let Self { places, layout, routes, shard_queues, .. } = self;
        let mut place = |series| {
            places.get(series).unwrap_or_else(|| {
                let shard = owner(&routes.key.of(&store.view(series)), layout.iter().copied());
                places.insert(series, shard);
                shard
            })
        };
        let first = place(*batch.series().first()?);
        if batch.series().iter().all(|&series| place(series) == first) {
            return shard_queues.get_mut(&first)?.delivery.write(batch, store, now);
        }
        let mut parts = BTreeMap::<_, Batch>::new();
        batch.iter().for_each(|point| parts.entry(place(point.series)).or_default().push(point));
        let write = |(shard, part)| shard_queues.get_mut(shard)?.delivery.write(part, store, now);
        let work: Vec<_> = parts.iter().filter_map(write).collect();
        Some(Box::new(|| work.into_iter().for_each(|finish| finish())))
    }

    fn receipt(&self) -> Option<Receipt> {
        self.gather(Delivery::receipt)
    }

    fn delivery(&self) -> Option<Receipt> {
        self.gather(Delivery::delivery)
    }

    fn close(&mut self) -> Leftovers {
        let each = self.shard_queues.values_mut().map(|shard_queue| shard_queue.delivery.close());
        each.fold(Leftovers::default(), |all, own| Leftovers {
            points: all.points + own.points,
            lost: all.lost + own.lost,
        })
    }

    fn sweep(&mut self, now: Timestamp) {
        self.shard_queues.values_mut().for_each(|shard_queue| shard_queue.delivery.sweep(now));
    }
}
