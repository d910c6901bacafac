//! A made-up scheduler, with the `kubernetes` receiver's metrics. Only its free GPUs follow from the
//! simulated cards; its pods are not theirs.

use fastrand::Rng;
use gpupipe_model::Labels;

use super::GPUS_PER_NODE;
use super::card::{MODEL, SimulatedCard, node_name};
use super::workload::TENANTS;
use crate::queue_metrics::{self as metrics, Histogram, Page};

/// By tenant: the longest wait in seconds, and the GPUs that a pod asks for.
const DEMAND: [(u64, u64); TENANTS.len()] = [(900, 8), (20, 1), (120, 1), (280, 2)];
/// The mean time between a tenant's pods.
const SECONDS_BETWEEN_PODS: f64 = 5.0;

#[derive(Default)]
struct Account {
    waits: Histogram,
    starts: Histogram,
    succeeded: u64,
    failed: u64,
    pending: u64,
    oldest: u64,
}

#[derive(Default)]
pub(super) struct Queue([Account; TENANTS.len()]);

impl Queue {
    pub(super) fn step(&mut self, seconds: f64, rng: &mut Rng) {
        for (account, (longest, _)) in self.0.iter_mut().zip(DEMAND) {
            if rng.f64() < seconds / SECONDS_BETWEEN_PODS {
                let wait = rng.u64(..longest);
                account.waits.add(wait);
                account.starts.add(wait + rng.u64(5..40));
                *if rng.u8(..10) == 0 { &mut account.failed } else { &mut account.succeeded } += 1;
                (account.pending, account.oldest) = (rng.u64(1..4), rng.u64(..longest));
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
        let (resource, mut all_free) = (("resource", "nvidia.com/gpu"), 0);
        for (node, cards) in (0..).zip(cards.chunks(GPUS_PER_NODE as usize)) {
            let free = cards.iter().filter(|card| card.is_free()).count() as u64;
            let own = labels(&[("node", &node_name(node)), resource]);
            page.gauge(&metrics::ALLOCATABLE, &own, cards.len() as u64);
            page.gauge(&metrics::FREE, &own, free);
            page.gauge(&metrics::FRAGMENTED, &own, free % u64::from(GPUS_PER_NODE));
            all_free += free;
        }
        for ((account, (name, _)), (_, gpus)) in self.0.iter().zip(TENANTS).zip(DEMAND) {
            let tenant = ("namespace", name);
            account.waits.report(&metrics::WAIT, &labels(&[tenant]), false, &mut page);
            account.starts.report(&metrics::START, &labels(&[tenant]), false, &mut page);
            for (result, count) in [("succeeded", account.succeeded), ("failed", account.failed)] {
                page.counter(
                    (&metrics::FINISHED, ""),
                    labels(&[tenant, ("result", result)]),
                    count,
                    false,
                );
            }
            let (own, asked) = (labels(&[tenant, resource]), account.pending * gpus);
            page.gauge(&metrics::PENDING_PODS, &own, account.pending);
            page.gauge(&metrics::PENDING_GPUS, &own, asked);
            page.gauge(&metrics::OLDEST, &own, account.oldest);
            page.gauge(
                &metrics::BLOCKED,
                &own,
                if (2..=all_free).contains(&gpus) { asked } else { 0 },
            );
        }
        page
    }
}
