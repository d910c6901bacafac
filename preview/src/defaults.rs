//! Values that `preview` and `explain` share.

use std::time::Duration;

use gpupipe_model::Timestamp;

/// The memory limit of the offline series store, by which processors size their buffers.
pub(crate) const STORE_BYTES: usize = 2 << 30;

/// The time given to samples that have no timestamp. It is one second after the last full hour, so
/// that the samples fall into the same aggregation windows on every run.
pub(crate) fn default_time() -> Timestamp {
    const NANOS_PER_HOUR: u64 = 3_600_000_000_000;
    Timestamp(Timestamp::now().0 / NANOS_PER_HOUR * NANOS_PER_HOUR) + Duration::from_secs(1)
}
