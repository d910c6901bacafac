//! From what the user names to one stream of samples, in the order in which they would arrive.

mod clock;
pub(crate) mod objects;
mod open;
mod page;
mod recording;
mod scrapes;
mod slice;
pub(crate) mod survey;

use std::collections::VecDeque;
use std::ffi::OsString;
use std::time::Duration;

pub(super) use clock::Clock;
use gpupipe_model::Timestamp;
use gpupipe_model::store::Store;
use gpupipe_model::time::MAX_AHEAD;
pub(super) use open::Progress;
use recording::Recording;
pub(super) use slice::Slice;

use gpupipe_terminal::Failure;

/// How many slices of each input are at hand for merging the inputs.
const PEEK: usize = 8;
/// How far the clock sees into the stream, in slices and in points.
const HORIZON: (usize, usize) = (256, 1 << 20);

/// The slices of all pages, or of one recording.
struct Feed {
    slices: VecDeque<Slice>,
    /// `None` at its end, so that a thousand small files need not be open at once.
    recording: Option<Recording>,
}

impl Feed {
    fn fill(&mut self, store: &mut Store, progress: &Progress) -> Result<(), Failure> {
        while let Some(recording) = self.recording.as_mut().filter(|_| self.slices.len() < PEEK) {
            match recording.next(store, progress)? {
                Some(batch) => self.slices.extend(Slice::split(batch)),
                None => self.recording = None,
            }
        }
        Ok(())
    }

    /// When its next slice arrives. One from a clock that is far ahead comes with its neighbours.
    fn due(&self) -> Option<Timestamp> {
        let first = self.slices.front()?.first;
        let times = self.slices.iter().take(PEEK).map(|slice| slice.first);
        times.filter(|&time| time + MAX_AHEAD < first).min().or(Some(first))
    }
}

/// All inputs, merged by time. A recording keeps its own order, so what came late is late.
pub(super) struct Stream {
    feeds: Vec<Feed>,
    coming: VecDeque<Slice>,
    coming_points: usize,
    pub pages: usize,
    /// The exporters that the pages are of.
    pub targets: usize,
    pub recordings: usize,
}

impl Stream {
    /// Reads the pages, and the start of each recording.
    pub(super) async fn open(
        inputs: &[OsString],
        interval: Duration,
        store: &mut Store,
        progress: &Progress,
    ) -> Result<Self, Failure> {
        let (mut pages, mut feeds) = (Vec::new(), Vec::new());
        for input in inputs {
            let input = open::open(input, progress).await?;
            if input.is_json {
                let recording = Some(Recording::new(input));
                let mut feed = Feed { slices: VecDeque::new(), recording };
                feed.fill(store, progress)?;
                feeds.push(feed);
            } else {
                pages.extend(page::read(input, store, progress)?);
            }
        }
        let (page_count, recordings) = (pages.len(), feeds.len());
        let start = feeds.iter().filter_map(Feed::due).min();
        let (slices, targets) = scrapes::arrange(pages, start, interval, store, progress);
        feeds.push(Feed { slices: slices.into(), recording: None });
        let coming = VecDeque::new();
        Ok(Self { feeds, coming, coming_points: 0, pages: page_count, targets, recordings })
    }

    pub(super) fn next(
        &mut self,
        store: &mut Store,
        progress: &Progress,
    ) -> Result<Option<Slice>, Failure> {
        while self.coming.len() < 2 * PEEK
            || self.coming.len() < HORIZON.0 && self.coming_points < HORIZON.1
        {
            self.feeds.retain(|feed| !feed.slices.is_empty());
            let Some(feed) = self.feeds.iter_mut().min_by_key(|feed| feed.due()) else { break };
            if let Some(slice) = feed.slices.pop_front() {
                self.coming_points += slice.batch.len();
                self.coming.push_back(slice);
            }
            feed.fill(store, progress)?;
        }
        Ok(self.coming.pop_front().inspect(|slice| self.coming_points -= slice.batch.len()))
    }

    /// The slices that follow the last one taken, as far as they have been read.
    fn coming(&self) -> impl Iterator<Item = &Slice> + Clone {
        self.coming.iter()
    }

    fn has_unread_requests(&self) -> bool {
        self.feeds.iter().any(|feed| feed.recording.is_some())
    }
}
