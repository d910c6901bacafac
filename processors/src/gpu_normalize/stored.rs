//! Keeps snapshots small.

/// Whether a field has its default value, so that a snapshot can leave the field out.
pub(super) fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}
