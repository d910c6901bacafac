//! The error with which a whole request is refused.

use std::fmt::Display;

/// A decoded value, or the reason why the whole request is refused.
pub(crate) type Result<T> = std::result::Result<T, DecodeError>;

/// The size limit of a request or scraped page, both before and after decompression.
pub const MAX_BODY_BYTES: usize = 64 << 20;

/// Why a whole request is refused.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum DecodeError {
    /// The request cannot be parsed. The text says why.
    #[error("{0}")]
    Malformed(String),
    /// The request is over a limit, which the text names.
    #[error("{0}")]
    TooLarge(String),
}

impl DecodeError {
    /// The error for a request that cannot be parsed because of `cause`.
    #[cold]
    pub fn malformed(cause: impl Display) -> Self {
        Self::Malformed(cause.to_string())
    }

    /// The error for a body that is over [`MAX_BODY_BYTES`].
    pub fn body_too_large() -> Self {
        Self::TooLarge(format!("the body is over the limit of {} MiB", MAX_BODY_BYTES >> 20))
    }
}
