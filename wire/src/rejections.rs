//! Counts the points that are left out of a request, while the rest of it goes on.
use std::fmt::Display;

/// The `reason` label of points that break their protocol's rules.
pub(crate) const MALFORMED: &str = "malformed";

/// The number of points that were left out, by the `reason` label that they are counted under.
#[derive(Debug, Default)]
pub struct Rejections {
    counts: Vec<(&'static str, u64)>,
    example: String,
}

impl Rejections {
    /// Counts `points` under `reason`. The first `detail` is kept, for the log and the sender.
    #[cold]
    pub fn add(&mut self, reason: &'static str, points: u64, detail: impl Display) {
        if self.counts.is_empty() {
            self.example = detail.to_string().chars().take(300).collect();
        }
        match self.counts.iter_mut().find(|(known, _)| *known == reason) {
            Some((_, count)) => *count += points,
            None => self.counts.push((reason, points)),
        }
    }

    /// Counts points of new series for which the store has no memory.
    pub fn add_store_full(&mut self, points: u64) {
        self.add("store_full", points, "there is no room for new series; raise `memory_limit`");
    }

    /// Each reason, and its number of points.
    pub fn counts(&self) -> &[(&'static str, u64)] {
        &self.counts
    }

    /// Whether some points were rejected, and all of them for breaking their protocol's rules.
    pub fn are_all_malformed(&self) -> bool {
        matches!(self.counts[..], [(MALFORMED, _)])
    }

    /// The number of rejected points, over all reasons.
    pub fn total(&self) -> u64 {
        self.counts.iter().map(|(_, count)| count).sum()
    }

    /// What was wrong with the first rejected point.
    pub fn example(&self) -> &str {
        &self.example
    }
}

/// Why a single point is rejected.
#[derive(Clone, Copy)]
pub(crate) struct PointError {
    /// The `reason` label under which the point is counted.
    pub reason: &'static str,
    /// The explanation for the log and the sender.
    pub detail: &'static str,
}

impl PointError {
    /// The error for a point that breaks its protocol's rules.
    pub(crate) const fn malformed(detail: &'static str) -> Self {
        Self { reason: MALFORMED, detail }
    }

    /// The error for a valid point that the data model cannot hold.
    pub(crate) const fn unsupported(detail: &'static str) -> Self {
        Self { reason: "unsupported", detail }
    }
}
