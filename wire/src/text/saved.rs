//! A page that a person gives, who wants to hear of every line that is left out.

use std::convert::Infallible;
use std::fmt::Display;

use gpupipe_model::store::Store;
use gpupipe_model::{Batch, Timestamp};

use super::page::{Page, walk};
use super::{Format, TargetLabels};
use crate::Rejections;

/// The lines that a page loses.
#[derive(Default)]
pub(super) struct Faults {
    pub rejections: Rejections,
    /// A scrape keeps no such list, since its target chooses how long that would be.
    each: Option<Vec<(usize, String)>>,
}

impl Faults {
    #[cold]
    pub(super) fn add(&mut self, reason: &'static str, line: usize, cause: impl Display) {
        self.rejections.add(reason, 1, format_args!("line {line}: {cause}"));
        if let Some(each) = &mut self.each {
            each.push((line, cause.to_string()));
        }
    }
}

/// What became of a page's lines, which are numbered from 1.
pub struct Lines {
    /// The line of each point in the batch.
    pub kept: Vec<usize>,
    /// Each line that was left out, and why, in no order.
    pub skipped: Vec<(usize, String)>,
}

/// Reads a page of any size into the empty `batch`. Samples with no timestamp get `now`.
pub fn read_saved(
    body: &[u8],
    format: Format,
    now: Timestamp,
    batch: &mut Batch,
    store: &mut Store,
) -> Lines {
    let page = Page::with(Faults { each: Some(Vec::new()), ..Faults::default() });
    let Ok(page) = walk(page, body, format, now, batch, |_| Ok::<_, Infallible>(()));
    let mut kept = Vec::with_capacity(batch.len());
    let faults = page.name_series(&TargetLabels::default(), batch, store, |line| kept.push(line));
    Lines { kept, skipped: faults.each.unwrap_or_default() }
}
