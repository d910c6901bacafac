//! Works out what a queue's files hold after a stop, a crash or a power cut.
//!
//! The cursor vouches for the records before its durable position. Later records may have reached
//! the disk in any order, so their stamps count only up to the first gap.

use std::io;

use gpupipe_pipeline::disk::Folder;

use super::record::Cursor;
use super::segment::{Segment, ignore_damage};
use super::stamps::Durable;
use crate::delivery::block::Packing;

/// What an earlier process has left.
#[derive(Default)]
pub(super) struct Recovered {
    pub cursor: Cursor,
    /// The packing of the newest record.
    pub packing: Option<Packing>,
    /// Why the records past the cursor's durable position could not be synced.
    pub sync_error: Option<io::Error>,
}

/// The first place at which the records do not follow on from the earlier ones.
struct Gap {
    /// The index of the segment.
    index: usize,
    offset: u64,
    /// The position before which points may have been acknowledged, as the later records say.
    acknowledged: u64,
}

/// Reads the segments, given the `stored` cursor. Sets their ends, and removes what a power cut has
/// left of writes that were never acknowledged.
pub(super) fn recover(
    folder: &dyn Folder,
    segments: &mut Vec<Segment>,
    stored: Cursor,
) -> io::Result<Recovered> {
    let mut position = stored.durable.position.max(stored.settled);
    if let Some(first) = segments.first_mut()
        && first.start > position
        && follows_acknowledged(folder, first)?
    {
        // The cursor has been lost, and the earlier segments were released.
        position = first.start;
    }
    let vouched = Durable { position, ..stored.durable };
    let first = segments.partition_point(|segment| segment.start <= position).saturating_sub(1);
    let (whole, gap) = follow(folder, segments, first, vouched)?;
    // Records behind a gap would be delivered before the replayed batches that fill it, which would
    // then be out of order. If the cut fails, that is all that happens.
    if let Some(gap) = &gap
        && gap.acknowledged.max(stored.end) <= whole.position
        && segments.first().is_some_and(|first| first.start <= whole.position)
    {
        cut(folder, segments, gap).ok();
    }

    let mut end = stored.end.max(whole.position);
    let mut packing = None;
    if let Some(last) = segments.last_mut() {
        let mut offset = 0;
        end = end.max(last.start);
        while let Some(header) = last.seek(folder, &mut offset).or_else(ignore_damage)? {
            end = end.max(header.position + header.points);
            packing = Some(header.packing);
            offset += last.header_bytes() + header.size as u64;
        }
        last.file = None;
    }
    let mut next_start = end;
    for segment in segments.iter_mut().rev() {
        segment.end = next_start;
        next_start = segment.start;
    }

    // After a crash of the process alone, these records may be only in the page cache.
    let needs_sync = end > position || gap.is_some();
    let sync_error = if needs_sync { sync(folder, segments, first).err() } else { None };
    let durable = if sync_error.is_none() { Durable { position: end, ..whole } } else { vouched };
    let settled = stored.settled.max(segments.first().map_or(end, |first| first.start));
    let cursor = Cursor { settled, taken: stored.taken.max(settled), end, durable };
    Ok(Recovered { cursor, packing, sync_error })
}

/// Whether a record of `segment` says that all points before the segment were acknowledged.
fn follows_acknowledged(folder: &dyn Folder, segment: &mut Segment) -> io::Result<bool> {
    let mut offset = 0;
    while let Some(header) = segment.seek(folder, &mut offset).or_else(ignore_damage)? {
        if header.acknowledged >= segment.start {
            return Ok(true);
        }
        offset += segment.header_bytes() + header.size as u64;
    }
    Ok(false)
}

/// Extends `whole` by the undamaged records that follow on from it, from the segment `first` on.
fn follow(
    folder: &dyn Folder,
    segments: &mut [Segment],
    first: usize,
    mut whole: Durable,
) -> io::Result<(Durable, Option<Gap>)> {
    let mut gap = None;
    for (index, segment) in segments.iter_mut().enumerate().skip(first) {
        if segment.start > whole.position {
            gap.get_or_insert(Gap { index, offset: 0, acknowledged: 0 });
        }
        let mut offset = 0;
        while let Some(header) = segment.seek(folder, &mut offset).or_else(ignore_damage)? {
            let start = offset + segment.header_bytes();
            let mut next = start + header.size as u64;
            if header.position >= whole.position {
                let mut payload = None;
                if header.position == whole.position && next <= segment.size {
                    let read = segment.file(folder)?.read(start, header.size);
                    payload = read.map(Some).or_else(ignore_damage)?;
                }
                if payload.is_some_and(|payload| header.matches(&payload)) {
                    whole.position += header.points;
                    whole.stamp = header.stamp.or(whole.stamp);
                    // An earlier gap was a failed write, which this record repeats.
                    gap = None;
                } else {
                    let gap = gap.get_or_insert(Gap { index, offset, acknowledged: 0 });
                    gap.acknowledged = gap.acknowledged.max(header.acknowledged);
                    next = start;
                }
            }
            offset = next;
        }
        segment.file = None;
    }
    Ok((whole, gap))
}

/// Removes everything from `gap` on.
fn cut(folder: &dyn Folder, segments: &mut Vec<Segment>, gap: &Gap) -> io::Result<()> {
    let kept = if gap.offset == 0 { gap.index } else { gap.index + 1 };
    while let Some(last) = segments[kept..].last() {
        folder.remove(&last.name())?;
        segments.pop();
    }
    if let Some(segment) = segments.get_mut(gap.index) {
        folder.open(&segment.name(), true)?.truncate(gap.offset)?;
        segment.size = gap.offset;
    }
    Ok(())
}

/// Syncs the segments from `first` on, and the folder.
fn sync(folder: &dyn Folder, segments: &[Segment], first: usize) -> io::Result<()> {
    for segment in segments.iter().skip(first) {
        folder.open(&segment.name(), false)?.sync()?;
    }
    folder.sync()
}
