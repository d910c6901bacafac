//! The id by which a point names its series.

use std::num::NonZeroU32;

use serde::{Deserialize, Deserializer, Serialize, Serializer};

/// The name under which serde passes a [`SeriesId`], by which stored state recognises one.
pub(crate) const ID_NAME: &str = "SeriesId";
/// The flag in a [`SeriesId`] that is set for a series that has been in the store.
pub(crate) const LIVE: u32 = 1 << 24;
/// The flag in a restored [`SeriesId`] whose series had been evicted before it was saved.
const EVICTED: u32 = 1 << 31;
/// The flag in a [`SeriesId`] that is set for a Prometheus series with no resource or scope.
pub(crate) const PLAIN_PROMETHEUS: u32 = 1 << 23;

/// How far a tag is rotated to bring its flags below its generation, so that it is a short varint.
const TAG_ROTATION: u32 = 9;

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

    /// The id that stands for a stored id whose series had been evicted. It is in no store.
    pub(crate) fn evicted(index: u32, generation: u32) -> Self {
        Self::from_bits(
            u64::from(generation | EVICTED.rotate_left(TAG_ROTATION)) << 32 | u64::from(index),
        )
    }

    /// Whether the id is [`evicted`](Self::evicted) or [`PENDING`](Self::PENDING).
    pub(crate) fn names_nothing(self) -> bool {
        self.tag.get() & EVICTED != 0
    }

    /// The id as a number: the slot, and above it the tag in a form that is usually small.
    #[inline]
    pub(crate) fn bits(self) -> u64 {
        u64::from((self.tag.get() ^ LIVE).rotate_left(TAG_ROTATION)) << 32 | u64::from(self.index)
    }

    #[inline]
    fn from_bits(bits: u64) -> Self {
        let tag = ((bits >> 32) as u32).rotate_right(TAG_ROTATION) ^ LIVE;
        Self { index: bits as u32, tag: NonZeroU32::new(tag).unwrap_or(NonZeroU32::MAX) }
    }

    /// Whether the series has a Prometheus metric and no resource or scope. Such a series is its
    /// own backend identity.
    #[inline]
    pub(crate) fn is_plain_prometheus(self) -> bool {
        self.tag.get() & PLAIN_PROMETHEUS != 0
    }
}

/// A [`SeriesId`] as serde sees it.
#[derive(Deserialize)]
#[serde(rename = "SeriesId")]
struct Bits(u64);

impl Serialize for SeriesId {
    #[inline]
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_newtype_struct(ID_NAME, &self.bits())
    }
}

impl<'de> Deserialize<'de> for SeriesId {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Ok(Self::from_bits(Bits::deserialize(deserializer)?.0))
    }
}
