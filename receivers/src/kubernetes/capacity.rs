//! The gauges: what is queued, what is free, and what is free in vain.
//!
//! A pod is taken to fit a node that has enough of its resource and one of its models. Whatever else
//! the scheduler weighs is left out.

use std::collections::BTreeMap;
use std::sync::Arc;

use ahash::HashMap;
use gpupipe_model::Labels;

use super::books::Books;
use super::objects::Request;
use crate::queue_metrics::{self as page, MAX_ACCOUNTS, Page};

/// The live pods that have one request.
#[derive(Default)]
struct Workload {
    queued: u64,
    /// Those of them that the scheduler may place.
    ungated: u64,
    longest_wait: u64,
}

/// The open nodes of one resource and model.
#[derive(Default)]
struct Pool {
    free: u64,
    most_free: u32,
    largest: u32,
    /// The least that a queued pod which could run here asks for.
    least_wanted: Option<u32>,
    /// One of those pods is blocked.
    is_scattered: bool,
}

/// By resource and model.
type Pools<'a> = BTreeMap<(&'a str, &'a str), Pool>;

/// Notes a queued pod in the pools that it could run in. True if just their scattering keeps it out.
fn is_blocked(request: &Request, (resource, wanted): (&str, u32), pools: &mut Pools<'_>) -> bool {
    let suits =
        |model: &str| request.models.is_empty() || request.models.iter().any(|own| own == model);
    let mut own: Vec<_> = pools
        .iter_mut()
        .filter(|(key, _)| key.0 == resource && suits(key.1))
        .map(|(_, pool)| pool)
        .collect();
    let fits = own.iter().any(|pool| pool.most_free >= wanted);
    let mut is_blocked = false;
    for pool in own.iter_mut().filter(|pool| pool.largest >= wanted) {
        pool.least_wanted = Some(pool.least_wanted.map_or(wanted, |least| least.min(wanted)));
        let is_scattered = !fits && pool.free >= wanted.into();
        pool.is_scattered |= is_scattered;
        is_blocked |= is_scattered;
    }
    is_blocked
}

pub(super) fn report(books: &Books, now: u64, page: &mut Page) {
    let (mut used, mut workloads) = (HashMap::<_, u32>::default(), HashMap::default());
    for (_, pod) in books.pods.iter() {
        // A tenant with nothing queued has a 0 for as long as it has any pod.
        let (_, workload) = workloads
            .entry(Arc::as_ptr(&pod.request))
            .or_insert((&*pod.request, Workload::default()));
        match pod.node {
            _ if pod.has_ended => {}
            Some(node) => pod.request.gpus.iter().for_each(|(resource, amount)| {
                let used = used.entry((node, &**resource)).or_default();
                *used = used.saturating_add(*amount);
            }),
            None => {
                workload.queued += 1;
                workload.ungated += u64::from(!pod.is_gated);
                workload.longest_wait = workload.longest_wait.max(now.saturating_sub(pod.created));
            }
        }
    }

    let (mut pools, mut offers) = (Pools::new(), Vec::new());
    for (id, (name, node)) in books.nodes.iter() {
        for (resource, &size) in &node.gpus {
            let (key, open) = ((&**resource, &*node.model), if node.is_open { size } else { 0 });
            let free = open.saturating_sub(used.get(&(id, key.0)).copied().unwrap_or(0));
            let pool = pools.entry(key).or_default();
            pool.free += u64::from(free);
            (pool.most_free, pool.largest) = (pool.most_free.max(free), pool.largest.max(open));
            offers.push((name, key, size, free));
        }
    }

    // GPUs, pods, blocked GPUs, and the longest wait.
    let mut queues = HashMap::<Labels, [u64; 4]>::default();
    let mut workloads: Vec<_> = workloads.into_values().collect();
    // So that the same tenants overflow in each round.
    workloads.sort_by(|(a, _), (b, _)| {
        a.tenant.pairs().cmp(b.tenant.pairs()).then(a.model().cmp(b.model()))
    });
    for (request, Workload { queued, ungated, longest_wait }) in workloads {
        for (resource, wanted) in &request.gpus {
            let is_blocked = ungated > 0 && is_blocked(request, (resource, *wanted), &mut pools);
            let more = [("model", request.model()), ("resource", resource)];
            let labels = Labels::from_pairs(request.tenant.pairs().chain(more));
            let has_room = queues.len() < MAX_ACCOUNTS || queues.contains_key(&labels);
            let [gpus, pods, blocked, oldest] =
                queues.entry(if has_room { labels } else { page::overflow() }).or_default();
            *gpus += queued * u64::from(*wanted);
            *pods += queued;
            *blocked += ungated * u64::from(*wanted) * u64::from(is_blocked);
            *oldest = longest_wait.max(*oldest);
        }
    }

    for (labels, values) in queues {
        let families = [&page::PENDING_GPUS, &page::PENDING_PODS, &page::BLOCKED, &page::OLDEST];
        families
            .into_iter()
            .zip(values)
            .for_each(|(family, value)| page.gauge(family, &labels, value));
    }
    for (name, key, size, free) in offers {
        let is_in_vain = |pool: &Pool| pool.is_scattered && Some(free) < pool.least_wanted;
        let fragmented = if pools.get(&key).is_some_and(is_in_vain) { free } else { 0 };
        let labels = Labels::from_pairs([("model", key.1), ("node", &**name), ("resource", key.0)]);
        for (family, value) in
            [(&page::ALLOCATABLE, size), (&page::FREE, free), (&page::FRAGMENTED, fragmented)]
        {
            page.gauge(family, &labels, value.into());
        }
    }
}
