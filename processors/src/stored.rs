//! What the processors share to keep their snapshots small.

/// Whether a field has its default value, and so can be left out of a snapshot.
pub(crate) fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}
