//! Checks the timestamps of samples and histograms.
use gpupipe_model::Timestamp;

use crate::Rejections;

/// Chooses a point's start time: the point's if it has one, or else its series', which is
/// `created`. The start is unknown (0) if it is invalid or after `time`, and in 1.0, where
/// `created` is `None`.
#[inline]
pub(super) fn start_time(point_start: i64, created: Option<i64>, time: Timestamp) -> Timestamp {
    let millis = match created {
        None => 0,
        Some(series_start) if point_start == 0 => series_start,
        Some(_) => point_start,
    };
    Timestamp::from_millis(millis).filter(|&start| start <= time).unwrap_or_default()
}

/// Counts a point whose timestamp is not valid.
#[cold]
pub(super) fn reject_time(millis: i64, rejections: &mut Rejections) {
    let cause = format_args!("{millis} is not a time in milliseconds since 1970");
    rejections.add("bad_timestamp", 1, cause);
}
