//! Computes the gauges of the GPU queue: the GPUs that pods wait for, the GPUs that are free, and
//! the free GPUs that are too scattered to use.
//!
//! A pod is taken to fit a node that has enough free GPUs of the pod's resource and of one of the
//! pod's models. Whatever else the scheduler weighs is left out.

use std::collections::BTreeMap;
use std::sync::Arc;

use ahash::HashMap;
use gpupipe_model::Labels;

use super::cache::ClusterCache;
use super::objects::Request;
use crate::queue_metrics::{self as metrics, MAX_LABEL_SETS, Page};

/// The pods that make one and the same request.
struct Workload<'a> {
    request: &'a Request,
    /// The number of pods that wait for a node.
    queued: u64,
    /// The number of queued pods with no scheduling gate, which the scheduler may therefore place.
    ungated: u64,
    longest_wait: u64,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct PoolKey<'a> {
    resource: &'a str,
    model: &'a str,
}

/// The GPUs of one resource and model on the schedulable nodes.
#[derive(Default)]
struct Pool {
    free: u64,
    /// The most GPUs that are free on any one node.
    most_free: u32,
    /// The most GPUs that any one node has.
    largest_node: u32,
    /// The smallest request among the queued pods that one of the pool's nodes is large enough for.
    smallest_request: Option<u32>,
    /// Whether some queued pod would fit, if only the pool's free GPUs were on one node.
    is_fragmented: bool,
}

type Pools<'a> = BTreeMap<PoolKey<'a>, Pool>;

/// One node's GPUs of one resource.
struct NodeGpus<'a> {
    node: &'a str,
    pool: PoolKey<'a>,
    allocatable: u32,
    free: u32,
}

/// The queued pods of one tenant, model and resource.
#[derive(Default)]
struct Queue {
    gpus: u64,
    pods: u64,
    blocked_gpus: u64,
    longest_wait: u64,
}

/// Adds the gauges of the queue and of each node to `page`. `now` is in seconds since 1970.
pub(super) fn report(cache: &ClusterCache, now: u64, page: &mut Page) {
    let (mut pools, nodes) = free_gpus(cache);
    for (labels, queue) in queues(workloads(cache, now), &mut pools) {
        page.gauge(&metrics::PENDING_GPUS, &labels, queue.gpus);
        page.gauge(&metrics::PENDING_PODS, &labels, queue.pods);
        page.gauge(&metrics::BLOCKED, &labels, queue.blocked_gpus);
        page.gauge(&metrics::OLDEST, &labels, queue.longest_wait);
    }
    for NodeGpus { node, pool, allocatable, free } in nodes {
        let is_unusable = pools.get(&pool).is_some_and(|pool| {
            pool.is_fragmented && pool.smallest_request.is_some_and(|smallest| free < smallest)
        });
        let fragmented = if is_unusable { free } else { 0 };
        let labels = Labels::from_pairs([
            ("model", pool.model),
            ("node", node),
            ("resource", pool.resource),
        ]);
        page.gauge(&metrics::ALLOCATABLE, &labels, allocatable.into());
        page.gauge(&metrics::FREE, &labels, free.into());
        page.gauge(&metrics::FRAGMENTED, &labels, fragmented.into());
    }
}

/// Groups the pods by their request. Pods that are not queued make a workload too, so that a
/// tenant's gauges stay at 0 for as long as the tenant has any pod.
fn workloads(cache: &ClusterCache, now: u64) -> Vec<Workload<'_>> {
    let mut workloads = HashMap::default();
    for (_, pod) in cache.pods.iter() {
        let workload = workloads.entry(Arc::as_ptr(&pod.request)).or_insert(Workload {
            request: &pod.request,
            queued: 0,
            ungated: 0,
            longest_wait: 0,
        });
        if pod.has_ended || pod.node.is_some() {
            continue;
        }
        workload.queued += 1;
        if !pod.is_gated {
            workload.ungated += 1;
        }
        workload.longest_wait = workload.longest_wait.max(now.saturating_sub(pod.created));
    }
    workloads.into_values().collect()
}

/// Counts the free GPUs of each pool and of each node. An unschedulable node has no free GPUs.
fn free_gpus(cache: &ClusterCache) -> (Pools<'_>, Vec<NodeGpus<'_>>) {
    let mut used = HashMap::<_, u32>::default();
    for (_, pod) in cache.pods.iter().filter(|(_, pod)| !pod.has_ended) {
        let Some(node) = pod.node else { continue };
        for (resource, amount) in &pod.request.gpus {
            let used = used.entry((node, resource.as_str())).or_default();
            *used = used.saturating_add(*amount);
        }
    }

    let mut pools = Pools::new();
    let mut nodes = Vec::new();
    for (id, node) in cache.nodes.iter() {
        for (resource, &allocatable) in &node.gpus {
            let key = PoolKey { resource, model: &node.model };
            let schedulable = if node.is_schedulable { allocatable } else { 0 };
            let used = used.get(&(id, key.resource)).copied().unwrap_or(0);
            let free = schedulable.saturating_sub(used);
            let pool = pools.entry(key).or_default();
            pool.free += u64::from(free);
            pool.most_free = pool.most_free.max(free);
            pool.largest_node = pool.largest_node.max(schedulable);
            nodes.push(NodeGpus { node: &node.name, pool: key, allocatable, free });
        }
    }
    (pools, nodes)
}

/// Adds up the queued pods by tenant, model and resource, and records their demand in the `pools`.
fn queues(mut workloads: Vec<Workload<'_>>, pools: &mut Pools<'_>) -> HashMap<Labels, Queue> {
    // Sort the workloads, so that the tenants which exceed `MAX_LABEL_SETS`, and are merged into
    // the overflow series, are the same at every interval.
    workloads.sort_by(|Workload { request: a, .. }, Workload { request: b, .. }| {
        a.tenant.pairs().cmp(b.tenant.pairs()).then(a.model().cmp(b.model()))
    });
    let mut queues = HashMap::<Labels, Queue>::default();
    for Workload { request, queued, ungated, longest_wait } in workloads {
        for (resource, wanted) in &request.gpus {
            let is_blocked = ungated > 0 && record_demand(request, resource, *wanted, pools);
            let more = [("model", request.model()), ("resource", resource)];
            let mut labels = Labels::from_pairs(request.tenant.pairs().chain(more));
            if queues.len() >= MAX_LABEL_SETS && !queues.contains_key(&labels) {
                labels = metrics::overflow_labels();
            }
            let queue = queues.entry(labels).or_default();
            queue.gpus += queued * u64::from(*wanted);
            queue.pods += queued;
            if is_blocked {
                queue.blocked_gpus += ungated * u64::from(*wanted);
            }
            queue.longest_wait = queue.longest_wait.max(longest_wait);
        }
    }
    queues
}

/// Records a queued pod's request for `wanted` GPUs in each pool where the pod could run. Returns
/// whether the pod is blocked: no node has enough free GPUs, although one of those pools has.
fn record_demand(request: &Request, resource: &str, wanted: u32, pools: &mut Pools<'_>) -> bool {
    let suits = |key: &PoolKey<'_>| key.resource == resource && request.accepts_model(key.model);
    let fits_a_node = pools.iter().any(|(key, pool)| suits(key) && pool.most_free >= wanted);
    let mut is_blocked = false;
    for (key, pool) in pools {
        if !suits(key) || pool.largest_node < wanted {
            continue;
        }
        pool.smallest_request = Some(pool.smallest_request.unwrap_or(wanted).min(wanted));
        if !fits_a_node && pool.free >= u64::from(wanted) {
            pool.is_fragmented = true;
            is_blocked = true;
        }
    }
    is_blocked
}
