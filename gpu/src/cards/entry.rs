//! One card in the table of cards, and the rules that tell a moved UUID from a shared UUID.

use std::sync::Arc;
use std::time::Duration;

use gpupipe_model::Timestamp;
use gpupipe_model::time::{LOOKBACK, MAX_SCRAPE_GAP};
use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use super::key::{CardKey, Location, Reporter};

/// How long a UUID must be seen only at its new location before it is taken to have moved there.
const MOVED_AFTER: Duration = Duration::from_secs(60);

/// How long a UUID must be seen at two locations before it is taken to be shared. An exporter and
/// its replacement can run side by side for a moment.
const SHARED_AFTER: Duration = Duration::from_secs(45);

/// A record that one kind of exporter has reported a card at one location: a machine, and an index
/// on it.
#[derive(Deserialize, Serialize)]
pub(super) struct Sighting {
    pub location: Location,
    pub reporter: Reporter,
    /// The times of the first and the newest sample that reported the card at this location.
    pub first: Timestamp,
    pub last: Timestamp,
    /// Whether it is still unknown if this location has the same card, or another card with the
    /// same UUID.
    pub is_provisional: bool,
}

impl Sighting {
    /// Whether a report of the same UUID at `location`, made at the same time as this recorded one,
    /// must be about a different card. Different indices on one machine prove that only within one
    /// scrape target, since sidecar exporters each number the cards that they can see.
    fn contradicts(&self, location: &Location, key: &CardKey<'_>) -> bool {
        if self.reporter.kind != key.reporter.kind || self.is_provisional {
            return false;
        }
        if self.location.is_on_machine_of(location) {
            return self.location.index != location.index
                && self.reporter.target == key.reporter.target;
        }
        // A machine that is named only by an exporter's address or pod can have several such names.
        // So different names of that sort do not prove that there are two cards, if the UUID has
        // NVIDIA's form, which is normally unique.
        let names_two_machines = self.reporter.names_machine && key.reporter.names_machine;
        names_two_machines || !key.has_nvidia_uuid()
    }
}

/// One card: its identity, where it has been seen, and a component's state for it.
#[derive(Deserialize, Serialize)]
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
    /// The card has moved, and has left the old location at this index of `Entry::sightings`.
    Moved(usize),
    /// It is too early to tell whether the card has moved or the UUID is shared.
    Undecided,
    /// The report is about another card with the same UUID. It conflicts with the location at this
    /// index of `Entry::sightings`.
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
        let conflicts = conflicts.filter(|(_, sighting)| sighting.contradicts(location, key));
        let Some((position, conflicting)) = conflicts.max_by_key(|(_, sighting)| sighting.last)
        else {
            return Relation::SameCard;
        };
        if first == Timestamp(0) {
            // A stale marker does not show that a card is at its location.
            return Relation::Undecided;
        }
        // If both locations have a sample with the same timestamp, they came from one page or
        // reading. That lists each card once, so these are two cards.
        let is_one_reading = conflicting.last == time || conflicting.first == first;
        if is_one_reading {
            return Relation::OtherCard(position);
        }
        // The same scrape target and GPU index mean the same card, even if the scraper's
        // relabelling rules have changed the machine's name.
        let is_renamed = key.reporter.target.is_some()
            && key.reporter.target == conflicting.reporter.target
            && location.index == conflicting.location.index;
        // A series with no scrape target was pushed by an agent, which read the UUID from NVIDIA's
        // driver. Such a UUID is trusted to be unique.
        let is_from_driver = key.reporter.target.is_none() && key.has_nvidia_uuid();
        if is_from_driver || is_renamed {
            return Relation::SameCard;
        }
        if conflicting.last >= first.max(conflicting.first) + SHARED_AFTER {
            return Relation::OtherCard(position);
        }
        let has_moved = if conflicting.last >= first {
            time.since(conflicting.last) > MAX_SCRAPE_GAP
        } else {
            first.since(conflicting.last) > LOOKBACK || time.since(first) >= MOVED_AFTER
        };
        if has_moved { Relation::Moved(position) } else { Relation::Undecided }
    }
}
