//! Holds points from the future until it is known whether their source's clock is steadily ahead.
//!
//! A point is held if it is further ahead than its source is believed to be. The next point of the
//! same series decides. If that is later, the source's lead is believed and its held points are
//! released. If it is earlier, the held scrape is dropped. With no next point, a held point is
//! released once its time has come. A source that is on time has no state here.

use std::hash::{Hash, Hasher};
use std::time::Duration;

use ahash::HashMap;
use gpupipe_model::state::OrderedMap;
use gpupipe_model::store::{SeriesId, SeriesMap, Store};
use gpupipe_model::time::{EXPIRY, LOOKBACK, MAX_AHEAD, MAX_SCRAPE_GAP};
use gpupipe_model::{Batch, Point, Timestamp};
use serde::{Deserialize, Serialize};
use siphasher::sip::SipHasher13;
use tracing::warn;

use super::copies::SPLIT_WAIT;
use super::kept_point::KeptPoint;
use super::metrics::Metrics;

/// How far past its source's believed clock a point may be without being held.
pub(super) const TOLERANCE: Duration = Duration::from_secs(2);
/// The labels that tell sources apart, beside the replica labels and the OTLP resource.
const SOURCE_LABELS: [&str; 4] = ["job", "instance", "node", "Hostname"];
/// Timestamps of a source that are closer together than this belong to one scrape.
const MIN_INTERVAL: Duration = Duration::from_millis(100);
/// The memory of a source, and that of a held point beside the point itself.
const SOURCE_BYTES: usize = 256;
const HELD_BYTES: usize = 64;

/// What one call works with.
pub(super) struct Call<'a> {
    pub store: &'a Store,
    pub metrics: &'a Metrics,
    pub replica_labels: &'a [String],
    pub now: Timestamp,
    /// The service time.
    pub served: Timestamp,
}

#[derive(Deserialize, Serialize)]
struct Held {
    point: KeptPoint,
    source: u64,
    /// How far ahead the point was when it arrived.
    lead: Duration,
    /// The service time at which the point arrived.
    arrived: Timestamp,
}

/// A source that has lately sent points from the future.
#[derive(Default, Deserialize, Serialize)]
struct Source {
    /// How far ahead the source's clock is believed to be.
    lead: Duration,
    /// The greatest believed lead since leads were last aged.
    recent_lead: Duration,
    /// The time of the newest believed point.
    newest: Timestamp,
    /// The time between the source's scrapes. Zero until a scrape has confirmed another.
    interval: Duration,
    /// The series that may have a held point.
    held: Vec<SeriesId>,
    /// The service time before which no held point is due.
    next_due: Timestamp,
}

impl Source {
    /// Whether a point at `time` fits the source's clock. One that is less than two intervals after
    /// the newest does, since the scrape after it will still be later.
    fn is_believed(&self, time: Timestamp, now: Timestamp) -> bool {
        time <= now + self.lead + TOLERANCE || time <= self.newest + self.interval * 7 / 4
    }

    fn believe(&mut self, time: Timestamp, lead: Duration) {
        self.lead = self.lead.max(lead);
        self.recent_lead = self.recent_lead.max(lead);
        let step = time.since(self.newest);
        if step >= MIN_INTERVAL {
            self.interval = self.interval.min(step);
        }
        self.newest = self.newest.max(time);
    }
}

/// The sources whose clocks are ahead, and their held points.
#[derive(Default, Deserialize, Serialize)]
pub(super) struct Clocks {
    sources: OrderedMap<u64, Source>,
    /// At most one point for each series.
    held: HashMap<SeriesId, Held>,
    held_bytes: usize,
    /// The service time at which leads were last aged.
    aged: Timestamp,
    /// The source of each series that has been ahead.
    #[serde(skip)]
    source_keys: SeriesMap<u64>,
    /// The sources of which this batch has decided a held point, each with the time that it refuted.
    #[serde(skip)]
    decided: OrderedMap<u64, Option<Timestamp>>,
}

impl Clocks {
    /// Whether every point of `batch` passes as it is, with no other effect.
    #[inline]
    pub(super) fn passes(&self, batch: &Batch, now: Timestamp) -> bool {
        let limit = now + TOLERANCE;
        batch.iter().all(|point| point.time <= limit)
            && (self.held.is_empty() || !batch.series().iter().any(|id| self.held.contains_key(id)))
    }

    /// Copies to `out` the points of `batch` that pass, and adds the held points that it confirms.
    /// Returns how many were added.
    pub(super) fn process(&mut self, batch: &Batch, out: &mut Batch, call: &Call<'_>) -> usize {
        let mut passed = 0;
        for point in batch.iter() {
            if !self.held.is_empty() {
                self.decide(point, out, call);
            }
            if point.time <= call.now + TOLERANCE || self.check(point, call) {
                out.push(point);
                passed += 1;
            }
        }
        for (key, refuted) in std::mem::take(&mut self.decided) {
            self.review(key, refuted, out, call);
        }
        out.len() - passed
    }

    /// Releases or drops the held point of the series that `next` belongs to.
    fn decide(&mut self, next: Point<'_>, out: &mut Batch, call: &Call<'_>) {
        if self.held.get(&next.series).is_none_or(|held| held.point.time == next.time) {
            return;
        }
        let Some(held) = self.take(next.series) else { return };
        let refuted = self.decided.entry(held.source).or_default();
        if next.time < held.point.time {
            *refuted = Some(held.point.time);
            return report_dropped(next.series, held.lead, call);
        }
        out.push(held.point.point(next.series));
        let source = self.sources.entry(held.source).or_default();
        source.believe(held.point.time, held.lead);
        let step = next.time.since(held.point.time);
        let elapsed = call.served.since(held.arrived);
        if step <= elapsed + MAX_SCRAPE_GAP {
            source.interval = step;
        }
    }

    /// Returns whether a point from the future is believed. Otherwise holds it, if there is room.
    fn check(&mut self, point: Point<'_>, call: &Call<'_>) -> bool {
        let key = self.source_key(point.series, call);
        let lead = point.time.since(call.now);
        let max_bytes = call.store.max_bytes() / 8;
        if !self.sources.contains_key(&key) && self.bytes() >= 2 * max_bytes {
            call.metrics.store_full.add(1);
            return false;
        }
        let has_room = self.held_bytes < max_bytes && call.store.has_room();
        let may_hold_one = self.bytes() < 2 * max_bytes;
        let source = self.sources.entry(key).or_default();
        if self.held.contains_key(&point.series) {
            call.metrics.deferred.add(1);
            return false;
        }
        if source.is_believed(point.time, call.now) {
            source.believe(point.time, lead);
            return true;
        }
        // One held point is enough for the source's next scrape to be believed.
        if !(has_room || source.held.is_empty() && may_hold_one) {
            call.metrics.store_full.add(1);
            return false;
        }
        let held = Held { point: KeptPoint::new(point), source: key, lead, arrived: call.served };
        source.next_due = source.next_due.min(due_at(&held));
        source.held.push(point.series);
        self.held_bytes += HELD_BYTES + held.point.bytes();
        self.held.insert(point.series, held);
        call.metrics.deferred.add(1);
        false
    }

    fn source_key(&mut self, series: SeriesId, call: &Call<'_>) -> u64 {
        if let Some(key) = self.source_keys.get(series) {
            return key;
        }
        let view = call.store.view(series);
        let mut hasher = SipHasher13::new();
        SOURCE_LABELS.map(|label| view.label(label)).hash(&mut hasher);
        for label in call.replica_labels {
            view.label(label).bytes().for_each(|byte| hasher.write_u8(byte));
        }
        view.origin.attributes().hash(&mut hasher);
        self.source_keys.insert(series, hasher.finish());
        hasher.finish()
    }

    fn take(&mut self, series: SeriesId) -> Option<Held> {
        let held = self.held.remove(&series)?;
        self.held_bytes = self.held_bytes.saturating_sub(HELD_BYTES + held.point.bytes());
        Some(held)
    }

    /// Releases a source's held points that are now believed or due, and drops those at the
    /// `refuted` time.
    fn review(&mut self, key: u64, refuted: Option<Timestamp>, out: &mut Batch, call: &Call<'_>) {
        let Some(mut source) = self.sources.get_mut(&key).map(std::mem::take) else { return };
        source.next_due = Timestamp(u64::MAX);
        let mut seen = ahash::HashSet::default();
        for series in std::mem::take(&mut source.held) {
            let Some(held) = self.held.get(&series).filter(|held| held.source == key) else {
                continue;
            };
            let (time, lead, due) = (held.point.time, held.lead, due_at(held));
            let is_due = due <= call.served;
            if refuted == Some(time) || is_due && lead > MAX_AHEAD {
                self.take(series);
                report_dropped(series, lead, call);
            } else if is_due || time <= source.newest || lead <= source.lead + TOLERANCE {
                // A lead that is shorter than the source's interval is never confirmed by a next
                // point. Believing it spares every later scrape the wait.
                if lead <= MAX_SCRAPE_GAP {
                    source.believe(time, lead);
                }
                out.extend(self.take(series).iter().map(|held| held.point.point(series)));
            } else if seen.insert(series) {
                source.held.push(series);
                source.next_due = source.next_due.min(due);
            }
        }
        self.sources.insert(key, source);
    }

    /// Releases the points whose time has come, and forgets leads that no longer show.
    pub(super) fn tick(&mut self, out: &mut Batch, call: &Call<'_>) {
        if !self.held.is_empty() {
            let is_due =
                |source: &Source| !source.held.is_empty() && source.next_due <= call.served;
            let due = self.sources.iter().filter(|(_, source)| is_due(source));
            for key in due.map(|(&key, _)| key).collect::<Vec<_>>() {
                self.review(key, None, out, call);
            }
        }
        if call.served.since(self.aged) >= LOOKBACK {
            self.aged = call.served;
            self.sources.retain(|_, source| {
                source.lead = std::mem::take(&mut source.recent_lead);
                !source.lead.is_zero() || !source.held.is_empty()
            });
            self.held.shrink_to_fit();
        }
    }

    /// Releases every held point, except those that are too far ahead for any backend.
    pub(super) fn flush(&mut self, out: &mut Batch, call: &Call<'_>) {
        for series in std::mem::take(&mut self.sources).into_values().flat_map(|source| source.held)
        {
            let Some(held) = self.take(series) else { continue };
            if held.point.time > call.now + MAX_AHEAD {
                report_dropped(series, held.lead, call);
            } else {
                out.push(held.point.point(series));
            }
        }
    }

    /// Forgets which source each series has, after a change of the replica labels.
    pub(super) fn forget_source_keys(&mut self) {
        self.source_keys = SeriesMap::default();
    }

    pub(super) fn holds(&self, keep: &mut dyn FnMut(SeriesId)) {
        self.held.keys().for_each(|&series| keep(series));
    }

    pub(super) fn held_points(&self) -> usize {
        self.held.len()
    }

    pub(super) fn bytes(&self) -> usize {
        self.held_bytes + self.sources.len() * SOURCE_BYTES
    }
}

/// The service time at which a held point that nothing has decided is released, or dropped if it is
/// over [`MAX_AHEAD`] ahead. It is not a wall-clock time, because after an outage the backlog has yet
/// to refute the point. It leaves time for a scrape from just before the point's time to arrive.
fn due_at(held: &Held) -> Timestamp {
    held.arrived + if held.lead > MAX_AHEAD { EXPIRY } else { held.lead + SPLIT_WAIT }
}

/// Counts and logs a held point that is dropped.
fn report_dropped(series: SeriesId, lead: Duration, call: &Call<'_>) {
    // The point was counted as deferred when it was held, so it is first produced again.
    call.metrics.produced.add(1);
    call.metrics.too_far_ahead.add(1);
    if call.metrics.clock_log.allows() {
        let view = call.store.view(series);
        warn!(
            parent: call.metrics.meter.span(),
            "dropped a sample of {:?} from {:?} that was stamped {} s ahead, since no later one \
             agreed with it; check the time synchronisation of the host that stamps it",
            view.metric.name,
            view.first_label(&["instance", "node", "Hostname", "host.name", "job"]),
            lead.as_secs(),
        );
    }
}
