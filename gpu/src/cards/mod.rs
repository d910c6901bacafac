//! Which physical card a series is about: [`CardKey`] reads that from its labels, and a
//! [`CardTable`] keeps one entry for each card, however many sources report it.

mod entry;
mod key;
mod shared;
mod table;
#[cfg(test)]
mod tests;
mod unplaced;

pub use key::{
    CardKey, MACHINE_LABELS, UUID_LABELS, cluster, is_exporter_pod, is_usable_uuid, machine,
    stand_in_uuid, usable_uuid,
};
pub use table::{CardRef, CardTable, Match};
pub use unplaced::{Unplaced, UnplacedCounter};
