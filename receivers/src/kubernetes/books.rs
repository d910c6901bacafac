//! What the watches have said: the pods, jobs and nodes that have GPUs, and events yet to be counted.

use std::hash::Hash;
use std::sync::Arc;

use ahash::{HashMap, HashSet};

use super::objects::{self, End, Request};

/// The objects of one kind, by a hash of their UID or name.
pub(super) struct Table<T> {
    /// Each with the list that last had it.
    rows: HashMap<u64, (u8, T)>,
    list: u8,
    is_listed: bool,
    /// Its watch has failed, and has yet to catch up.
    pub is_behind: bool,
}

impl<T> Default for Table<T> {
    fn default() -> Self {
        Self { rows: HashMap::default(), list: 0, is_listed: false, is_behind: false }
    }
}

impl<T> Table<T> {
    /// A list changes the rows in place, so that there is never a second copy of them.
    pub(super) fn begin_list(&mut self) {
        (self.list, self.is_listed) = (self.list.wrapping_add(1), false);
    }

    pub(super) fn end_list(&mut self) {
        self.rows.retain(|_, (list, _)| *list == self.list);
        self.rows.shrink_to(2 * self.rows.len());
        self.is_listed = true;
    }

    pub(super) fn remove(&mut self, id: u64) -> Option<T> {
        self.rows.remove(&id).map(|(_, row)| row)
    }

    fn insert(&mut self, id: u64, row: T) {
        self.rows.insert(id, (self.list, row));
    }

    pub(super) fn get(&self, id: u64) -> Option<&T> {
        self.rows.get(&id).map(|(_, row)| row)
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = (u64, &T)> {
        self.rows.iter().map(|(&id, (_, row))| (id, row))
    }

    fn is_current(&self) -> bool {
        self.is_listed && !self.is_behind
    }
}

pub(super) struct Pod {
    pub request: Arc<Request>,
    /// `None` while it is queued.
    pub node: Option<u64>,
    /// 0 for none.
    job: u64,
    pub created: u64,
    pub is_gated: bool,
    pub has_ended: bool,
    /// Whether it has been seen to be scheduled, to start, and to end.
    seen: [bool; 3],
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum What {
    /// After this many seconds.
    Scheduled(u64),
    Started(u64),
    /// Whether well.
    Ended(bool),
}

/// What tells an event's GPU model.
#[derive(Clone, Copy)]
enum Place {
    Node(Option<u64>),
    Job(u64),
}

struct Waiting {
    time: u64,
    what: What,
    request: Arc<Request>,
    place: Place,
}

pub(super) struct Event {
    pub what: What,
    pub request: Arc<Request>,
    pub model: String,
}

pub(super) struct Books {
    pub pods: Table<Pod>,
    /// Whether each has been seen to end.
    pub jobs: Table<bool>,
    /// With their names.
    pub nodes: Table<(String, objects::Node)>,
    requests: HashSet<Arc<Request>>,
    events: Vec<Waiting>,
    /// An earlier holder has counted the events up to this time.
    floor: u64,
    /// Of objects, and of events.
    most: usize,
    hasher: ahash::RandomState,
}

impl Books {
    pub(super) fn new(floor: u64, most: usize) -> Self {
        let (pods, jobs, nodes, requests, events, hasher) = Default::default();
        Self { pods, jobs, nodes, requests, events, floor, most, hasher }
    }

    pub(super) fn id(&self, name: &(impl Hash + ?Sized)) -> u64 {
        self.hasher.hash_one(name)
    }

    pub(super) fn is_current(&self) -> bool {
        self.pods.is_current() && self.jobs.is_current() && self.nodes.is_current()
    }

    fn is_full(&self) -> bool {
        self.pods.rows.len() + self.jobs.rows.len() + self.nodes.rows.len() >= self.most
    }

    fn intern(&mut self, request: Request) -> Arc<Request> {
        if self.requests.len() > 2 * (self.pods.rows.len() + self.events.len()) + 1024 {
            self.requests.retain(|own| Arc::strong_count(own) > 1);
        }
        self.requests.get(&request).cloned().unwrap_or_else(|| {
            let request = Arc::new(request);
            self.requests.insert(request.clone());
            request
        })
    }

    /// What an object that `is_known` reports cannot have been counted, however old. False if there
    /// is no room.
    fn add(&mut self, event: Waiting, is_known: bool) -> bool {
        let (is_new, fits) = (is_known || event.time > self.floor, self.events.len() < self.most);
        self.events.extend((is_new && fits).then_some(event));
        fits || !is_new
    }

    /// False if there is no room.
    pub(super) fn put_pod(&mut self, id: u64, pod: objects::Pod) -> bool {
        let before = self.pods.remove(id).map(|own| own.seen);
        if before.is_none() && self.is_full() {
            return false;
        }
        let (request, created) = (self.intern(pod.request), pod.created);
        let node = Some(&*pod.node).filter(|name| !name.is_empty()).map(|name| self.id(name));
        let events = [
            pod.scheduled.map(|time| (time, What::Scheduled(time.saturating_sub(created)))),
            pod.started.map(|time| (time, What::Started(time.saturating_sub(created)))),
            pod.ended.filter(|_| pod.is_bare).map(ending),
        ];
        let (mut seen, mut fits) = (before.unwrap_or_default(), true);
        for (event, is_seen) in events.into_iter().zip(&mut seen) {
            if let Some((time, what)) = event.filter(|_| !std::mem::replace(is_seen, true)) {
                let event =
                    Waiting { time, what, request: request.clone(), place: Place::Node(node) };
                fits &= self.add(event, before.is_some());
            }
        }
        let (job, has_ended) = (pod.job.map_or(0, |uid| self.id(&*uid)), pod.ended.is_some());
        self.pods.insert(
            id,
            Pod { request, node, job, created, is_gated: pod.is_gated, has_ended, seen },
        );
        fits
    }

    /// False if there is no room.
    pub(super) fn put_job(&mut self, id: u64, job: objects::Job) -> bool {
        let before = self.jobs.remove(id);
        if before.is_none() && self.is_full() {
            return false;
        }
        self.jobs.insert(id, before == Some(true) || job.ended.is_some());
        job.ended.filter(|_| before != Some(true)).map(ending).is_none_or(|(time, what)| {
            let request = self.intern(job.request);
            self.add(Waiting { time, what, request, place: Place::Job(id) }, before.is_some())
        })
    }

    /// Nodes have a reserve, since the pods may be listed first. False if there is no room.
    pub(super) fn put_node(&mut self, id: u64, node: (String, objects::Node)) -> bool {
        let fits = self.nodes.remove(id).is_some() || self.nodes.rows.len() < self.most / 4;
        if fits {
            self.nodes.insert(id, node);
        }
        fits
    }

    /// Takes the events up to `until`.
    pub(super) fn settle(&mut self, until: u64) -> impl Iterator<Item = Event> {
        let due: Vec<_> = self.events.extract_if(.., |event| event.time <= until).collect();
        let job = |event: &Waiting| {
            if let Place::Job(id) = event.place { Some((id, None)) } else { None }
        };
        let mut nodes_of_jobs: HashMap<_, _> = due.iter().filter_map(job).collect();
        for (_, pod) in self.pods.iter().filter(|(_, pod)| pod.node.is_some()) {
            nodes_of_jobs.entry(pod.job).and_modify(|node| *node = pod.node);
        }
        due.into_iter().map(move |Waiting { what, request, place, .. }| {
            let node = match place {
                Place::Node(node) => node,
                Place::Job(id) => nodes_of_jobs.get(&id).copied().flatten(),
            };
            let model = node.and_then(|id| self.nodes.get(id)).map(|(_, node)| &*node.model);
            Event { what, model: model.unwrap_or(request.model()).into(), request }
        })
    }
}

fn ending((time, is_well): End) -> (u64, What) {
    (time, What::Ended(is_well))
}
