//! Counts a card's XIDs, the error events of NVIDIA's driver. NVML, DCGM and the kernel log may
//! each see an event, and each misses some. So events are matched by code and time, and an event
//! counts once however many sources saw it.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use gpupipe_gpu::xid::{self, Severity};
use parking_lot::Mutex;

use super::identity::Identity;
use super::stored::{self, StoredCard, StoredCount, StoredEvent};

/// The most XIDs that a card remembers, to match with other sources' reports of the same events.
const MAX_RECENT: usize = 1024;
/// How many of a card's remembered XIDs are stored.
const MAX_STORED_RECENT: usize = 64;
/// The most XIDs that can wait in a receiver's inbox to be counted. This is enough for 64 GPUs that
/// each deliver the most XIDs allowed in one reading.
const MAX_WAITING: usize = 64 * XidInbox::MAX_PER_READING;
/// The most XID counters of a card. Critical XIDs are counted even beyond this limit.
const MAX_COUNTERS: usize = 128;
/// The largest difference between the times that two sources give to the same event.
const MATCH_TOLERANCE: Duration = Duration::from_secs(5);

/// An XID that happened at some time between `from` and `to`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct XidEvent {
    pub code: u32,
    pub from: Instant,
    pub to: Instant,
    /// The severity that the kernel log's line gives, for a code whose severity varies.
    pub log_severity: Option<Severity>,
}

impl XidEvent {
    /// An XID that happened between `from` and now.
    pub(crate) fn since(from: Instant, code: u32) -> Self {
        Self { code, from, to: Instant::now(), log_severity: None }
    }

    fn is_near(&self, other: &Self) -> bool {
        self.from <= other.to + MATCH_TOLERANCE && other.from <= self.to + MATCH_TOLERANCE
    }
}

/// A queue of the XIDs that a receiver's probes have found, each with its card's identity. The
/// queue outlives the probes, so that neither a hung call nor a closed session can lose an XID.
#[derive(Clone, Default)]
pub(crate) struct XidInbox(Arc<Mutex<Waiting>>);

#[derive(Default)]
struct Waiting {
    events: Vec<(Arc<Identity>, XidEvent)>,
    dropped: u64,
}

impl XidInbox {
    /// The most XIDs that a probe should fetch in one reading.
    pub(crate) const MAX_PER_READING: usize = 1024;

    pub(crate) fn put(&self, card: &Arc<Identity>, event: XidEvent) {
        let mut waiting = self.0.lock();
        if waiting.events.len() < MAX_WAITING {
            waiting.events.push((card.clone(), event));
        } else {
            waiting.dropped += 1;
        }
    }

    /// Removes the XIDs for which `take` returns true. Returns the number of XIDs dropped since the
    /// last call because the queue was full.
    pub(super) fn drain(&self, mut take: impl FnMut(&Identity, XidEvent) -> bool) -> u64 {
        let mut waiting = self.0.lock();
        waiting.events.retain(|(card, event)| !take(card, *event));
        std::mem::take(&mut waiting.dropped)
    }
}

/// Where an XID was seen: in the driver or in the kernel log of the receiver with this number.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum XidSource {
    Driver(usize),
    Log(usize),
}

/// An XID that has been counted, and the sources that have reported it so far.
struct Counted {
    event: XidEvent,
    severity: Severity,
    sources: Vec<XidSource>,
}

impl Counted {
    fn stored(&self, names: &[String]) -> StoredEvent {
        let mut drivers = Vec::new();
        let mut logs = Vec::new();
        for source in &self.sources {
            match *source {
                XidSource::Driver(number) => drivers.push(names[number].clone()),
                XidSource::Log(number) => logs.push(names[number].clone()),
            }
        }
        let XidEvent { code, from, to, .. } = self.event;
        let (from, to) = (stored::wall_time(from), stored::wall_time(to));
        StoredEvent { code, severity: self.severity, from, to, drivers, logs }
    }

    fn restored(event: &StoredEvent, names: &[String]) -> Self {
        let number = |name: &String| names.iter().position(|known| known == name);
        let drivers = event.drivers.iter().filter_map(number).map(XidSource::Driver);
        let logs = event.logs.iter().filter_map(number).map(XidSource::Log);
        let (from, to) = (stored::instant(event.from), stored::instant(event.to));
        Self {
            event: XidEvent { code: event.code, from, to, log_severity: None },
            severity: event.severity,
            sources: drivers.chain(logs).collect(),
        }
    }
}

/// Tells whether a reported XID was counted as a new event, and if not, why not.
#[derive(Debug, PartialEq)]
pub(super) enum Outcome {
    /// The event is new. `count` is the card's total for this code and severity.
    New { severity: Severity, count: u64 },
    /// Another source has already reported the event.
    Known,
    /// The event needs a new counter, and the card has too many.
    NoRoom,
}

/// One card's XID counters.
#[derive(Default)]
pub(super) struct XidCounts {
    pub counts: BTreeMap<(u32, Severity), u64>,
    pub last: Option<u32>,
    recent: VecDeque<Counted>,
}

impl XidCounts {
    /// Starts the counters of the critical codes at 0. Call this only once some source would notice
    /// an XID, since a 0 could otherwise be false.
    pub(super) fn start_at_zero(&mut self) {
        for code in xid::CRITICAL {
            self.counts.entry((code, Severity::Critical)).or_default();
        }
    }

    pub(super) fn record(&mut self, event: XidEvent, source: XidSource) -> Outcome {
        let code = event.code;
        for counted in &mut self.recent {
            if counted.event.code == code
                && counted.event.is_near(&event)
                && !counted.sources.contains(&source)
            {
                counted.sources.push(source);
                return Outcome::Known;
            }
        }
        let severity = self.severity(&event);
        let is_full = self.counts.len() >= MAX_COUNTERS;
        if is_full && severity != Severity::Critical && !self.counts.contains_key(&(code, severity))
        {
            return Outcome::NoRoom;
        }
        if self.recent.len() == MAX_RECENT {
            self.recent.pop_front();
        }
        self.recent.push_back(Counted { event, severity, sources: vec![source] });
        self.last = Some(code);
        let count = self.counts.entry((code, severity)).or_default();
        *count = count.saturating_add(1);
        Outcome::New { severity, count: *count }
    }

    /// The stored form of the counters, or `None` if nothing has been counted. `names` are those of
    /// the node's sources.
    pub(super) fn stored(&self, id: String, names: &[String]) -> Option<StoredCard> {
        let mut counts = Vec::new();
        for (&(code, severity), &count) in &self.counts {
            if count > 0 {
                counts.push(StoredCount { code, severity, count });
            }
        }
        if counts.is_empty() {
            return None;
        }
        let newest = self.recent.iter().skip(self.recent.len().saturating_sub(MAX_STORED_RECENT));
        let recent = newest.map(|counted| counted.stored(names)).collect();
        Some(StoredCard { id, counts, last_xid: self.last, recent })
    }

    /// Adds stored counters, whose events happened before those that have been counted here.
    pub(super) fn restore(&mut self, card: StoredCard, names: &[String]) {
        for StoredCount { code, severity, count } in card.counts {
            let total = self.counts.entry((code, severity)).or_default();
            *total = total.saturating_add(count);
        }
        self.last = self.last.or(card.last_xid);
        for event in card.recent.iter().rev().take(MAX_RECENT - self.recent.len()) {
            self.recent.push_front(Counted::restored(event, names));
        }
    }

    /// The severity of an XID. XID 154 only announces how the driver will recover from another
    /// error, so unless the kernel log gives its severity, it is as severe as the worst XID near it
    /// in time.
    fn severity(&self, event: &XidEvent) -> Severity {
        if let Some(severity) = event.log_severity {
            return severity;
        }
        let mut severity = xid::describe(event.code).severity;
        if event.code == xid::RECOVERY_ACTION {
            for cause in &self.recent {
                if cause.event.code != event.code && cause.event.is_near(event) {
                    severity = severity.max(cause.severity);
                }
            }
        }
        severity
    }
}

#[cfg(test)]
mod tests {
    use super::XidSource::{Driver, Log};
    use super::*;

    /// Counts XIDs, each given as a source, a code, and the seconds between which it happened.
    fn counts(events: &[(XidSource, u32, u64, u64)]) -> Vec<(u32, &'static str, u64)> {
        let start = Instant::now();
        let mut counts = XidCounts::default();
        let at = |seconds| start + Duration::from_secs(seconds);
        for &(source, code, from, to) in events {
            counts
                .record(XidEvent { code, from: at(from), to: at(to), log_severity: None }, source);
        }
        counts
            .counts
            .iter()
            .map(|(&(code, severity), &n)| (code, severity.label_value(), n))
            .collect()
    }

    #[test]
    fn an_event_counts_once_whoever_sees_it_and_however_late() {
        let log = Log(0);
        let nvml = Driver(0);
        let dcgm = Driver(1);
        let late = [(log, 119, 1, 2), (log, 119, 7, 8), (nvml, 119, 0, 600), (nvml, 119, 0, 600)];
        assert_eq!(counts(&late), [(119, "critical", 2)]);
        let all = [(dcgm, 13, 4, 4), (nvml, 13, 0, 10), (log, 13, 4, 5), (log, 31, 4, 5)];
        assert_eq!(counts(&all), [(13, "warning", 1), (31, "warning", 1)]);
    }

    #[test]
    fn events_that_each_source_missed_both_count() {
        assert_eq!(counts(&[(Log(0), 62, 1, 2), (Driver(0), 62, 90, 100)]), [(62, "critical", 2)]);
    }

    #[test]
    fn a_recovery_action_is_as_bad_as_its_cause() {
        assert_eq!(
            counts(&[(Log(0), 79, 1, 2), (Log(0), 154, 1, 2), (Log(0), 154, 90, 91)]),
            [(79, "critical", 1), (154, "warning", 1), (154, "critical", 1)]
        );
    }

    #[test]
    fn a_flood_of_codes_is_bounded_and_keeps_out_no_critical_one() {
        let mut flood: Vec<_> = (200..3000).map(|code| (Log(0), code, 1, 2)).collect();
        flood.push((Log(0), 79, 1, 2));
        let counts = counts(&flood);
        assert_eq!((counts.len(), counts[0]), (MAX_COUNTERS + 1, (79, "critical", 1)));
    }
}
