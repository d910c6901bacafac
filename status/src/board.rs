//! The latest figures of every GPU, and the tenants' usage.
//!
//! Its lock is taken under the engine's, so whoever holds it must not wait for that one.

use std::collections::BTreeMap;
use std::sync::Arc;

use ahash::HashMap;
use gpupipe_model::Timestamp;
use parking_lot::{Mutex, MutexGuard};
use slab::Slab;

use super::Layout;
use super::book::Book;
use super::card::Card;

/// A card that has been silent for this many seconds leaves the page.
const FORGET_AFTER: u32 = 900;
const SWEEP_EVERY: u32 = 30;
const MAX_NAME_BYTES: usize = 256;

/// By the clock, since 1970.
pub(super) type Seconds = u32;

pub(super) fn now() -> Seconds {
    (Timestamp::now().millis() / 1000) as Seconds
}

/// A name that a sender chose, at a length that is safe to keep.
pub(super) fn clip(name: &str) -> &str {
    &name[..name.floor_char_boundary(MAX_NAME_BYTES)]
}

/// A shared handle to the data that the status page shows. It outlasts reloads.
#[derive(Clone, Default)]
pub struct Board {
    contents: Arc<Mutex<Contents>>,
    layout: Arc<Mutex<Arc<Layout>>>,
}

impl Board {
    /// Installs the layout of a new config, and forgets the usage of pipelines that no longer
    /// have `gpu_accounting`.
    pub fn set_layout(&self, layout: Layout) {
        let accounts = |name: &String| {
            let mut pipelines = layout.pipelines.iter();
            pipelines.any(|own| own.name == *name && own.processor("gpu_accounting").is_some())
        };
        self.contents.lock().books.retain(|name, _| accounts(name));
        *self.layout.lock() = Arc::new(layout);
    }

    pub(super) fn layout(&self) -> Arc<Layout> {
        self.layout.lock().clone()
    }

    /// With nothing in them that is long out of date.
    pub(super) fn contents(&self, now: Seconds) -> MutexGuard<'_, Contents> {
        let mut contents = self.contents.lock();
        if now.abs_diff(contents.swept) >= SWEEP_EVERY {
            contents.sweep(now);
        }
        contents
    }
}

/// The memory that a part of the board has taken, by estimate. A sweep counts it anew.
#[derive(Default)]
pub(super) struct Room {
    used: usize,
    /// When it last refused.
    refused: Option<Seconds>,
}

impl Room {
    pub(super) fn take(&mut self, bytes: usize, most: usize, now: Seconds) -> Option<()> {
        if self.used + bytes > most {
            self.refused = Some(now);
            return None;
        }
        self.used += bytes;
        Some(())
    }

    /// Whether something is missing from the page for want of it.
    pub(super) fn is_short(&self, now: Seconds) -> bool {
        self.refused.is_some_and(|then| now.saturating_sub(then) < FORGET_AFTER)
    }
}

#[derive(Default)]
pub(super) struct Contents {
    pub cards: Slab<Card>,
    pub by_uuid: HashMap<Arc<str>, usize>,
    /// That of the newest card. It tells a card from an earlier one in the same place.
    pub serial: u32,
    /// By pipeline, since two may account for the same cards.
    pub books: BTreeMap<String, Book>,
    /// The cards', and the books'. Neither can crowd out the other.
    pub room: Room,
    pub book_room: Room,
    pub swept: Seconds,
}

impl Contents {
    pub(super) fn remove(&mut self, position: usize) {
        self.by_uuid.remove(&self.cards.remove(position).uuid);
    }

    fn sweep(&mut self, now: Seconds) {
        self.swept = now;
        self.cards.retain(|_, card| {
            card.forget_old(now);
            let stays = now.saturating_sub(card.seen) < FORGET_AFTER;
            if !stays {
                self.by_uuid.remove(&card.uuid);
            }
            stays
        });
        self.books.values_mut().for_each(|book| book.forget_old(now));
        self.room.used = self.cards.iter().map(|(_, card)| card.bytes()).sum();
        self.book_room.used = self.books.values().map(Book::bytes).sum();
    }
}
