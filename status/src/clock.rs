//! The status page's clock. The page shows what has arrived lately, so ages go by the wall clock and
//! not by the samples' timestamps.

use gpupipe_model::Timestamp;

/// A time in seconds since 1970, or a span of time in seconds.
pub(crate) type Seconds = u32;

/// The wall clock's time.
pub(crate) fn now() -> Seconds {
    (Timestamp::now().millis() / 1000) as Seconds
}
