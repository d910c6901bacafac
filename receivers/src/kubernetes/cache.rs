//! The cached pods, jobs and nodes that have GPUs, and the events that have yet to be counted.

use std::sync::Arc;

use ahash::{HashMap, HashSet};

use super::objects::{self, Node, Outcome, Request};

/// The cache had no room for an object, or for one of the object's events.
#[derive(Debug)]
pub(super) struct CacheFull;

struct Row<T> {
    /// The table's `generation` when the row was last written.
    generation: u8,
    value: T,
}

/// The cached objects of one kind, by a hash of each object's UID or name.
pub(super) struct Table<T> {
    rows: HashMap<u64, Row<T>>,
    /// Counts the lists that have begun, wrapping around.
    generation: u8,
    is_listed: bool,
    /// Whether the table's watch has failed, and has yet to catch up.
    pub is_behind: bool,
}

impl<T> Default for Table<T> {
    fn default() -> Self {
        Self { rows: HashMap::default(), generation: 0, is_listed: false, is_behind: false }
    }
}

impl<T> Table<T> {
    /// Begins a new list of the objects. The list updates the rows in place, so that there is never
    /// a second copy of the table.
    pub(super) fn begin_list(&mut self) {
        self.generation = self.generation.wrapping_add(1);
        self.is_listed = false;
    }

    /// Ends a list, and removes the objects that were not in the list.
    pub(super) fn end_list(&mut self) {
        self.rows.retain(|_, row| row.generation == self.generation);
        self.rows.shrink_to(2 * self.rows.len());
        self.is_listed = true;
    }

    pub(super) fn remove(&mut self, id: u64) -> Option<T> {
        self.rows.remove(&id).map(|row| row.value)
    }

    fn insert(&mut self, id: u64, value: T) {
        self.rows.insert(id, Row { generation: self.generation, value });
    }

    fn get(&self, id: u64) -> Option<&T> {
        self.rows.get(&id).map(|row| &row.value)
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = (u64, &T)> {
        self.rows.iter().map(|(&id, row)| (id, &row.value))
    }

    pub(super) fn len(&self) -> usize {
        self.rows.len()
    }

    fn is_current(&self) -> bool {
        self.is_listed && !self.is_behind
    }
}

/// What the cache keeps of a pod that asks for GPUs.
pub(super) struct Pod {
    pub request: Arc<Request>,
    /// The id of the pod's node, or `None` while the pod is queued.
    pub node: Option<u64>,
    /// The id of the pod's Job, or 0 if the pod belongs to no Job.
    job: u64,
    pub created: u64,
    pub is_gated: bool,
    pub has_ended: bool,
    seen: SeenEvents,
}

/// Which of a pod's events have been seen, so that each is counted only once.
#[derive(Clone, Copy, Default)]
struct SeenEvents {
    scheduled: bool,
    started: bool,
    ended: bool,
}

/// What the cache keeps of a Job that asks for GPUs.
pub(super) struct Job {
    has_ended: bool,
}

/// Something that happens once to a pod or a job, and is counted.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum EventKind {
    /// A pod was scheduled, this many seconds after its creation.
    Scheduled(u64),
    /// A pod's first container started, this many seconds after the pod's creation.
    Started(u64),
    /// A Job ended, or a pod that has no controller.
    Ended(Outcome),
}

/// The object whose node gives an event its GPU model.
#[derive(Clone, Copy)]
enum ModelSource {
    /// The node with this id, if the event's pod has been given one.
    Node(Option<u64>),
    /// The node of any pod of the Job with this id.
    Job(u64),
}

/// An event that has been seen, and is not yet old enough to be counted.
struct PendingEvent {
    time: u64,
    kind: EventKind,
    request: Arc<Request>,
    model_source: ModelSource,
}

/// An event that is ready to be counted, with its GPU model resolved.
pub(super) struct Event {
    pub kind: EventKind,
    pub request: Arc<Request>,
    pub model: String,
}

/// What the watches have reported of the cluster's GPU pods, jobs and nodes.
pub(super) struct ClusterCache {
    pub pods: Table<Pod>,
    pub jobs: Table<Job>,
    pub nodes: Table<Node>,
    /// The distinct requests, so that the pods of one workload share one copy.
    requests: HashSet<Arc<Request>>,
    events: Vec<PendingEvent>,
    /// The time up to which an earlier holder of the Lease has counted events.
    counted_until: u64,
    /// The most objects that the cache holds, and also the most pending events.
    capacity: usize,
    hasher: ahash::RandomState,
}

impl ClusterCache {
    pub(super) fn new(counted_until: u64, capacity: usize) -> Self {
        Self {
            pods: Table::default(),
            jobs: Table::default(),
            nodes: Table::default(),
            requests: HashSet::default(),
            events: Vec::new(),
            counted_until,
            capacity,
            hasher: ahash::RandomState::new(),
        }
    }

    /// Hashes an object's UID or name into the id under which the object is cached.
    pub(super) fn id(&self, key: &str) -> u64 {
        self.hasher.hash_one(key)
    }

    /// Whether all three kinds have been listed, and none of their watches is behind.
    pub(super) fn is_current(&self) -> bool {
        self.pods.is_current() && self.jobs.is_current() && self.nodes.is_current()
    }

    fn is_full(&self) -> bool {
        self.pods.len() + self.jobs.len() + self.nodes.len() >= self.capacity
    }

    /// Returns the shared copy of `request`. Unused copies are dropped once there are many.
    fn intern(&mut self, request: Request) -> Arc<Request> {
        if self.requests.len() > 2 * (self.pods.len() + self.events.len()) + 1024 {
            self.requests.retain(|request| Arc::strong_count(request) > 1);
        }
        if let Some(shared) = self.requests.get(&request) {
            return shared.clone();
        }
        let request = Arc::new(request);
        self.requests.insert(request.clone());
        request
    }

    /// Queues an event to be counted, unless an earlier holder of the Lease has counted it.
    /// `was_cached` says that this process had already seen the object without the event. The event
    /// is then new, and is queued however old its time is.
    fn add_event(&mut self, event: PendingEvent, was_cached: bool) -> Result<(), CacheFull> {
        if !was_cached && event.time <= self.counted_until {
            return Ok(());
        }
        if self.events.len() >= self.capacity {
            return Err(CacheFull);
        }
        self.events.push(event);
        Ok(())
    }

    /// Adds or updates a pod, and queues the pod's events that have not been seen before.
    pub(super) fn put_pod(&mut self, id: u64, pod: objects::Pod) -> Result<(), CacheFull> {
        let previous = self.pods.remove(id);
        let was_cached = previous.is_some();
        if !was_cached && self.is_full() {
            return Err(CacheFull);
        }
        let mut seen = previous.map(|previous| previous.seen).unwrap_or_default();
        let request = self.intern(pod.request);
        let node = if pod.node.is_empty() { None } else { Some(self.id(&pod.node)) };

        let mut result = Ok(());
        let mut add_once = |is_seen: &mut bool, time, kind| {
            if *is_seen {
                return;
            }
            *is_seen = true;
            let model_source = ModelSource::Node(node);
            let event = PendingEvent { time, kind, request: request.clone(), model_source };
            if let Err(full) = self.add_event(event, was_cached) {
                result = Err(full);
            }
        };
        if let Some(time) = pod.scheduled {
            let kind = EventKind::Scheduled(time.saturating_sub(pod.created));
            add_once(&mut seen.scheduled, time, kind);
        }
        if let Some(time) = pod.started {
            let kind = EventKind::Started(time.saturating_sub(pod.created));
            add_once(&mut seen.started, time, kind);
        }
        if let Some(end) = pod.ended
            && pod.is_bare
        {
            add_once(&mut seen.ended, end.time, EventKind::Ended(end.outcome));
        }

        let row = Pod {
            request,
            node,
            job: pod.job.map_or(0, |uid| self.id(&uid)),
            created: pod.created,
            is_gated: pod.is_gated,
            has_ended: pod.ended.is_some(),
            seen,
        };
        self.pods.insert(id, row);
        result
    }

    /// Adds or updates a Job, and queues the Job's end the first time that it is seen.
    pub(super) fn put_job(&mut self, id: u64, job: objects::Job) -> Result<(), CacheFull> {
        let previous = self.jobs.remove(id);
        let was_cached = previous.is_some();
        if !was_cached && self.is_full() {
            return Err(CacheFull);
        }
        let had_ended = previous.is_some_and(|previous| previous.has_ended);
        self.jobs.insert(id, Job { has_ended: had_ended || job.ended.is_some() });
        let Some(end) = job.ended else { return Ok(()) };
        if had_ended {
            return Ok(());
        }
        let event = PendingEvent {
            time: end.time,
            kind: EventKind::Ended(end.outcome),
            request: self.intern(job.request),
            model_source: ModelSource::Job(id),
        };
        self.add_event(event, was_cached)
    }

    /// Adds or updates a node. Nodes may take a quarter of the capacity even if the cache is full,
    /// since the pods may have been listed first.
    pub(super) fn put_node(&mut self, id: u64, node: Node) -> Result<(), CacheFull> {
        let was_cached = self.nodes.remove(id).is_some();
        if !was_cached && self.nodes.len() >= self.capacity / 4 {
            return Err(CacheFull);
        }
        self.nodes.insert(id, node);
        Ok(())
    }

    /// Removes and returns the events up to the time `until`. An event's GPU model is that of its
    /// node, or the requested model if the node is unknown.
    pub(super) fn take_events(&mut self, until: u64) -> impl Iterator<Item = Event> {
        let due: Vec<_> = self.events.extract_if(.., |event| event.time <= until).collect();
        let mut node_of_job = HashMap::default();
        for event in &due {
            if let ModelSource::Job(id) = event.model_source {
                node_of_job.insert(id, None);
            }
        }
        for (_, pod) in self.pods.iter() {
            if pod.node.is_some()
                && let Some(node) = node_of_job.get_mut(&pod.job)
            {
                *node = pod.node;
            }
        }
        due.into_iter().map(move |PendingEvent { kind, request, model_source, .. }| {
            let node = match model_source {
                ModelSource::Node(node) => node,
                ModelSource::Job(id) => node_of_job.get(&id).copied().flatten(),
            };
            let model = node.and_then(|id| self.nodes.get(id)).map(|node| &*node.model);
            Event { kind, model: model.unwrap_or(request.model()).into(), request }
        })
    }
}
