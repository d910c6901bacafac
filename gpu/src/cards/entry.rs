//! One card in the table of cards, and the rules that tell a moved UUID from a shared UUID.

use std::sync::Arc;
use std::time::Duration;

use gpupipe_model::Timestamp;
use gpupipe_model::time::LOOKBACK;
use smallvec::SmallVec;

use super::key::{CardKey, Location, Reporter};

/// How long a UUID must be seen only at its new location before it is taken to have moved there.
const PROBATION: Duration = Duration::from_secs(60);

/// One location at which one reporter has shown a card.
pub(super) struct Sighting {
    pub location: Location,
    pub reporter: Reporter,
    /// The times of the reporter's first sample and its newest.
    pub first: Timestamp,
    pub last: Timestamp,
    /// The sighting may still turn out to be of another card with the same UUID.
    pub is_provisional: bool,
}

impl Sighting {
    /// Whether this sighting and a simultaneous report at `location` must be of different cards.
    /// Two scrape targets on one machine can give the same card different indices, as sidecars do.
    fn contradicts(&self, location: &Location, reporter: Reporter) -> bool {
        if self.reporter.kind != reporter.kind || self.is_provisional {
            return false;
        }
        if self.location.is_on_machine_of(location) {
            self.location.index != location.index && self.reporter.target == reporter.target
        } else {
            true
        }
    }
}

/// One card: its identity, where it has been seen, and a component's state for it.
pub(super) struct Entry<T> {
    /// The card's unique id. This is its UUID, with its location added if the UUID is shared. A
    /// card with no UUID has an id made from its location.
    pub id: Arc<str>,
    pub has_uuid: bool,
    /// Other cards have this card's UUID too.
    pub is_uuid_shared: bool,
    /// Changes whenever the existing handles to the card must stop working.
    pub generation: u32,
    pub sightings: SmallVec<[Sighting; 1]>,
    pub value: T,
}

/// What a report of a card's UUID at some location means.
pub(super) enum Relation {
    SameCard,
    /// The card has left the location of the sighting at this position.
    Moved(usize),
    /// It is too early to tell whether the card has moved or the UUID is shared.
    Undecided,
    /// The report is about a different card from the sighting at this position.
    OtherCard(usize),
}

impl<T> Entry<T> {
    /// Decides whether a report of this card's UUID at `location` is about this card.
    pub(super) fn relation(
        &self,
        key: &CardKey<'_>,
        location: &Location,
        time: Timestamp,
    ) -> Relation {
        let here = self.sightings.iter().find(|sighting| {
            sighting.location == *location && sighting.reporter.kind == key.reporter.kind
        });
        if here.is_some_and(|sighting| !sighting.is_provisional) {
            return Relation::SameCard;
        }
        let first = here.map(|sighting| sighting.first).filter(|&first| first > Timestamp(0));
        let first = first.unwrap_or(time);
        let conflicts = self.sightings.iter().enumerate();
        let conflicts =
            conflicts.filter(|(_, sighting)| sighting.contradicts(location, key.reporter));
        let Some((position, conflicting)) = conflicts.max_by_key(|(_, sighting)| sighting.last)
        else {
            return Relation::SameCard;
        };
        if first == Timestamp(0) {
            // A stale marker does not show that a card is at its location.
            return Relation::Undecided;
        }
        if key.has_trusted_uuid() {
            // Only one page or reading has the same timestamp at both locations.
            let is_one_reading = conflicting.last == time || conflicting.first == time;
            return if is_one_reading { Relation::OtherCard(position) } else { Relation::SameCard };
        }
        if conflicting.last >= first {
            Relation::OtherCard(position)
        } else if first.since(conflicting.last) > LOOKBACK || time.since(first) >= PROBATION {
            Relation::Moved(position)
        } else {
            Relation::Undecided
        }
    }
}
