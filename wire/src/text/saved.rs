//! Reads a page that a user has saved, and lists every line that is skipped.

use std::convert::Infallible;

use gpupipe_model::store::Store;
use gpupipe_model::{Batch, Timestamp};

use super::page::{Page, read_lines};
use super::skipped::SkippedLines;
use super::{Format, TargetLabels};

/// Which of a page's lines were kept and which were skipped. Lines are numbered from 1.
pub struct Lines {
    /// The line number of each point in the batch.
    pub kept: Vec<usize>,
    /// The number of each skipped line and the reason, in no particular order.
    pub skipped: Vec<(usize, String)>,
}

/// Reads a page of any size into `batch`, which must be empty. Samples with no timestamp get `now`.
pub fn read_saved(
    body: &[u8],
    format: Format,
    now: Timestamp,
    batch: &mut Batch,
    store: &mut Store,
) -> Lines {
    let page = Page::with(SkippedLines { list: Some(Vec::new()), ..SkippedLines::default() });
    let Ok(page) = read_lines(page, body, format, now, batch, |_| Ok::<_, Infallible>(()));
    let mut kept = Vec::with_capacity(batch.len());
    let skipped = page.intern_lines(&TargetLabels::default(), batch, store, |line| kept.push(line));
    Lines { kept, skipped: skipped.list.unwrap_or_default() }
}
