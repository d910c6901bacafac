//! The id by which a point names its series.

use std::num::NonZeroU32;

/// The flag in a [`SeriesId`] that is set for a Prometheus series with no resource or scope.
pub(crate) const PLAIN_PROMETHEUS: u32 = 1 << 23;

/// Names a series in a [`Store`](crate::store::Store). An id never names another series, even after
/// its own has been evicted.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct SeriesId {
    /// The series' slot in the store.
    index: u32,
    /// The slot's generation and flags, which tell this series from others that use the slot.
    pub(crate) tag: NonZeroU32,
}

impl SeriesId {
    /// A placeholder that names no series. A decoder uses it until it has access to the store.
    pub const PENDING: Self = Self { index: u32::MAX, tag: NonZeroU32::MAX };

    #[inline]
    pub(crate) fn new(index: usize, tag: NonZeroU32) -> Self {
        Self { index: index as u32, tag }
    }

    #[inline]
    pub(crate) fn index(self) -> usize {
        self.index as usize
    }

    /// Whether the series has a Prometheus metric and no resource or scope. Such a series is its
    /// own backend identity.
    #[inline]
    pub(crate) fn is_plain_prometheus(self) -> bool {
        self.tag.get() & PLAIN_PROMETHEUS != 0
    }
}
