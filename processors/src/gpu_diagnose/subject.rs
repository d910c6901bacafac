//! One card or partition: reads its samples in time order, and judges it as time moves on.
//!
//! The device moves on to a later timestamp only when none of its series has an earlier sample that
//! is still awaited. Until then the later samples are held. So its verdicts do not depend on when
//! the samples arrive, or on how they are split into requests.

use std::collections::BTreeMap;
use std::time::Duration;

use gpupipe_model::store::{SeriesId, Store};
use gpupipe_model::time::{EXPIRY, LOOKBACK, MAX_SCRAPE_GAP};
use gpupipe_model::{Batch, Timestamp, counter};
use serde::{Deserialize, Serialize};

use super::config::Config;
use super::device::{Device, Sample};
use super::input::{Input, Reading, Signal};
use super::shown::Shown;
use super::verdict::Verdict;
use super::window::{BUCKETS, bucket};
use crate::sources::{MAX_WAIT, Sources};

/// Verdicts are repeated at least this often, however long the window.
const REPEAT: Duration = Duration::from_secs(30);

/// The most input series of one device, and the most allocations among them. That leaves room for
/// two senders that each report every critical XID code.
const MAX_INPUTS: usize = 250;
const MAX_HOLDERS: usize = 100;

/// How long a sender of a counter may be silent before another takes over.
const MAX_SILENCE: Duration = Duration::from_secs(60);

/// How long a critical XID is held with the device's other samples before it is shown all the same.
const MAX_XID_WAIT: Duration = Duration::from_secs(5);

/// What a subject needs to read samples and write verdicts.
pub(super) struct Context<'a> {
    pub config: &'a Config,
    pub sources: &'a Sources,
    /// When the last outage ended.
    pub resumed: Timestamp,
    pub now: Timestamp,
    /// Whether a missing sample is waited for at all.
    pub waits: bool,
    pub out: &'a mut Batch,
    pub store: &'a mut Store,
}

/// A card or partition, with its input series and its verdicts.
#[derive(Default, Deserialize, Serialize)]
pub(super) struct Subject {
    /// The partition's id and profile. Empty for the card itself.
    pub instance: Box<str>,
    pub device: Device,
    /// The device's series, in the order in which they appeared.
    pub inputs: Vec<Input>,
    shown: Shown,
    /// The timestamp whose samples are being read.
    current: Timestamp,
    /// Later samples, by their time and their series' position in `inputs`.
    held: BTreeMap<(Timestamp, u8), Reading>,
    /// The service time since which samples have been held.
    held_since: Timestamp,
    /// The time of the newest sample when the device was last judged.
    judged: Timestamp,
    /// A verdict must go out without waiting for the window to move.
    is_urgent: bool,
    /// Whether any input's `has_begun` is set.
    has_new_allocation: bool,
    /// The service time at which the device last had a value.
    updated: Timestamp,
    /// Whether a stale marker has been read for the device since its last value.
    has_ended: bool,
}

impl Subject {
    pub(super) fn new(instance: &str, served: Timestamp) -> Self {
        Self { instance: instance.into(), updated: served, ..Self::default() }
    }

    /// Adds a series, and returns its position in `inputs`. `None` if there is no room for it.
    pub(super) fn add_input(&mut self, input: Input) -> Option<usize> {
        let is_full = |inputs: &[Input]| {
            let holders = inputs.iter().filter(|known| known.signal.is_holder()).count();
            inputs.len() >= MAX_INPUTS || input.signal.is_holder() && holders >= MAX_HOLDERS
        };
        if is_full(&self.inputs) && self.held.is_empty() {
            self.inputs
                .retain(|known| known.is_open() && self.current.since(known.time) <= LOOKBACK);
        }
        if is_full(&self.inputs) {
            return None;
        }
        self.inputs.push(input);
        Some(self.inputs.len() - 1)
    }

    /// The number of held samples.
    pub(super) fn held(&self) -> usize {
        self.held.len()
    }

    /// Reads or holds a sample of the series at `position`.
    #[inline]
    pub(super) fn receive(
        &mut self,
        position: u8,
        time: Timestamp,
        reading: Reading,
        context: &mut Context<'_>,
    ) {
        let input = &self.inputs[usize::from(position)];
        if time <= input.time {
            return;
        }
        let served = context.sources.clock.at(context.now);
        if matches!(reading, Reading::Value(_)) && !input.signal.is_holder() {
            self.updated = served;
        }
        if time <= self.current || self.held.is_empty() && self.move_to(time, context) {
            return self.read(position, time, reading, context.config);
        }
        if self.held.is_empty() {
            self.held_since = served;
        }
        self.held.insert((time, position), reading);
    }

    /// Reads the held samples that need not wait, and writes the verdicts that are due. Returns
    /// whether anything still waits.
    pub(super) fn settle(&mut self, context: &mut Context<'_>) -> bool {
        while let Some((&(time, position), &reading)) = self.held.first_key_value()
            && (time <= self.current || self.move_to(time, context))
        {
            self.held.pop_first();
            self.read(position, time, reading, context.config);
            if self.held.is_empty() {
                self.held = BTreeMap::new();
            }
        }
        if self.is_due(context.config) {
            // A series lacks the current timestamp if its last sample is nearer to the one before.
            let current = self.current;
            let is_behind = |last, interval: Duration| last + interval / 2 < current;
            if !self.awaits(is_behind, context) {
                self.judge(context);
            } else if self.is_urgent {
                for verdict in self.device.raised() {
                    self.shown.show_early(verdict, self.device.time, context.out, context.store);
                }
            }
        }
        !self.held.is_empty() || self.is_due(context.config)
    }

    /// Shows a critical XID that is among samples that have been held for a while. The backlog of an
    /// outage is waited for, since it has the time of the XID.
    pub(super) fn show_held_xid(&mut self, context: &mut Context<'_>) {
        let waited = context.sources.clock.at(context.now).since(self.held_since);
        if waited < MAX_XID_WAIT || self.current < context.resumed {
            return;
        }
        for (&(time, position), &reading) in &self.held {
            let input = &self.inputs[usize::from(position)];
            let is_xid = input.signal == Signal::CriticalXids && input.time > Timestamp(0);
            if is_xid && matches!(reading, Reading::Value(value) if value > input.value) {
                return self.shown.show_early(
                    Verdict::CriticalXid,
                    time,
                    context.out,
                    context.store,
                );
            }
        }
    }

    /// Judges the current timestamp and moves on to `time`, unless an earlier sample is awaited.
    fn move_to(&mut self, time: Timestamp, context: &mut Context<'_>) -> bool {
        let is_behind = |last, interval: Duration| last + interval + interval / 2 < time;
        if self.awaits(is_behind, context) {
            return false;
        }
        if self.is_due(context.config) {
            self.judge(context);
        }
        // A silence in a backlog ends the verdicts as it would have done at the time.
        if self.is_over(time.since(self.device.time), context.config) {
            self.shown.end(context.out);
        }
        self.current = time;
        true
    }

    /// Whether a sample may still come for any series that is behind, by the time of its last sample
    /// and its interval.
    fn awaits(
        &self,
        is_behind: impl Fn(Timestamp, Duration) -> bool,
        context: &Context<'_>,
    ) -> bool {
        let interval_of = |input: &Input| {
            input.interval().or_else(|| self.inputs.iter().find_map(Input::interval))
        };
        let lags =
            |input: &Input| interval_of(input).is_some_and(|usual| is_behind(input.time, usual));
        // A second sender stands in for one that has gone silent. After an outage both are waited
        // for, since each has a backlog.
        let has_stand_in = |input: &Input| {
            let stands_in = |other: &Input| {
                other.signal == input.signal
                    && other.source != input.source
                    && other.is_open()
                    && !lags(other)
            };
            input.time >= context.resumed && self.inputs.iter().any(stands_in)
        };
        let Context { sources, now, .. } = *context;
        context.waits
            && self.inputs.iter().any(|input| {
                input.is_open()
                    && lags(input)
                    && interval_of(input).is_some_and(|interval| {
                        sources.is_awaited(input.source, input.time, interval, MAX_WAIT, now)
                    })
                    && !has_stand_in(input)
            })
    }

    /// Gives a sample to the device.
    fn read(&mut self, position: u8, time: Timestamp, reading: Reading, config: &Config) {
        let input = &mut self.inputs[usize::from(position)];
        let before = *input;
        let Reading::Value(value) = reading else {
            input.has_ended = true;
            let ends_device = matches!(reading, Reading::Stale) && !input.signal.is_holder();
            self.has_ended |= ends_device && time > self.device.time;
            return;
        };
        input.record(time, value);
        let elapsed = (before.time > Timestamp(0)).then(|| time.since(before.time));
        let Some(anchor) = input.anchor else {
            let max_gap = if before.has_ended { MAX_SCRAPE_GAP } else { LOOKBACK };
            input.has_begun |= elapsed.is_none_or(|gap| gap > max_gap);
            self.has_new_allocation |= input.has_begun;
            return;
        };
        self.has_ended = false;
        let reported_since = self.shown.record_reporter(anchor, time);
        let increase = match (before.signal, elapsed) {
            // The XID counts in a sender's first report raise no verdict, because those errors may
            // be weeks old, and the GPU may have been reset since.
            (Signal::CriticalXids, _) if elapsed.is_some() || reported_since < time => {
                Some(counter::increase(before.value, value))
            }
            (
                Signal::ThermalSeconds | Signal::PowerSeconds | Signal::CorrectableErrors,
                Some(elapsed),
            ) if self.is_leading(&before, time, elapsed) => {
                Some(counter::increase(before.value, value))
            }
            _ => None,
        };
        let elapsed = elapsed.unwrap_or_default();
        let sample = Sample { signal: before.signal, time, value, increase, elapsed };
        self.is_urgent |= self.device.observe(sample, config);
    }

    /// Whether a counter's sample is to be counted. When several series report the same counter,
    /// only the oldest that still reports is counted, so that a card's errors are not doubled. A
    /// series that has reported within `elapsed`, the time since this series' previous sample,
    /// counts as still reporting, however long that is.
    fn is_leading(&self, input: &Input, time: Timestamp, elapsed: Duration) -> bool {
        let max_silence = MAX_SILENCE.max(elapsed);
        let is_live =
            |other: &&Input| other.signal == input.signal && time.since(other.time) <= max_silence;
        self.inputs.iter().find(is_live).is_none_or(|leader| leader.series == input.series)
    }

    fn has_window_moved(&self, config: &Config) -> bool {
        let period = config.window.0.min(REPEAT * BUCKETS);
        bucket(self.device.time, period) != bucket(self.judged, period)
    }

    fn is_due(&self, config: &Config) -> bool {
        self.is_urgent || self.has_new_allocation || self.has_window_moved(config)
    }

    /// Writes the device's verdicts, if the window has moved or they have changed at once.
    fn judge(&mut self, context: &mut Context<'_>) {
        let config = context.config;
        if let Some(since) = self.take_new_holder() {
            self.is_urgent |= self.device.change_holder(since, config);
        }
        if std::mem::take(&mut self.is_urgent) || self.has_window_moved(config) {
            self.judged = self.device.time;
            let verdicts = self.device.judge(config);
            self.shown.show(&verdicts, self.device.time, context.out, context.store);
        }
    }

    /// When a new holder took the device over, if one has since the last call. A holder is not new
    /// if another series has just named it, or if it joins others on a shared device.
    fn take_new_holder(&mut self) -> Option<Timestamp> {
        if !std::mem::take(&mut self.has_new_allocation) {
            return None;
        }
        let continues = |new: &Input, old: &Input| match (new.signal, old.signal) {
            (Signal::Holder { id, is_shared }, Signal::Holder { id: old_id, .. }) => {
                let is_recent = !old.has_begun && new.time.since(old.time) <= MAX_SCRAPE_GAP;
                is_recent && (id == old_id || is_shared && !old.has_ended)
            }
            _ => false,
        };
        let begun = self.inputs.iter().filter(|input| input.has_begun);
        let new = begun.filter(|new| !self.inputs.iter().any(|old| continues(new, old)));
        let since = new.map(|input| input.time).max();
        for input in &mut self.inputs {
            input.has_begun = false;
        }
        since
    }

    /// Whether a `silence` of the device ends its verdicts.
    fn is_over(&self, silence: Duration, config: &Config) -> bool {
        silence >= LOOKBACK || self.has_ended && silence >= config.grace()
    }

    /// Ends the verdicts of a silent device, and forgets its former holders. Returns whether the
    /// device is still to be remembered.
    pub(super) fn sweep(&mut self, served: Timestamp, config: &Config, out: &mut Batch) -> bool {
        if !self.held.is_empty() {
            return true;
        }
        let silence = served.since(self.updated);
        if self.is_over(silence, config) {
            self.shown.end(out);
        }
        self.inputs
            .retain(|input| !input.signal.is_holder() || self.current.since(input.time) <= EXPIRY);
        // A machine that is restarted after a critical XID may be away for a long time.
        let has_xid = self.device.raised().any(|verdict| verdict == Verdict::CriticalXid);
        silence < EXPIRY.max(config.window.0) || has_xid && silence < config.xid_hold.0
    }

    /// Calls `keep` with each series that the device uses, so that the store does not evict it.
    pub(super) fn holds(&self, keep: &mut dyn FnMut(SeriesId)) {
        self.shown.holds(keep);
        for input in &self.inputs {
            keep(input.series);
            if let Some(anchor) = input.anchor {
                keep(anchor);
            }
        }
    }
}
