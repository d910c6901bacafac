//! A card's XID counts. NVML, DCGM and the kernel log may each see an event, and each misses some,
//! so sightings are matched by code and time, and an event counts once however many saw it.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use gpupipe_gpu::xid::{self, Severity};
use parking_lot::Mutex;

use super::MAX_GPUS;

/// How many events are kept, waiting to be counted or to be matched.
const MAX_EVENTS: usize = 1024;
const MAX_COUNTERS: usize = 128;
/// How far apart two witnesses may put one event.
const SLACK: Duration = Duration::from_secs(5);

/// An XID that happened at some time from `from` to `to`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Sighting {
    pub code: u32,
    pub from: Instant,
    pub to: Instant,
    /// What its line in the kernel log says, for a code that does not settle that.
    pub grade: Option<Severity>,
}

impl Sighting {
    /// One that has happened since `from`.
    pub(crate) fn since(from: Instant, code: u32) -> Self {
        Self { code, from, to: Instant::now(), grade: None }
    }
}

/// Sightings on their way from a receiver's probes, each with its card's UUID. It outlives the
/// probes, so that neither a call that hangs nor a session that closes can lose one.
#[derive(Clone, Default)]
pub(crate) struct Inbox(Arc<Mutex<Waiting>>);

#[derive(Default)]
struct Waiting {
    sightings: Vec<(String, Sighting)>,
    refused: u64,
}

impl Inbox {
    /// As many as a probe should look for in one round.
    pub(crate) const ROUND: usize = MAX_EVENTS;

    pub(crate) fn put(&self, uuid: &str, sighting: Sighting) {
        let mut waiting = self.0.lock();
        if waiting.sightings.len() < MAX_GPUS * Self::ROUND {
            waiting.sightings.push((uuid.into(), sighting));
        } else {
            waiting.refused += 1;
        }
    }

    /// Removes those that `take` takes. Returns for how many there has been no room.
    pub(super) fn deliver(&self, mut take: impl FnMut(&str, Sighting) -> bool) -> u64 {
        let mut waiting = self.0.lock();
        waiting.sightings.retain(|(uuid, sighting)| !take(uuid, *sighting));
        std::mem::take(&mut waiting.refused)
    }
}

/// Who saw an event: a source's own driver, or its kernel log.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Witness {
    Driver(usize),
    Log(usize),
}

struct Event {
    sighting: Sighting,
    severity: Severity,
    witnesses: Vec<Witness>,
}

/// What became of a sighting.
#[derive(Debug, PartialEq)]
pub(super) enum Outcome {
    /// A new event, and how many of its kind there have been.
    New(Severity, u64),
    Known,
    NoRoom,
}

#[derive(Default)]
pub(super) struct Tally {
    pub counts: BTreeMap<(u32, Severity), u64>,
    pub last: Option<u32>,
    recent: VecDeque<Event>,
}

impl Tally {
    /// Something would notice an XID, so a count of 0 is true.
    pub(super) fn begin(&mut self) {
        for code in xid::CRITICAL {
            self.counts.entry((code, Severity::Critical)).or_default();
        }
    }

    pub(super) fn record(&mut self, sighting: Sighting, witness: Witness) -> Outcome {
        let Sighting { code, from, to, grade } = sighting;
        let near =
            |event: &Event| event.sighting.from <= to + SLACK && from <= event.sighting.to + SLACK;
        let same = |event: &&mut Event| {
            event.sighting.code == code && near(event) && !event.witnesses.contains(&witness)
        };
        if let Some(event) = self.recent.iter_mut().find(same) {
            event.witnesses.push(witness);
            return Outcome::Known;
        }
        let causes = self.recent.iter().filter(|event| event.sighting.code != code && near(event));
        let severity = grade.unwrap_or_else(|| match xid::describe(code).severity {
            usual if code == xid::RECOVERY_ACTION => {
                causes.map(|e| e.severity).fold(usual, Ord::max)
            }
            usual => usual,
        });
        let is_full = self.counts.len() >= MAX_COUNTERS;
        if is_full && severity != Severity::Critical && !self.counts.contains_key(&(code, severity))
        {
            return Outcome::NoRoom;
        }
        if self.recent.len() == MAX_EVENTS {
            self.recent.pop_front();
        }
        self.recent.push_back(Event { sighting, severity, witnesses: vec![witness] });
        self.last = Some(code);
        let count = self.counts.entry((code, severity)).or_default();
        *count += 1;
        Outcome::New(severity, *count)
    }
}

#[cfg(test)]
mod tests {
    use super::Witness::{Driver, Log};
    use super::*;

    /// Each sighting is a witness, a code, and the seconds between which it happened.
    fn counts(sightings: &[(Witness, u32, u64, u64)]) -> Vec<(u32, &'static str, u64)> {
        let (start, mut tally) = (Instant::now(), Tally::default());
        let at = |seconds| start + Duration::from_secs(seconds);
        for &(witness, code, from, to) in sightings {
            tally.record(Sighting { code, from: at(from), to: at(to), grade: None }, witness);
        }
        tally.counts.iter().map(|(&(code, severity), &n)| (code, severity.word(), n)).collect()
    }

    #[test]
    fn an_event_counts_once_whoever_sees_it_and_however_late() {
        let (log, nvml, dcgm) = (Log(0), Driver(0), Driver(1));
        let late = [(log, 119, 1, 2), (log, 119, 7, 8), (nvml, 119, 0, 600), (nvml, 119, 0, 600)];
        assert_eq!(counts(&late), [(119, "critical", 2)]);
        let all = [(dcgm, 13, 4, 4), (nvml, 13, 0, 10), (log, 13, 4, 5), (log, 31, 4, 5)];
        assert_eq!(counts(&all), [(13, "warning", 1), (31, "warning", 1)]);
    }

    #[test]
    fn events_that_each_witness_missed_both_count() {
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
