//! Senders that keep each scrape until the gateway has acknowledged it, as Prometheus and vmagent do.

use std::collections::VecDeque;
use std::ops::Range;

use fastrand::Rng;

use super::clock::{Clock, Millis, sleep};
use super::fleet::Target;
use super::protobuf::{Labels, Value, encode_labels, put_sample};
use super::schedule::Route;

/// One shard's part of a scrape.
struct Scrape {
    taken_at: Millis,
    request: Vec<u8>,
}

/// One shard of a sender. It has one request in flight at a time.
pub(super) struct Stream {
    route: Route,
    /// The scrapes that have not been acknowledged, future ones included.
    unsent: VecDeque<Scrape>,
    rng: Rng,
}

/// Creates the streams that carry a target's `pages`.
pub(super) fn streams(
    target: &Target,
    pages: &[Vec<(Labels, Value)>],
    route: &Route,
    rng: &mut Rng,
) -> Vec<Stream> {
    let mut streams = Vec::new();
    let replicas = match &route.replicas {
        None => vec![(None, 0, &[][..])],
        Some([a, b]) => vec![(Some("a"), 0, &a[..]), (Some("b"), route.replica_shift, &b[..])],
    };
    for (replica, shift, gaps) in replicas {
        let mut shards: Vec<_> = (0..route.shards).map(|_| VecDeque::new()).collect();
        let mut add = |page: &[(Labels, Value)], taken_at, time| {
            for (shard, request) in shards.iter_mut().zip(encode(page, replica, time, route.shards))
            {
                shard.push_back(Scrape { taken_at, request });
            }
        };
        for (scrape, page) in pages.iter().enumerate() {
            let taken_at = target.taken_at(scrape) + shift;
            if is_within(gaps, taken_at) {
                continue;
            }
            add(page, taken_at, target.time_of(scrape) + shift);
            for &(at, lead) in &route.future_scrapes {
                if (taken_at..taken_at + target.interval).contains(&at) {
                    add(page, at, at + lead);
                }
            }
        }
        let stream = |unsent| Stream { route: route.clone(), unsent, rng: rng.fork() };
        streams.extend(shards.into_iter().map(stream));
    }
    streams
}

/// Encodes a page as one request for each shard.
fn encode(
    page: &[(Labels, Value)],
    replica: Option<&str>,
    time: Millis,
    shards: usize,
) -> Vec<Vec<u8>> {
    let mut requests = vec![Vec::new(); shards];
    for (labels, value) in page {
        let mut labels = labels.clone();
        labels.extend(replica.map(|name| ("prometheus_replica".into(), name.into())));
        let encoded = encode_labels(&labels);
        let shard = encoded.iter().map(|&byte| usize::from(byte)).sum::<usize>() % shards;
        put_sample(&encoded, time, *value, &mut requests[shard]);
    }
    requests
}

fn is_within(spans: &[Range<Millis>], time: Millis) -> bool {
    spans.iter().any(|span| span.contains(&time))
}

impl Stream {
    /// When the oldest scrape that has not been acknowledged is taken.
    pub(super) fn oldest_unsent(&self) -> Option<Millis> {
        self.unsent.iter().map(|scrape| scrape.taken_at).min()
    }

    async fn back_off(&mut self) {
        sleep(self.rng.i64(self.route.max_backoff / 10..self.route.max_backoff)).await;
    }

    /// Sends each scrape once it has been taken. `post` gives whether a request was acknowledged. If
    /// the future is dropped, the next call repeats the request that was in flight.
    pub(super) async fn run(&mut self, clock: Clock, post: &impl AsyncFn(&[u8]) -> bool) {
        if self.unsent.front().is_some_and(|scrape| scrape.taken_at <= clock.now()) {
            self.back_off().await;
        }
        while let Some(next) = self.unsent.front() {
            clock.sleep_until(next.taken_at.max(clock.now()) + self.rng.i64(1..300)).await;
            let now = clock.now();
            let backlog = self.unsent.iter().take_while(|scrape| scrape.taken_at <= now).count();
            let count = backlog.min(self.route.max_scrapes_per_request);
            let may_overtake = self.route.reorders && self.rng.u8(..3) == 0;
            let first = if may_overtake && backlog >= 2 * count { count } else { 0 };
            let mut request = Vec::new();
            for scrape in self.unsent.range(first..first + count) {
                request.extend_from_slice(&scrape.request);
            }
            if is_within(&self.route.cuts, now) || !post(&request).await {
                self.back_off().await;
            } else if !self.route.repeats || self.rng.u8(..8) > 0 {
                self.unsent.drain(first..first + count);
            }
        }
    }
}
