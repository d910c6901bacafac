//! A value that is measured on both sides of the processors.

use serde::Serialize;

/// A value for the processors' input, and the same value for their output.
#[derive(Clone, Copy, Default, PartialEq, Serialize)]
pub(super) struct BeforeAfter<T> {
    pub before: T,
    pub after: T,
}
