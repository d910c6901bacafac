//! Decides which of a card's buffered samples can be counted, and which must wait for earlier ones.
//!
//! A sample waits
//! - for a short while in any case, since a series that is not known yet may have earlier samples;
//! - while an earlier sample of a known series is missing, and [`Sources`] still awaits it;
//! - until it is known whether an allocation that has gone missing has stopped.

use std::time::Duration;

use gpupipe_model::Timestamp;
use smallvec::SmallVec;

use super::card::Card;
use super::device::Reading;
use super::feed::{Event, Feed, Gaps};
use super::progress::CardProgress;
use super::settings::Settings;
use super::shares::MAX_PAUSE_INTERVALS;
use crate::sources::{MAX_WAIT, Sources};

/// How many intervals a new card waits if it begins with a backlog. Nothing tells what else that
/// backlog has, of this card or of others in the same accounts.
const FIRST_BACKLOG_INTERVALS: u32 = 5;
/// How many intervals a series is awaited if another sender has gone on reporting the same thing.
const DUPLICATE_INTERVALS: u32 = 2;

/// What a card's samples wait for.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Patience {
    /// Every sample that may still arrive.
    Full,
    /// Only samples that are missing from known series, and that no other sender has replaced.
    KnownGaps,
    /// As `KnownGaps`, but not for a gap across which the readings and the holders stand anyway.
    LongGaps,
    /// Nothing, but the newer half of the samples stays in the buffer.
    NewerHalf,
    /// Nothing.
    None,
}

/// What can be done with a card's buffer.
pub(super) struct Readiness {
    /// How many samples from the start of the sorted buffer can be counted.
    pub samples: usize,
    /// Whether more of the card's samples are expected, so that its accounts should wait for it.
    pub is_awaited: bool,
}

/// A feed's newest sample and its gaps, at some position in the card's buffer.
#[derive(Clone, Copy)]
struct Position {
    last: Reading,
    gaps: Gaps,
}

impl Position {
    /// When the feed's next sample is due. Until then, its value is known.
    fn due(self) -> Timestamp {
        self.last.time + self.gaps.usual().unwrap_or_default()
    }
}

/// The rules for waiting, during one round of counting.
pub(super) struct Waiting<'a> {
    pub patience: Patience,
    pub sources: &'a Sources,
    pub settings: &'a Settings,
    pub now: Timestamp,
}

impl Waiting<'_> {
    /// Decides how much of a card's [sorted](Card::sort_events) buffer can be counted.
    pub(super) fn readiness(&self, card: &Card) -> Readiness {
        let forced = |samples| Readiness { samples, is_awaited: true };
        match self.patience {
            Patience::None => return forced(card.events.len()),
            Patience::NewerHalf => return forced(card.events.len().div_ceil(2)),
            _ if card.is_on_hold || self.waits_for_first_backlog(card) => return forced(0),
            _ => {}
        }
        let (limit, is_awaited) = self.complete_until(card);
        let is_ready = |event: &&Event| {
            Some(event.time) <= card.cursor || event.time <= limit && self.has_waited(event)
        };
        Readiness { samples: card.events.iter().take_while(is_ready).count(), is_awaited }
    }

    /// How far a card has been counted. `None` if it has had no sample.
    pub(super) fn progress(&self, card: &Card, is_awaited: bool) -> Option<CardProgress> {
        let time = card.cursor.or(card.events.first().map(|event| event.time))?;
        let uncharged = card.energy.uncharged_since().unwrap_or(time);
        let is_reporting = self.served().since(card.updated) <= MAX_WAIT
            && card.feeds.iter().any(|feed| feed.source.is_some() && feed.last.value.is_some());
        Some(CardProgress {
            time,
            energy: uncharged.max(time - self.settings.max_gap),
            is_awaited,
            is_live: is_awaited || is_reporting || !card.events.is_empty(),
        })
    }

    fn served(&self) -> Timestamp {
        self.sources.clock.at(self.now)
    }

    fn waits_for_first_backlog(&self, card: &Card) -> bool {
        let Some(first) = card.first_backlog_at else { return false };
        let wait = self.settings.interval.saturating_mul(FIRST_BACKLOG_INTERVALS).min(MAX_WAIT);
        self.patience == Patience::Full && (first..first + wait).contains(&self.served())
    }

    /// Whether a sample has waited long enough for series that are not known yet.
    fn has_waited(&self, event: &Event) -> bool {
        let interval = self.settings.interval;
        let wait = if event.is_backlog { interval } else { interval / 2 };
        self.patience != Patience::Full || event.waited(self.served()) >= wait
    }

    /// The time up to which no sample of the card's known series is awaited, and whether any later
    /// sample is.
    fn complete_until(&self, card: &Card) -> (Timestamp, bool) {
        let mut positions: SmallVec<[Position; 16]> =
            card.feeds.iter().map(|feed| Position { last: feed.last, gaps: feed.gaps }).collect();
        // A holder that has not begun yet may have begun during a gap.
        let may_cross_short_gaps = self.patience == Patience::LongGaps
            && card.events.iter().all(|event| {
                let feed = &card.feeds[usize::from(event.feed)];
                feed.holder().is_none() || feed.last.value.is_some()
            });

        // Each place after which a sample is missing, with the position of its feed.
        let mut missing = SmallVec::<[(usize, Position); 16]>::new();
        for event in &card.events {
            let feed = usize::from(event.feed);
            let (position, reading) = (&mut positions[feed], event.reading());
            if !reading.is_newer_than(position.last) {
                continue;
            }
            let gap = event.time.since(position.last.time);
            let is_crossed =
                may_cross_short_gaps && gap <= self.settings.max_gap && event.value.is_some();
            if position.last.time > Timestamp(0) && position.gaps.is_too_long(gap) && !is_crossed {
                missing.push((feed, *position));
            }
            position.gaps.record(position.last, reading);
            position.last = reading;
        }
        let mut is_awaited = false;
        for (feed, &position) in positions.iter().enumerate() {
            if position.last.value.is_some() {
                missing.push((feed, position));
            } else if Some(position.last.time) > card.cursor {
                is_awaited |= self.is_awaited(&card.feeds[feed], position, MAX_WAIT);
            }
        }

        let mut limit = card.events.last().map_or(Timestamp(0), |event| event.time);
        for (index, position) in missing {
            let feed = &card.feeds[index];
            let is_in_the_way = position.due() < limit;
            if is_awaited && !is_in_the_way {
                continue;
            }
            if !self.is_awaited(feed, position, MAX_WAIT) && !self.may_resume(card, feed, position)
            {
                continue;
            }
            is_awaited = true;
            if is_in_the_way && !self.is_replaced(card, index, position, &positions) {
                limit = position.due();
            }
        }
        (limit, is_awaited)
    }

    /// Whether a feed is an allocation that has gone missing after `position`, and it is too early to
    /// tell that it has stopped.
    fn may_resume(&self, card: &Card, feed: &Feed, position: Position) -> bool {
        let due = position.due();
        if self.patience != Patience::Full
            || feed.source.is_none()
            || feed.holder().is_none()
            || position.last.value.is_none()
            || card.cursor > Some(due)
        {
            return false;
        }
        let wait = self.settings.interval.saturating_mul(MAX_PAUSE_INTERVALS + 1).min(MAX_WAIT);
        let next = card.events.get(card.events.partition_point(|event| event.time <= due));
        next.is_some_and(|event| event.waited(self.served()) < wait)
    }

    /// Whether a feed's sample after `missing` is no longer needed, because another sender has gone
    /// on reporting the same thing. `newest` has each feed's position at the end of the buffer.
    fn is_replaced(
        &self,
        card: &Card,
        index: usize,
        missing: Position,
        newest: &[Position],
    ) -> bool {
        let feed = &card.feeds[index];
        // A gap between two of the feed's samples is not replaced, as the other sender may have it too.
        let is_at_end = missing.last.time == newest[index].last.time;
        let has_gone_on = |other: usize| is_at_end && newest[other].last.time > missing.last.time;
        let mut others = card.feeds.iter().enumerate();
        if !others.any(|(at, other)| other.duplicates(feed) && has_gone_on(at)) {
            return false;
        }
        let wait = self.settings.interval.saturating_mul(DUPLICATE_INTERVALS).min(MAX_WAIT);
        self.patience != Patience::Full || !self.is_awaited(feed, missing, wait)
    }

    /// Whether a feed's sample after `position` may still arrive.
    fn is_awaited(&self, feed: &Feed, position: Position, max_wait: Duration) -> bool {
        let interval = position.gaps.expected();
        feed.source.is_some_and(|source| {
            self.sources.is_awaited(source, position.last.time, interval, max_wait, self.now)
        })
    }
}
