//! Counts the lines of a page that are skipped.
use std::fmt::Display;

use crate::Rejections;

/// The lines of a page that were skipped.
#[derive(Default)]
pub(super) struct SkippedLines {
    pub rejections: Rejections,
    /// Each skipped line's number and the reason. A scrape keeps no list, since its target could
    /// make the list any length.
    pub list: Option<Vec<(usize, String)>>,
}

impl SkippedLines {
    #[cold]
    pub(super) fn add(&mut self, reason: &'static str, line: usize, cause: impl Display) {
        self.rejections.add(reason, 1, format_args!("line {line}: {cause}"));
        if let Some(list) = &mut self.list {
            list.push((line, cause.to_string()));
        }
    }
}
