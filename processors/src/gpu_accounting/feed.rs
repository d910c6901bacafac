//! A *feed* is one series that reports on a card: a reading, its energy counter or an allocation.

use std::time::Duration;

use gpupipe_gpu::cards::CardRef;
use gpupipe_model::store::SeriesId;
use gpupipe_model::{Labels, Timestamp};
use serde::{Deserialize, Serialize};

use super::device::Reading;
use super::progress::AccountId;
use crate::sources::SourceId;

/// The time between samples that is assumed for a series with only one.
const ASSUMED_INTERVAL: Duration = Duration::from_secs(60);

/// A pod or job that holds a share of a card.
#[derive(Deserialize, Serialize)]
pub(super) struct Holder {
    /// The labels of the holder's allocation series.
    pub labels: Labels,
    /// A hash that is equal for all senders' reports of this holder.
    pub owner: u64,
    /// True for an allocation that names no pod or job, and only says that the device's holder is
    /// not known.
    pub is_unknown: bool,
    pub has_tenant: bool,
    pub account: AccountId,
}

/// Which part of a card's state a feed updates.
#[derive(Deserialize, Serialize)]
pub(super) enum Input {
    /// The device's reading of the field at this position in [`FIELDS`](super::device::FIELDS).
    Reading(u8),
    /// A holder's share of the device.
    Share(Box<Holder>),
    /// The card's energy counter. The number tells the card's series of that counter apart.
    Energy(u32),
}

/// The last three times between a series' samples, in milliseconds, newest first. 0 stands for none.
#[derive(Clone, Copy, Default, Deserialize, Serialize)]
pub(super) struct Gaps([u32; 3]);

impl Gaps {
    /// Records the time between two samples, if both have a value.
    pub(super) fn record(&mut self, previous: Reading, next: Reading) {
        if previous.value.is_some() && next.value.is_some() {
            let millis = next.time.millis().saturating_sub(previous.time.millis());
            self.0 = [u32::try_from(millis).unwrap_or(u32::MAX), self.0[0], self.0[1]];
        }
    }

    /// The usual time between samples. It is the median, which one odd gap does not change.
    pub(super) fn usual(self) -> Option<Duration> {
        let [a, b, c] = self.0;
        let median = a.min(b).max(a.max(b).min(c));
        let millis = if median == 0 { a } else { median };
        (millis > 0).then(|| Duration::from_millis(millis.into()))
    }

    /// The usual time between samples, or an assumed one if that is not known yet.
    pub(super) fn expected(self) -> Duration {
        self.usual().unwrap_or(ASSUMED_INTERVAL)
    }

    /// Whether a sample is missing from a `gap` between two of the series' samples.
    pub(super) fn is_too_long(self, gap: Duration) -> bool {
        let interval = self.expected();
        gap > interval + interval / 2
    }
}

/// One series of a card.
#[derive(Deserialize, Serialize)]
pub(super) struct Feed {
    /// The series and its source. A feed from a checkpoint of version 1 has neither.
    pub series: Option<SeriesId>,
    pub source: Option<SourceId>,
    /// The handle with which the series' route is cached, if it is.
    pub card: Option<CardRef>,
    /// The position of the feed's device among the card's devices.
    pub device: u16,
    pub input: Input,
    /// The last sample that the card has taken from its buffer.
    pub last: Reading,
    pub gaps: Gaps,
}

impl Feed {
    /// Creates a feed with no series and no sample.
    pub(super) fn new(device: u16, input: Input) -> Self {
        let (last, gaps) = Default::default();
        Self { series: None, source: None, card: None, device, input, last, gaps }
    }

    /// The holder, if the feed is an allocation.
    pub(super) fn holder(&self) -> Option<&Holder> {
        match &self.input {
            Input::Share(holder) => Some(holder),
            _ => None,
        }
    }

    /// Whether two feeds report the same thing, as two senders' copies do.
    pub(super) fn duplicates(&self, other: &Self) -> bool {
        let is_same_input = match (&self.input, &other.input) {
            (Input::Reading(a), Input::Reading(b)) => a == b,
            (Input::Share(a), Input::Share(b)) => a.owner == b.owner,
            (Input::Energy(_), Input::Energy(_)) => true,
            _ => false,
        };
        is_same_input && self.device == other.device
    }

    /// Makes `reading` the last sample if it is newer, and returns whether it was.
    pub(super) fn update(&mut self, reading: Reading) -> bool {
        let is_newer = reading.is_newer_than(self.last);
        if is_newer {
            self.gaps.record(self.last, reading);
            self.last = reading;
        }
        is_newer
    }
}

/// The gaps of the feed at `position`. An allocation that has had none yet is taken to be as frequent
/// as its source's slowest series, since it may end before its own interval is known.
pub(super) fn gaps_of(feeds: &[Feed], position: usize) -> Gaps {
    let feed = &feeds[position];
    if feed.gaps.usual().is_some() || feed.holder().is_none() {
        return feed.gaps;
    }
    let siblings = feeds.iter().filter(|other| other.source == feed.source);
    siblings.map(|other| other.gaps).max_by_key(|gaps| gaps.usual()).unwrap_or_default()
}

/// A sample that waits in its card's buffer.
#[derive(Clone, Copy, Deserialize, Serialize)]
pub(super) struct Event {
    /// The position of the sample's series among the card's feeds.
    pub feed: u16,
    pub time: Timestamp,
    pub value: Option<f64>,
    /// The low 32 bits of the service time of the sample's arrival, in milliseconds.
    arrived: u32,
    /// Whether the sample was over an `interval` old when it arrived.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_backlog: bool,
}

impl Event {
    /// Creates the event of a sample that arrives at the service time `served`.
    #[inline]
    pub(super) fn new(feed: u16, reading: Reading, served: Timestamp, is_backlog: bool) -> Self {
        let Reading { time, value } = reading;
        Self { feed, time, value, arrived: served.millis() as u32, is_backlog }
    }

    pub(super) fn reading(&self) -> Reading {
        Reading { time: self.time, value: self.value }
    }

    /// How long the sample has waited at the service time `served`. This is very long if the clock
    /// has been set back, so that counting does not stand still.
    pub(super) fn waited(&self, served: Timestamp) -> Duration {
        Duration::from_millis((served.millis() as u32).wrapping_sub(self.arrived).into())
    }
}
