//! How far cards have been counted, which decides how far their accounts can be published.

use gpupipe_model::Timestamp;
use serde::{Deserialize, Serialize};

/// Names one of the [`Accounts`](super::accounts::Accounts).
#[derive(Clone, Copy, PartialEq, Deserialize, Serialize)]
pub(super) struct AccountId(pub u32);

impl AccountId {
    pub(super) fn index(self) -> usize {
        self.0 as usize
    }
}

/// How far one card has been counted.
pub(super) struct CardProgress {
    /// The time up to which card time and activity have been charged.
    pub time: Timestamp,
    /// The time up to which energy has been charged.
    pub energy: Timestamp,
    /// Whether the card's accounts should wait for it.
    pub is_awaited: bool,
    /// Whether the card is still reported, even if too late to be waited for.
    pub is_live: bool,
}

/// How far a group of cards has been counted, in time or in energy.
#[derive(Clone, Copy, Default)]
pub(super) struct Progress {
    /// The earliest time among the cards that are awaited.
    pub awaited: Option<Timestamp>,
    /// The latest time among the cards that are live.
    pub live: Option<Timestamp>,
    /// The latest time among all of the cards.
    pub latest: Timestamp,
}

impl Progress {
    fn merge(&mut self, other: Self) {
        self.awaited = self.awaited.into_iter().chain(other.awaited).min();
        self.live = self.live.max(other.live);
        self.latest = self.latest.max(other.latest);
    }
}

/// The progress of a group of cards.
#[derive(Clone, Copy, Default)]
pub(super) struct GroupProgress {
    pub time: Progress,
    pub energy: Progress,
}

impl GroupProgress {
    fn merge(&mut self, other: Self) {
        self.time.merge(other.time);
        self.energy.merge(other.energy);
    }
}

/// The progress of all cards after one round of counting, grouped by their own accounts.
pub(super) struct FleetProgress {
    groups: Vec<GroupProgress>,
    /// The clock's time of the round.
    pub now: Timestamp,
}

impl FleetProgress {
    pub(super) fn new(now: Timestamp) -> Self {
        Self { groups: Vec::new(), now }
    }

    /// Records the progress of a card whose own account is `group`.
    pub(super) fn add(&mut self, group: AccountId, card: Option<CardProgress>) {
        let Some(card) = card else { return };
        if self.groups.len() <= group.index() {
            self.groups.resize(group.index() + 1, GroupProgress::default());
        }
        let progress = |time| Progress {
            awaited: card.is_awaited.then_some(time),
            live: card.is_live.then_some(time),
            latest: time,
        };
        let card = GroupProgress { time: progress(card.time), energy: progress(card.energy) };
        self.groups[group.index()].merge(card);
    }

    /// The same progress with no card live or awaited, so that all that is counted is published.
    /// A group stays as it is if `must_wait` is true of its earliest awaited time and its latest time.
    pub(super) fn into_final(mut self, must_wait: impl Fn(Timestamp, Timestamp) -> bool) -> Self {
        for group in &mut self.groups {
            for progress in [&mut group.time, &mut group.energy] {
                if progress.awaited.is_none_or(|awaited| !must_wait(awaited, progress.latest)) {
                    *progress = Progress { latest: progress.latest, ..Progress::default() };
                }
            }
        }
        self
    }

    /// The progress of the cards of all of `groups`.
    pub(super) fn of(&self, groups: &[AccountId]) -> GroupProgress {
        let mut merged = GroupProgress::default();
        for group in groups.iter().filter_map(|group| self.groups.get(group.index())) {
            merged.merge(*group);
        }
        merged
    }
}
