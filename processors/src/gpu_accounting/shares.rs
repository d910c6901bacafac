//! Decides who holds how much of a card during one span of time.

use std::cmp::Reverse;

use gpupipe_model::Timestamp;
use smallvec::{SmallVec, smallvec};

use super::device::{Device, Span};
use super::feed::{Event, Feed, gaps_of};
use super::progress::AccountId;

/// The tolerance when shares are added up. Shares that were printed with six decimals need it.
pub(super) const ROUNDING: f64 = 1e-4;

/// For how many of accounting's intervals an allocation may be missing from its source's scrapes,
/// and still stand. A sender with parallel queues may delay one series and not the others.
pub(super) const MAX_PAUSE_INTERVALS: u32 = 4;

/// A current holder's share of a card.
#[derive(Clone, Copy)]
pub(super) struct Share {
    pub ratio: f64,
    pub account: AccountId,
    /// The position of the held device among the card's devices.
    pub device: usize,
    /// Whether the allocation only says that the device's holder is not known.
    pub is_unknown: bool,
    /// The position of the allocation among the card's feeds.
    feed: usize,
    owner: u64,
    has_tenant: bool,
    time: Timestamp,
}

/// How much of a card or a device has been given to holders so far.
#[derive(Clone, Copy, Default)]
struct Occupancy {
    used: f64,
    /// The time of the newest allocation among those that have been added up so far.
    newest: Timestamp,
}

impl Occupancy {
    /// Whether a holder's share, reported at `time`, no longer fits in a card or device of this
    /// `size` because newer allocations have filled it.
    fn displaces(self, ratio: f64, time: Timestamp, size: f64) -> bool {
        time < self.newest && self.used + ratio > size + ROUNDING
    }

    fn add(&mut self, ratio: f64, time: Timestamp) {
        self.used += ratio;
        self.newest = self.newest.max(time);
    }
}

/// The shares of a card's holders during `span`, which add up to at most 1. `upcoming` are the
/// card's samples from the end of the span on.
///
/// An agent that was down when a device changed hands sends no stale marker, so a holder also ends
/// when a newer holder has taken its place.
pub(super) fn current_shares(
    feeds: &mut [Feed],
    devices: &[Device],
    span: Span<'_>,
    upcoming: &[Event],
) -> SmallVec<[Share; 8]> {
    let mut shares = SmallVec::<[Share; 8]>::new();
    for (position, feed) in feeds.iter().enumerate() {
        if let Some(holder) = feed.holder()
            && let Some(ratio) = span.value(feed.last)
            && ratio > 0.0
            && !has_stopped(feeds, position, span, upcoming)
        {
            shares.push(Share {
                ratio,
                account: holder.account,
                device: usize::from(feed.device),
                is_unknown: holder.is_unknown,
                feed: position,
                owner: holder.owner,
                has_tenant: holder.has_tenant,
                time: feed.last.time,
            });
        }
    }
    // A holder that several senders report counts once, by the newest report that names its tenant.
    shares
        .sort_by_key(|share| (share.device, share.owner, Reverse((share.has_tenant, share.time))));
    shares.dedup_by_key(|share| (share.device, share.owner));
    shares.sort_by_key(|share| Reverse(share.time));

    let mut card = Occupancy::default();
    let mut occupancies: SmallVec<[_; 8]> = smallvec![Occupancy::default(); devices.len()];
    shares.retain(|&mut Share { ratio, time, device, feed, .. }| {
        let size = devices[device].size;
        let size = if size > 0.0 { size } else { 1.0 };
        let device = &mut occupancies[device];
        if device.displaces(ratio, time, size) || card.displaces(ratio, time, 1.0) {
            feeds[feed].last.value = None;
            return false;
        }
        device.add(ratio, time);
        card.add(ratio, time);
        true
    });
    for share in &mut shares {
        share.ratio /= card.used.max(1.0);
    }
    shares
}

/// Whether the allocation at `position` has stopped with no marker before `span`: its next sample
/// was due, and its source, or another sender of the same allocation, has gone on without it. It
/// has not stopped if it soon has another sample or a marker.
fn has_stopped(feeds: &[Feed], position: usize, span: Span<'_>, upcoming: &[Event]) -> bool {
    let feed = &feeds[position];
    if span.start <= feed.last.time {
        return false;
    }
    let Some(interval) = gaps_of(feeds, position).usual() else { return false };
    let due = feed.last.time + interval;
    let nearly_due = due - interval / 10;
    if span.start < nearly_due || span.end <= due {
        return false;
    }
    let is_left_behind = feeds.iter().any(|other| {
        other.source == feed.source && other.last.time >= nearly_due
            || other.duplicates(feed) && other.last.time > feed.last.time
    });
    let pause = span.settings.interval.saturating_mul(MAX_PAUSE_INTERVALS);
    let resumes_by = due + pause.max(interval + interval / 2);
    let mut soon = upcoming.iter().take_while(|event| event.time <= resumes_by);
    is_left_behind && !soon.any(|event| usize::from(event.feed) == position)
}
