//! A made-up scheduler, with the `kubernetes` receiver's metrics. Only the numbers of free GPUs
//! follow from the simulated cards. The queued pods are unrelated to the pods on those cards.

use fastrand::Rng;
use gpupipe_model::Labels;

use super::card::{GPUS_PER_NODE, MODEL, SimulatedCard, node_name};
use super::workload::TENANTS;
use crate::queue_metrics::{self as metrics, Histogram, Page};

/// What one tenant's pods ask of the scheduler.
struct Demand {
    longest_wait_seconds: u64,
    gpus_per_pod: u64,
}

/// The demand of each tenant, in the order of [`TENANTS`].
const DEMAND: [Demand; TENANTS.len()] = [
    Demand { longest_wait_seconds: 900, gpus_per_pod: 8 },
    Demand { longest_wait_seconds: 20, gpus_per_pod: 1 },
    Demand { longest_wait_seconds: 120, gpus_per_pod: 1 },
    Demand { longest_wait_seconds: 280, gpus_per_pod: 2 },
];
/// The mean time between a tenant's pods.
const SECONDS_BETWEEN_PODS: f64 = 5.0;

#[derive(Default)]
struct TenantQueue {
    waits: Histogram,
    starts: Histogram,
    succeeded: u64,
    failed: u64,
    pending: u64,
    oldest: u64,
}

#[derive(Default)]
pub(super) struct Queue([TenantQueue; TENANTS.len()]);

impl Queue {
    pub(super) fn step(&mut self, seconds: f64, rng: &mut Rng) {
        for (queue, demand) in self.0.iter_mut().zip(DEMAND) {
            if rng.f64() < seconds / SECONDS_BETWEEN_PODS {
                let wait = rng.u64(..demand.longest_wait_seconds);
                queue.waits.add(wait);
                queue.starts.add(wait + rng.u64(5..40));
                if rng.u8(..10) == 0 {
                    queue.failed += 1;
                } else {
                    queue.succeeded += 1;
                }
                queue.pending = rng.u64(1..4);
                queue.oldest = rng.u64(..demand.longest_wait_seconds);
            }
        }
    }

    pub(super) fn report(&self, cards: &[SimulatedCard]) -> Page {
        let mut page = Page::default();
        let labels = |more: &[(&str, &str)]| {
            Labels::from_pairs(
                [("model", MODEL), ("simulated", "true")].iter().chain(more).copied(),
            )
        };
        let resource = ("resource", "nvidia.com/gpu");
        let mut all_free = 0;
        for (node, cards) in (0..).zip(cards.chunks(GPUS_PER_NODE as usize)) {
            let free = cards.iter().filter(|card| card.is_free()).count() as u64;
            let gauge_labels = labels(&[("node", &node_name(node)), resource]);
            page.gauge(&metrics::ALLOCATABLE, &gauge_labels, cards.len() as u64);
            page.gauge(&metrics::FREE, &gauge_labels, free);
            page.gauge(&metrics::FRAGMENTED, &gauge_labels, free % u64::from(GPUS_PER_NODE));
            all_free += free;
        }
        for ((queue, (name, _)), demand) in self.0.iter().zip(TENANTS).zip(DEMAND) {
            let gpus = demand.gpus_per_pod;
            let tenant = ("namespace", name);
            queue.waits.report(&metrics::WAIT, &labels(&[tenant]), false, &mut page);
            queue.starts.report(&metrics::START, &labels(&[tenant]), false, &mut page);
            for (result, count) in [("succeeded", queue.succeeded), ("failed", queue.failed)] {
                page.counter(
                    &metrics::FINISHED,
                    labels(&[tenant, ("result", result)]),
                    count,
                    false,
                );
            }
            let gauge_labels = labels(&[tenant, resource]);
            let asked = queue.pending * gpus;
            page.gauge(&metrics::PENDING_PODS, &gauge_labels, queue.pending);
            page.gauge(&metrics::PENDING_GPUS, &gauge_labels, asked);
            page.gauge(&metrics::OLDEST, &gauge_labels, queue.oldest);
            page.gauge(
                &metrics::BLOCKED,
                &gauge_labels,
                if (2..=all_free).contains(&gpus) { asked } else { 0 },
            );
        }
        page
    }
}
