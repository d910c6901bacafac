//! Reads and writes the numbers and strings that stored state is made of.

use std::fmt::Display;

/// Why state cannot be written or read.
#[derive(Debug, thiserror::Error)]
pub enum StateError {
    /// The bytes end early, or are not stored state.
    #[error("it is damaged")]
    Damaged,
    /// A later release has written the bytes.
    #[error("it has version {0}, which only a later gpupipe reads")]
    Version(u8),
    /// A value does not fit its type, or the component cannot use the value.
    #[error("{0}")]
    Invalid(Box<str>),
}

impl StateError {
    /// Creates an [`Invalid`](Self::Invalid) error with this cause.
    pub fn invalid(cause: impl Display) -> Self {
        Self::Invalid(cause.to_string().into())
    }
}

impl serde::ser::Error for StateError {
    fn custom<T: Display>(cause: T) -> Self {
        Self::invalid(cause)
    }
}

impl serde::de::Error for StateError {
    fn custom<T: Display>(cause: T) -> Self {
        Self::invalid(cause)
    }
}

/// Appends a number in seven bits a byte, lowest first.
#[inline]
pub(super) fn put_varint(out: &mut Vec<u8>, mut value: u64) {
    while value >= 0x80 {
        out.push(value as u8 | 0x80);
        value >>= 7;
    }
    out.push(value as u8);
}

/// Appends `bytes` after their length.
#[inline]
pub(super) fn put_bytes(out: &mut Vec<u8>, bytes: &[u8]) {
    put_varint(out, bytes.len() as u64);
    out.extend_from_slice(bytes);
}

/// The bytes that are still to be read.
pub(super) struct Input<'a>(pub &'a [u8]);

impl<'a> Input<'a> {
    #[inline]
    pub(super) fn peek(&self) -> Result<u8, StateError> {
        self.0.first().copied().ok_or(StateError::Damaged)
    }

    #[inline]
    pub(super) fn byte(&mut self) -> Result<u8, StateError> {
        self.array().map(u8::from_le_bytes)
    }

    #[inline]
    pub(super) fn array<const N: usize>(&mut self) -> Result<[u8; N], StateError> {
        let Some((first, rest)) = self.0.split_first_chunk() else {
            return Err(StateError::Damaged);
        };
        self.0 = rest;
        Ok(*first)
    }

    #[inline]
    pub(super) fn fixed(&mut self) -> Result<u64, StateError> {
        self.array().map(u64::from_le_bytes)
    }

    #[inline]
    pub(super) fn varint(&mut self) -> Result<u64, StateError> {
        let mut value = 0;
        for shift in (0..64).step_by(7) {
            let byte = self.byte()?;
            value |= u64::from(byte & 0x7f) << shift;
            if byte < 0x80 {
                return Ok(value);
            }
        }
        Err(StateError::Damaged)
    }

    #[inline]
    pub(super) fn varint_u32(&mut self) -> Result<u32, StateError> {
        self.varint()?.try_into().map_err(|_| StateError::Damaged)
    }

    pub(super) fn bytes(&mut self) -> Result<&'a [u8], StateError> {
        let length = self.varint()? as usize;
        self.0.split_off(..length).ok_or(StateError::Damaged)
    }

    pub(super) fn text(&mut self) -> Result<&'a str, StateError> {
        str::from_utf8(self.bytes()?).map_err(|_| StateError::Damaged)
    }
}
