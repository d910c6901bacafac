//! The decision that is made once for each input series, and then applied to all of its samples.

use ahash::RandomState;
use gpupipe_model::state::Slab;
use gpupipe_model::store::{SeriesId, SeriesMap};
use hashbrown::HashTable;
use smallvec::SmallVec;

use super::cards::CardMetric;
use super::member::Member;

/// The end of the list of members that a series feeds.
pub(super) const NO_MEMBER: u32 = u32::MAX;

/// The indexes of the members that one series feeds.
pub(super) type MemberList = SmallVec<[u32; 4]>;

/// Where the samples of one input series go.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Route {
    /// No rule matches the series.
    Unmatched,
    /// A rule matches the series, but none of the rule's outputs applies to its metric type.
    Unsupported,
    /// Other groups have the output series of all of the series' groups.
    LeftOut,
    /// The series feeds the member with this index, and any that its input links to.
    Member(u32),
}

/// A [`Route`] and two flags in four bytes, since one is stored for every series that passes.
#[derive(Clone, Copy)]
pub(super) struct Plan(u32);

impl Plan {
    /// The flag of a series that says whether a target or a card is up.
    pub(super) const IS_SIGNAL: u32 = 1 << 31;
    /// The flag of a series whose name could be that of an output.
    pub(super) const MAY_COLLIDE: u32 = 1 << 30;
    const ROUTE: u32 = Self::MAY_COLLIDE - 1;
    const UNMATCHED: u32 = Self::ROUTE;
    const UNSUPPORTED: u32 = Self::ROUTE - 1;
    const LEFT_OUT: u32 = Self::ROUTE - 2;

    pub(super) fn new(route: Route, flags: u32) -> Self {
        Self(
            flags
                | match route {
                    Route::Unmatched => Self::UNMATCHED,
                    Route::Unsupported => Self::UNSUPPORTED,
                    Route::LeftOut => Self::LEFT_OUT,
                    Route::Member(index) => index,
                },
        )
    }

    #[inline]
    pub(super) fn route(self) -> Route {
        match self.0 & Self::ROUTE {
            Self::UNMATCHED => Route::Unmatched,
            Self::UNSUPPORTED => Route::Unsupported,
            Self::LEFT_OUT => Route::LeftOut,
            index => Route::Member(index),
        }
    }

    #[inline]
    pub(super) fn flags(self) -> u32 {
        self.0 & !Self::ROUTE
    }
}

/// Finds the members of a series or a card. None of this is stored, since it follows from the members.
///
/// The members that one series feeds are a list in the order of their indexes, linked by
/// [`next_member`](super::input::Input::next_member).
#[derive(Default)]
pub(super) struct Plans {
    /// The plan for each input series, by the series' identity.
    pub by_series: SeriesMap<Plan>,
    /// The number of series that feed a member.
    pub aggregated_series: usize,
    /// Whether any plan is [`Route::LeftOut`].
    pub has_left_out: bool,
    /// The members that are of a card, by their group and card.
    by_card: HashTable<u32>,
    hasher: RandomState,
}

impl Plans {
    /// The members that a series feeds.
    pub(super) fn members_of(&self, series: SeriesId, members: &mut Slab<Member>) -> MemberList {
        let mut list = MemberList::new();
        let Some(Route::Member(mut index)) = self.by_series.get(series).map(Plan::route) else {
            return list;
        };
        while index != NO_MEMBER {
            list.push(index);
            index = members[index as usize].input_of(series).next_member;
        }
        list
    }

    /// Sets the members that a series feeds. With none, the series is left with no plan.
    pub(super) fn set_members(
        &mut self,
        series: SeriesId,
        mut list: MemberList,
        flags: u32,
        members: &mut Slab<Member>,
    ) {
        if let Some(Route::Member(_)) = self.by_series.get(series).map(Plan::route) {
            self.aggregated_series -= 1;
        }
        list.sort_unstable();
        let mut first = NO_MEMBER;
        for &index in list.iter().rev() {
            members[index as usize].input_of(series).next_member = first;
            first = index;
        }
        if first == NO_MEMBER {
            self.by_series.remove(series);
        } else {
            self.by_series.insert(series, Plan::new(Route::Member(first), flags));
            self.aggregated_series += 1;
        }
    }

    /// Stops a series from feeding the member at `index`. Its next sample is planned again.
    pub(super) fn unlink(&mut self, series: SeriesId, index: u32, members: &mut Slab<Member>) {
        let Some(plan) = self.by_series.get(series) else { return };
        let mut list = self.members_of(series, members);
        list.retain(|other| *other != index);
        for &other in &list {
            members[other as usize].input_of(series).needs_plan = true;
        }
        self.set_members(series, list, plan.flags(), members);
    }

    /// Lets the series that were left out be planned again, because a group has gone.
    pub(super) fn retry_left_out(&mut self) {
        if std::mem::take(&mut self.has_left_out) {
            self.by_series.retain(|plan| plan.route() != Route::LeftOut);
        }
    }

    /// The member of `group` that is of this card and metric.
    pub(super) fn find_card(
        &self,
        group: u32,
        card: CardMetric,
        members: &Slab<Member>,
    ) -> Option<u32> {
        let key = (group, Some(card));
        self.by_card
            .find(self.hasher.hash_one(key), |&index| card_key(members, index) == key)
            .copied()
    }

    /// Makes the member at `index` known by its card, if it is of one.
    pub(super) fn add_card(&mut self, index: u32, members: &Slab<Member>) {
        if members[index as usize].card.is_some() {
            let hash = |&index: &u32| self.hasher.hash_one(card_key(members, index));
            self.by_card.insert_unique(hash(&index), index, hash);
        }
    }

    pub(super) fn remove_card(&mut self, index: u32, members: &Slab<Member>) {
        let hash = self.hasher.hash_one(card_key(members, index));
        if let Ok(entry) = self.by_card.find_entry(hash, |&other| other == index) {
            entry.remove();
        }
    }
}

fn card_key(members: &Slab<Member>, index: u32) -> (u32, Option<CardMetric>) {
    let member = &members[index as usize];
    (member.group, member.card)
}
