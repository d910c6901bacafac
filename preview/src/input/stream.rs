//! Merges all inputs by time, and reads ahead so that the clock can see what comes next.

use std::collections::VecDeque;
use std::ffi::OsString;
use std::time::Duration;

use gpupipe_model::Timestamp;
use gpupipe_model::store::Store;
use gpupipe_model::time::MAX_AHEAD;
use gpupipe_terminal::Failure;

use super::progress::Progress;
use super::recording::Recording;
use super::slice::Slice;
use super::{open, page, scrapes};

/// How many slices of each input are buffered for merging the inputs.
const INPUT_BUFFER_SLICES: usize = 8;
/// The stream reads at least this many slices ahead, however large they are.
const MIN_LOOKAHEAD_SLICES: usize = 2 * INPUT_BUFFER_SLICES;
/// The stream stops reading ahead at this many slices.
const MAX_LOOKAHEAD_SLICES: usize = 256;
/// The stream stops reading ahead at this many points.
const MAX_LOOKAHEAD_POINTS: usize = 1 << 20;

/// One ordered source of slices: a recording, or all pages together.
struct Source {
    slices: VecDeque<Slice>,
    /// The recording to read more slices from. It is dropped at its end, so that a thousand small
    /// files need not be open at once.
    recording: Option<Recording>,
    /// The [arrival](Self::next_arrival) of the last slice that was taken.
    reached: Timestamp,
}

impl Source {
    fn new(slices: VecDeque<Slice>, recording: Option<Recording>) -> Self {
        Self { slices, recording, reached: Timestamp(0) }
    }

    /// Reads from the recording until the buffer of slices is full.
    fn fill(&mut self, store: &mut Store, progress: &Progress) -> Result<(), Failure> {
        while self.slices.len() < INPUT_BUFFER_SLICES
            && let Some(recording) = &mut self.recording
        {
            match recording.next(store, progress)? {
                Some(batch) => self.slices.extend(Slice::split(batch)),
                None => self.recording = None,
            }
        }
        Ok(())
    }

    /// The time by which this input's next slice of samples is ordered among the other inputs. That
    /// is the slice's own time, unless it is far ahead of the slices that follow it. Such a slice
    /// comes from a wrong clock, and takes the earliest time of those slices.
    fn next_arrival(&self) -> Option<Timestamp> {
        let front = self.slices.front()?;
        let earlier = self.slices.iter().take(INPUT_BUFFER_SLICES).filter(|next| {
            next.first + MAX_AHEAD < front.first || front.is_ahead_of(next, self.reached)
        });
        Some(earlier.map(|next| next.first).min().unwrap_or(front.first))
    }
}

/// All inputs, merged by time. A recording keeps its own order, so a request that arrived late is
/// late in the stream too.
pub(crate) struct Stream {
    sources: Vec<Source>,
    /// The slices that have been merged and not yet taken.
    lookahead: VecDeque<Slice>,
    lookahead_points: usize,
    pub pages: usize,
    /// How many distinct scrape targets the pages came from.
    pub targets: usize,
    pub recordings: usize,
}

impl Stream {
    /// Reads all pages, and the start of each recording.
    pub(crate) async fn open(
        inputs: &[OsString],
        interval: Duration,
        store: &mut Store,
        progress: &Progress,
    ) -> Result<Self, Failure> {
        let mut pages = Vec::new();
        let mut sources = Vec::new();
        for input in inputs {
            let input = open::open(input, progress).await?;
            if input.is_json {
                let mut source = Source::new(VecDeque::new(), Some(Recording::new(input)));
                source.fill(store, progress)?;
                sources.push(source);
            } else {
                pages.extend(page::read(input, store, progress)?);
            }
        }
        let page_count = pages.len();
        let recordings = sources.len();
        let recordings_start = sources.iter().filter_map(Source::next_arrival).min();
        let scrapes = scrapes::from_pages(pages, recordings_start, interval, store, progress);
        sources.push(Source::new(scrapes.slices.into(), None));
        Ok(Self {
            sources,
            lookahead: VecDeque::new(),
            lookahead_points: 0,
            pages: page_count,
            targets: scrapes.targets,
            recordings,
        })
    }

    /// Takes the next slice. `None` once all inputs have ended.
    pub(crate) fn next(
        &mut self,
        store: &mut Store,
        progress: &Progress,
    ) -> Result<Option<Slice>, Failure> {
        while !self.is_lookahead_full() {
            self.sources.retain(|source| !source.slices.is_empty());
            let earliest = self.sources.iter_mut().min_by_key(|source| source.next_arrival());
            let Some(source) = earliest else { break };
            source.reached = source.reached.max(source.next_arrival().unwrap_or_default());
            if let Some(slice) = source.slices.pop_front() {
                self.lookahead_points += slice.batch.len();
                self.lookahead.push_back(slice);
            }
            source.fill(store, progress)?;
        }
        let Some(slice) = self.lookahead.pop_front() else { return Ok(None) };
        self.lookahead_points -= slice.batch.len();
        Ok(Some(slice))
    }

    fn is_lookahead_full(&self) -> bool {
        let slices = self.lookahead.len();
        slices >= MAX_LOOKAHEAD_SLICES
            || (slices >= MIN_LOOKAHEAD_SLICES && self.lookahead_points >= MAX_LOOKAHEAD_POINTS)
    }

    /// The slices that follow the last one taken, as far as the stream has read ahead.
    pub(super) fn upcoming(&self) -> impl Iterator<Item = &Slice> {
        self.lookahead.iter()
    }

    /// Whether a recording has not yet been read to its end.
    pub(super) fn has_unread_requests(&self) -> bool {
        self.sources.iter().any(|source| source.recording.is_some())
    }
}
