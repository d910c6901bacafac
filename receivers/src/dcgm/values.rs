//! Decodes DCGM's field values, and the special "blank" values that mean that there is no reading.

use std::time::{Duration, SystemTime};

use gpupipe_gpu::dcgm::{BLANK_32, BLANK_64, BLANK_DOUBLE};

use super::abi::Value;
use super::library::Code;
use crate::devices::{Missing, c_text};

impl From<Code> for Missing {
    fn from(code: Code) -> Self {
        match code {
            Code::NOT_SUPPORTED | Code::UNKNOWN_FIELD | Code::NO_MODULE | Code::NO_PROFILING => {
                Self::Unsupported
            }
            Code::NO_PERMISSION | Code::NEEDS_ROOT => Self::NoPermission,
            Code::GPU_LOST => Self::Lost,
            Code::STALE => Self::Stale,
            _ => Self::Failed,
        }
    }
}

/// The meaning of a blank value, from its offset above the first blank of its type: 0 is a plain
/// blank, 1 "not found", 2 "not supported" and 3 "no permission".
fn blank(offset: i64) -> Missing {
    match offset {
        1 | 2 => Missing::Unsupported,
        3 => Missing::NoPermission,
        _ => Missing::Failed,
    }
}

pub(super) fn number(kind: u16, status: i32, bytes: &[u8; 4096]) -> Result<f64, Missing> {
    let word = std::array::from_fn(|at| bytes[at]);
    match (u8::try_from(kind), i64::from_ne_bytes(word), f64::from_ne_bytes(word)) {
        _ if status != 0 => Err(Code(status).into()),
        (Ok(b'i' | b't'), whole @ BLANK_64.., _) => Err(blank(whole - BLANK_64)),
        // DCGM marks a missing 32-bit value with one of four numbers just under 2^31. Real energy
        // totals and byte rates can be larger, so only those exact numbers mean "no reading".
        (Ok(b'i'), whole, _) if (BLANK_32..BLANK_32 + 4).contains(&whole) => {
            Err(blank(whole - BLANK_32))
        }
        (Ok(b'i' | b't'), whole, _) => Ok(whole as f64),
        (Ok(b'd'), _, real) if real >= BLANK_DOUBLE => Err(blank((real - BLANK_DOUBLE) as i64)),
        (Ok(b'd'), _, real) => Ok(real),
        _ => Err(Missing::Unsupported),
    }
}

pub(super) fn now_micros() -> i64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_micros() as i64
}

/// The time from `earlier` to `later`, both in microseconds. Zero if `later` is the earlier time.
pub(super) fn between(earlier: i64, later: i64) -> Duration {
    Duration::from_micros(later.saturating_sub(earlier).try_into().unwrap_or(0))
}

impl Value {
    pub(super) fn number(&self) -> Result<f64, Missing> {
        number(self.kind, self.status, &self.bytes)
    }

    /// Whether DCGM says that the device has no such text field, as opposed to no value just now.
    pub(super) fn is_absent(&self) -> bool {
        if self.status != 0 {
            return Code(self.status) == Code::NOT_SUPPORTED;
        }
        let text = c_text(&self.bytes);
        self.kind == u16::from(b's')
            && matches!(&*text, "" | "<<<NOT_FOUND>>>" | "<<<NOT_SUPPORTED>>>")
    }

    pub(super) fn text(&self) -> Option<String> {
        if self.kind == u16::from(b's') && self.status == 0 {
            Some(c_text(&self.bytes)).filter(|text| !text.is_empty() && !text.starts_with("<<<"))
        } else {
            self.number().ok().map(|number| number.to_string())
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_absent_text_differs_from_a_temporary_blank() {
        for (text, is_absent) in
            [("<<<NOT_SUPPORTED>>>", true), ("", true), ("<<<NULL>>>", false), ("GPU-1", false)]
        {
            let mut bytes = [0; 4096];
            bytes[..text.len()].copy_from_slice(text.as_bytes());
            let entity = crate::dcgm::abi::Entity { group: 1, id: 0 };
            let value = Value {
                version: 0,
                entity,
                field: 54,
                kind: b's'.into(),
                status: 0,
                unused: 0,
                micros: 0,
                bytes,
            };
            assert_eq!(value.is_absent(), is_absent, "{text}");
        }
    }

    #[test]
    fn blanks_of_every_type_are_no_reading() {
        let read = |kind: u8, word: [u8; 8]| {
            number(kind.into(), 0, &std::array::from_fn(|at| word.get(at).copied().unwrap_or(0)))
        };
        for (whole, expected) in [
            (9_223_372_036_854_775_792, Err(Missing::Failed)),
            (9_223_372_036_854_775_794, Err(Missing::Unsupported)),
            (i64::MAX, Err(Missing::Failed)),
            (2_147_483_632, Err(Missing::Failed)),
            (2_147_483_635, Err(Missing::NoPermission)),
            (2_147_483_636, Ok(2_147_483_636.0)),
            (0, Ok(0.0)),
        ] {
            assert_eq!(read(b'i', i64::to_ne_bytes(whole)), expected, "{whole}");
        }
        assert_eq!(read(b'd', 140_737_488_355_330f64.to_ne_bytes()), Err(Missing::Unsupported));
        assert_eq!(read(b'd', f64::INFINITY.to_ne_bytes()), Err(Missing::Failed));
        assert_eq!(read(b's', *b"1234567\0"), Err(Missing::Unsupported));
    }
}
