//! One output series, which any number of lines may give: a copy for each holder and MIG instance,
//! and a new one at each handover. It gets one point for each time.

use gpupipe_gpu::catalogue::{Field, Scope};
use gpupipe_model::store::SeriesId;
use gpupipe_model::time::LOOKBACK;
use gpupipe_model::{Batch, Point, Timestamp};

/// What one line says at one time.
#[derive(Clone, Copy)]
pub(super) struct Offer {
    pub line: SeriesId,
    pub time: Timestamp,
    pub start: Timestamp,
    /// `None` for a marker or a blank.
    pub value: Option<f64>,
    pub preference: u8,
    /// The line names a holder.
    pub is_owned: bool,
}

impl Offer {
    fn rank(&self) -> (bool, u8, bool) {
        (self.value.is_some(), self.preference, !self.is_owned)
    }
}

/// What became of an offer.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Fate {
    Forwarded,
    Held,
    Repeated,
}

pub(super) struct Figure {
    pub series: SeriesId,
    pub field: Option<Field>,
    pub is_of_instance: bool,
    /// Whether the round's other lines can change what it should be. If not, the first value goes
    /// out at once. A marker always waits, since another holder's line may follow.
    pub waits: bool,
    pub pending: Option<Offer>,
    /// The last that went out.
    last: Option<Offer>,
    /// When a line last gave it a value.
    pub offered: Timestamp,
    /// When it last had a line, even a blank one.
    pub listed: Timestamp,
    /// From when to when lines that name no holder have, and lines that do.
    spans: [Option<(Timestamp, Timestamp)>; 2],
    /// The device has a line of its own, so the holders' lines have their parts and not copies.
    has_parts: bool,
    /// For a figure that is a mean, the number of values in the pending one.
    values_in_mean: u16,
}

impl Figure {
    pub(super) fn new(
        series: SeriesId,
        field: Option<Field>,
        is_of_instance: bool,
        is_contested: bool,
    ) -> Self {
        let waits = field.is_some_and(|field| {
            let row = field.row();
            is_contested
                || row.scope == Scope::Device
                || row.is_profiling()
                || field == Field::KernelActive
        });
        let (pending, last, offered, listed, spans, has_parts) = Default::default();
        Self {
            series,
            field,
            is_of_instance,
            waits,
            pending,
            last,
            offered,
            listed,
            spans,
            has_parts,
            values_in_mean: 0,
        }
    }

    /// Its value, unless it has ended by `time`.
    pub(super) fn value(&self, time: Timestamp) -> Option<f64> {
        let newest = self.pending.or(self.last)?;
        newest.value.filter(|_| time.since(newest.time) <= LOOKBACK)
    }

    /// Whether the holders' lines of this time have their own parts of it.
    pub(super) fn has_parts_at(&self, time: Timestamp) -> bool {
        self.has_parts && self.spans[0].is_some_and(|(_, last)| time.since(last) <= LOOKBACK)
    }

    /// A device has parts if its own line and a holder's are there at the same time.
    fn look_for_parts(&mut self, Offer { time, value, is_owned, .. }: Offer) {
        let (own, other) = (usize::from(is_owned), self.spans[usize::from(!is_owned)]);
        if value.is_none() {
            self.has_parts &= is_owned;
            return self.spans[own] = None;
        }
        // Without markers, a run ends where the other kind has taken over.
        let goes_on = |&(_, last): &(Timestamp, Timestamp)| {
            other.is_none_or(|(first, _)| first <= last || first > time)
        };
        let run = self.spans[own].filter(goes_on);
        self.spans[own] = Some(run.map_or((time, time), |(first, last)| (first, last.max(time))));
        self.has_parts |= other.is_some_and(|(first, last)| (first..=last).contains(&time));
    }

    /// An older offer must have been released.
    pub(super) fn offer(&mut self, offer: Offer, out: &mut Batch) -> Fate {
        self.listed = self.listed.max(offer.time);
        self.offered =
            if offer.value.is_some() { self.offered.max(offer.time) } else { self.offered };
        if is_per_process(self.field) {
            self.look_for_parts(offer);
            if offer.is_owned && self.has_parts_at(offer.time) {
                return Fate::Repeated;
            }
        }
        let is_outranked = |known: Offer| (known.time, known.rank()) >= (offer.time, offer.rank());
        if self.last.is_some_and(|last| last.time >= offer.time)
            || self.pending.is_some_and(is_outranked)
        {
            return Fate::Repeated;
        }
        self.pending = Some(offer);
        if self.waits || offer.value.is_none() {
            return Fate::Held;
        }
        let before = out.len();
        self.release(false, out);
        if out.len() > before { Fate::Forwarded } else { Fate::Repeated }
    }

    /// Adds a value to the pending mean. An older offer must have been released.
    pub(super) fn offer_to_mean(&mut self, mut offer: Offer) {
        self.listed = self.listed.max(offer.time);
        let is_late = self.last.is_some_and(|last| last.time >= offer.time)
            || self.pending.is_some_and(|pending| pending.time > offer.time);
        if is_late {
            return;
        }
        let mean = self.pending.and_then(|pending| pending.value);
        if let Some(value) = offer.value {
            self.offered = offer.time;
            self.values_in_mean =
                if mean.is_some() { self.values_in_mean.saturating_add(1) } else { 1 };
            let mean = mean.unwrap_or(value);
            offer.value = Some(mean + (value - mean) / f64::from(self.values_in_mean));
        } else {
            offer.value = mean;
        }
        self.pending = Some(offer);
    }

    /// Ends it, whatever its lines say.
    pub(super) fn end(&mut self, time: Timestamp, out: &mut Batch) {
        self.release(false, out);
        out.extend(
            self.last.take().and_then(|last| last.value).map(|_| Point::stale(self.series, time)),
        );
    }

    /// Puts out what is pending, or a marker if the figure `is_void`.
    pub(super) fn release(&mut self, is_void: bool, out: &mut Batch) {
        let Some(mut offer) = self.pending.take() else { return };
        offer.value = offer.value.filter(|_| !is_void);
        if offer.is_owned && !is_void && self.has_parts_at(offer.time) {
            return;
        }
        match (offer.value, self.last.and_then(|last| Some((last.value?, last.line)))) {
            (None, None) => return,
            (None, Some(_)) => out.push(Point::stale(self.series, offer.time)),
            // Copies are read at slightly different times. To a backend the older would be a reset.
            (Some(value), Some((last, line)))
                if line != offer.line
                    && (last / 2.0..last).contains(&value)
                    && self.field.is_some_and(|field| field.row().is_counter()) =>
            {
                offer.value = Some(last);
                out.push(Point {
                    start: offer.start,
                    ..Point::sample(self.series, offer.time, last)
                });
            }
            (Some(value), _) => out.push(Point {
                start: offer.start,
                ..Point::sample(self.series, offer.time, value)
            }),
        }
        self.last = Some(offer);
    }
}

/// The figures of which dcgm-exporter gives each pod's part, and what those parts are called.
pub(super) const PARTS: [(Field, Field); 2] = [
    (Field::MemoryUsed, Field::AllocationMemory),
    (Field::KernelActive, Field::AllocationKernelActive),
];

pub(super) fn is_per_process(field: Option<Field>) -> bool {
    PARTS.iter().any(|&(own, _)| Some(own) == field)
}
