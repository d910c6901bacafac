//! Decides whether a sample that is missing may still arrive, so that a result should wait for it.
//!
//! A *source* is what sends its series together: a scrape target, a node or an OTLP resource. Each
//! source has its own clock, the time of its newest sample. A missing sample is awaited
//! - while its source is behind, until the source has used up `max_wait`. Time in which gpupipe was
//!   down or refusing, or in which the source was catching up, does not count; or
//! - for a while after its source has come back from a silence, since senders with parallel queues
//!   deliver a backlog out of order.
//!
//! Otherwise the source has gone on without the series, which has stopped.

use std::hash::{Hash, Hasher};
use std::time::Duration;

use ahash::HashMap;
use gpupipe_gpu::cards::{cluster, machine};
use gpupipe_model::Timestamp;
use gpupipe_model::state::Slab;
use gpupipe_model::store::SeriesView;
use gpupipe_model::time::ServiceClock;
use serde::{Deserialize, Serialize};
use siphasher::sip::SipHasher13;

/// The default of `max_wait`.
pub(crate) const MAX_WAIT: Duration = Duration::from_secs(240);
/// The longest that a gap may take to be filled. Each of vmagent's queues waits for up to a minute
/// between attempts, while the others drain the backlog.
const MAX_REORDER_WAIT: Duration = Duration::from_secs(75);
/// The labels that tell sources apart, beside the cluster, the machine and the OTLP resource.
const SOURCE_LABELS: [&str; 4] = ["job", "instance", "node", "Hostname"];

/// How long a gap of this `length` may take to be filled. Senders double their delay after each
/// failed attempt, so the retry that fills a short gap comes soon.
pub(crate) fn reorder_wait(length: Duration) -> Duration {
    length.saturating_mul(3).min(MAX_REORDER_WAIT)
}

fn source_key(series: &SeriesView<'_>) -> u64 {
    let mut hasher = SipHasher13::new();
    SOURCE_LABELS.map(|label| series.label(label)).hash(&mut hasher);
    (cluster(*series), machine(*series), series.origin.attributes()).hash(&mut hasher);
    hasher.finish()
}

/// Names one of the [`Sources`], until a [sweep](Sources::sweep) finds it unused.
#[derive(Clone, Copy, Debug, Default, Deserialize, Eq, Hash, PartialEq, Serialize)]
pub(crate) struct SourceId(u32);

/// A recent time in which a source sent nothing.
#[derive(Clone, Copy, Default, Deserialize, Serialize)]
struct Silence {
    length: Duration,
    /// When the source came back. Samples from before then are its backlog.
    ended: Timestamp,
    /// The service time at which a sample of the backlog last arrived.
    backlog_at: Timestamp,
}

#[derive(Default, Deserialize, Serialize)]
struct Source {
    key: u64,
    /// The time of the last sample that was observed.
    last: Timestamp,
    newest: Timestamp,
    /// When the newest sample arrived.
    arrived: Timestamp,
    /// The service time at which the newest sample arrived.
    served: Timestamp,
    /// How late the newest sample was, without the time that does not count against `max_wait`.
    lag: Duration,
    /// The longest recent silence, and the longest since that one.
    silences: [Silence; 2],
    /// The interval of one of the source's series, if the processor has reported any.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    interval: Option<Duration>,
}

/// The sources of a processor's input.
#[derive(Default, Deserialize, Serialize)]
pub(crate) struct Sources {
    all: Slab<Source>,
    by_key: HashMap<u64, SourceId>,
    /// The clock that leaves out the time in which gpupipe was down or refusing.
    pub clock: ServiceClock,
}

impl Sources {
    /// Finds or adds the source of a series. Call it once, when the series is planned.
    pub(crate) fn of(&mut self, series: &SeriesView<'_>) -> SourceId {
        self.of_at_most(series, usize::MAX)
    }

    /// Does the same, but adds no source past `max_sources`. The id is then one that is never awaited.
    pub(crate) fn of_at_most(&mut self, series: &SeriesView<'_>, max_sources: usize) -> SourceId {
        let key = source_key(series);
        if self.len() >= max_sources && !self.by_key.contains_key(&key) {
            return SourceId(u32::MAX);
        }
        self.find_or_add(key)
    }

    /// The source of a series, if it is known.
    pub(crate) fn find(&self, series: &SeriesView<'_>) -> Option<SourceId> {
        self.by_key.get(&source_key(series)).copied()
    }

    /// The source that stands in for those of series whose labels are not known.
    pub(crate) fn unknown(&mut self) -> SourceId {
        self.find_or_add(0)
    }

    fn find_or_add(&mut self, key: u64) -> SourceId {
        let add = || SourceId(self.all.insert(Source { key, ..Source::default() }) as u32);
        *self.by_key.entry(key).or_insert_with(add)
    }

    /// Records that a sample or a stale marker of `time` has arrived from a source.
    #[inline]
    pub(crate) fn observe(&mut self, id: SourceId, time: Timestamp, now: Timestamp) {
        if let Some(source) = self.all.get_mut(id.0 as usize)
            && source.last != time
        {
            source.observe(time, now, self.clock.at(now));
        }
    }

    /// Records the interval of one of a source's series.
    #[inline]
    pub(crate) fn set_interval(&mut self, id: SourceId, interval: Option<Duration>) {
        if let Some(source) = self.all.get_mut(id.0 as usize) {
            source.interval = interval.or(source.interval);
        }
    }

    /// The interval that a new series of a source is expected to have.
    pub(crate) fn interval(&self, id: SourceId) -> Option<Duration> {
        self.all.get(id.0 as usize)?.interval
    }

    /// Whether the sample that follows a series' sample at `last` may still arrive. `interval` is the
    /// usual time between the series' samples, and `max_wait` how long past its due time a sample is
    /// waited for. The sample may be missing from the end of the series, or from a gap in it.
    pub(crate) fn is_awaited(
        &self,
        id: SourceId,
        last: Timestamp,
        interval: Duration,
        max_wait: Duration,
        now: Timestamp,
    ) -> bool {
        let Some(source) = self.all.get(id.0 as usize) else { return false };
        let served = self.clock.at(now);
        if !self.has_passed(id, last, interval) {
            return source.lag + served.since(source.served) <= interval + max_wait;
        }
        source.silences.iter().any(|&Silence { length, ended, backlog_at }| {
            // Every step of a source that has slowed down is a silence, and must not renew the wait for
            // an old gap.
            length > interval + interval / 2
                && ended.since(last) <= length.saturating_mul(3).saturating_add(max_wait)
                && served.since(backlog_at) <= reorder_wait(length).min(max_wait)
        })
    }

    /// Whether a source has gone past the sample that follows a series' sample at `last`. That takes
    /// the scrape after that sample's, since an outage can cut a scrape in two.
    pub(crate) fn has_passed(&self, id: SourceId, last: Timestamp, interval: Duration) -> bool {
        let source = self.all.get(id.0 as usize);
        source.is_some_and(|source| source.newest > last + interval + interval / 2)
    }

    /// The clock of the slowest source that has yet to reach `time`, and is still awaited.
    pub(crate) fn slowest_before(
        &self,
        time: Timestamp,
        max_wait: Duration,
        now: Timestamp,
    ) -> Option<Timestamp> {
        let is_behind = |&(position, source): &(usize, &Source)| {
            let id = SourceId(position as u32);
            source.newest < time
                && self.is_awaited(id, source.newest, Duration::ZERO, max_wait, now)
        };
        self.all.iter().filter(is_behind).map(|(_, source)| source.newest).min()
    }

    /// The number of sources.
    pub(crate) fn len(&self) -> usize {
        self.all.len()
    }

    /// Forgets the sources that `in_use` does not pass to the callback that it is given.
    pub(crate) fn sweep(&mut self, in_use: impl FnOnce(&mut dyn FnMut(SourceId))) {
        let mut is_used = vec![false; self.all.capacity()];
        in_use(&mut |id| {
            if let Some(is_used) = is_used.get_mut(id.0 as usize) {
                *is_used = true;
            }
        });
        self.all.retain(|position, _| is_used[position]);
        self.by_key.retain(|_, id| is_used[id.0 as usize]);
    }
}

impl Source {
    fn observe(&mut self, time: Timestamp, now: Timestamp, served: Timestamp) {
        self.last = time;
        for silence in &mut self.silences {
            if served.since(silence.backlog_at) > reorder_wait(silence.length) {
                *silence = Silence::default();
            } else if time < silence.ended {
                silence.backlog_at = served;
            }
        }
        if time <= self.newest {
            return;
        }
        if self.newest == Timestamp(0) {
            self.lag = Duration::ZERO;
        } else {
            let gained = time.since(self.newest);
            let length = gained.max(now.since(self.arrived));
            self.add_silence(Silence { length, ended: now, backlog_at: served });
            let elapsed = served.since(self.served);
            self.lag += elapsed;
            let is_catching_up = gained > elapsed + elapsed / 10;
            if is_catching_up {
                self.lag = self.lag.saturating_sub(gained);
            }
            self.lag = self.lag.min(now.since(time));
        }
        self.newest = time;
        self.arrived = now;
        self.served = served;
    }

    /// Records a silence in place of those that are shorter, or of about the same length.
    fn add_silence(&mut self, new: Silence) {
        let is_longer = |old: &Silence| old.length >= new.length + new.length / 4;
        self.silences = match self.silences {
            [first, second] if is_longer(&first) && is_longer(&second) => return,
            [longer, _] | [_, longer] if is_longer(&longer) => [longer, new],
            _ => [new, Silence::default()],
        };
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::at;

    const INTERVAL: Duration = Duration::from_secs(10);

    /// One source, whose samples at 0 s and 10 s have come on time.
    fn sources() -> (Sources, SourceId) {
        let mut sources = Sources::default();
        let id = SourceId(sources.all.insert(Source::default()) as u32);
        for time in [0, 10] {
            sources.observe(id, at(time), at(time));
        }
        (sources, id)
    }

    fn is_awaited(sources: &Sources, last: i64, now: i64) -> bool {
        sources.is_awaited(SourceId(0), at(last), INTERVAL, MAX_WAIT, at(now))
    }

    #[test]
    fn a_silent_source_is_awaited_for_max_wait_of_service_time() {
        let (mut sources, _) = sources();
        assert!(is_awaited(&sources, 10, 260) && !is_awaited(&sources, 10, 261));
        sources.clock.pause(Duration::from_secs(3000));
        assert!(is_awaited(&sources, 10, 3260) && !is_awaited(&sources, 10, 3261));
    }

    #[test]
    fn a_series_that_its_source_has_left_behind_is_not_awaited() {
        let (mut sources, id) = sources();
        sources.observe(id, at(20), at(20));
        assert!(is_awaited(&sources, 10, 20));
        sources.observe(id, at(30), at(30));
        assert!(!is_awaited(&sources, 10, 30));
    }

    #[test]
    fn after_an_outage_a_source_is_awaited_only_while_it_gains() {
        for (seconds_for_a_scrape, is_expected) in [(5, true), (10, false)] {
            let (mut sources, id) = sources();
            sources.clock.pause(Duration::from_secs(3000));
            for n in 1..=100 {
                sources.observe(id, at(10 + 10 * n), at(3010 + seconds_for_a_scrape * n));
            }
            let now = 3011 + seconds_for_a_scrape * 100;
            assert_eq!(is_awaited(&sources, 1010, now), is_expected);
        }
    }

    #[test]
    fn a_short_gap_is_awaited_briefly() {
        let (mut sources, id) = sources();
        sources.observe(id, at(30), at(30));
        assert!(is_awaited(&sources, 10, 90) && !is_awaited(&sources, 10, 91));
    }

    #[test]
    fn a_gap_in_a_backlog_is_awaited_for_a_while() {
        let (mut sources, id) = sources();
        for time in [90, 100] {
            sources.observe(id, at(time), at(100));
        }
        assert!(is_awaited(&sources, 10, 175) && !is_awaited(&sources, 10, 176));
    }

    #[test]
    fn a_gap_is_awaited_after_a_second_outage_that_is_shorter() {
        let (mut sources, id) = sources();
        for (time, now) in [(20, 500), (500, 500), (510, 510)] {
            sources.observe(id, at(time), at(now));
        }
        sources.clock.pause(Duration::from_secs(100));
        sources.observe(id, at(530), at(615));
        assert!(is_awaited(&sources, 510, 690) && !is_awaited(&sources, 510, 691));
    }

    #[test]
    fn a_source_that_slows_down_is_not_awaited_for_ever() {
        let (mut sources, id) = sources();
        for time in (40..=400).step_by(30) {
            sources.observe(id, at(time), at(time));
        }
        assert!(!is_awaited(&sources, 10, 400));
    }

    #[test]
    fn a_gap_in_what_was_scraped_while_a_backlog_drained_is_awaited() {
        let (mut sources, id) = sources();
        sources.clock.pause(Duration::from_secs(3000));
        for n in 2..=308 {
            sources.observe(id, at(10 * n), at(3010 + n / 4));
        }
        assert!(is_awaited(&sources, 3050, 3100) && !is_awaited(&sources, 3050, 3170));
    }
}
