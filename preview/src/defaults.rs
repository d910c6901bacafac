//! Values that `preview` and `explain` share.

use std::time::Duration;

use gpupipe_model::Timestamp;

/// What processors size their buffers by.
pub(crate) const STORE_BYTES: usize = 2 << 30;

/// The time of samples that have none: just after a full hour, so that they always fall into the
/// same windows.
pub(crate) fn default_time() -> Timestamp {
    const HOUR: u64 = 3_600_000_000_000;
    Timestamp(Timestamp::now().0 / HOUR * HOUR) + Duration::from_secs(1)
}
