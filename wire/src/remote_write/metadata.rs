//! A metric family's type, help and unit, as remote write carries them.

use gpupipe_model::FamilyType;

use crate::DecodeError;
use crate::proto::{Fields, Put};

/// The length to which a help text or unit is cut.
const MAX_TEXT_BYTES: usize = 2048;
/// The family types, indexed by their protobuf enum number. Both versions number them alike.
const TYPES: [FamilyType; 8] = {
    use FamilyType::*;
    [Unknown, Counter, Gauge, Histogram, GaugeHistogram, Summary, Info, StateSet]
};

/// The family type with this protobuf enum number. An unknown number is `Unknown`.
pub(super) fn family_type(number: u64) -> FamilyType {
    usize::try_from(number).ok().and_then(|at| TYPES.get(at)).copied().unwrap_or_default()
}

/// A family's type, help and unit. The texts are bytes, because checking UTF-8 for every series
/// would be slow.
#[derive(Clone, Copy, Default)]
pub(super) struct Metadata<'a> {
    pub family: FamilyType,
    pub help: &'a [u8],
    pub unit: &'a [u8],
}

impl<'a> Metadata<'a> {
    /// Makes metadata whose texts are cut short enough to be repeated for every point.
    pub(super) fn new(family: FamilyType, help: &'a str, unit: &'a str) -> Self {
        let clip = |text: &'a str| &text.as_bytes()[..text.floor_char_boundary(MAX_TEXT_BYTES)];
        Self { family, help: clip(help), unit: clip(unit) }
    }

    /// Reads a 1.0 `Metadata` message. Returns the family's name and its metadata.
    pub(super) fn read(bytes: &'a [u8]) -> Result<(&'a [u8], Self), DecodeError> {
        let mut name = &[][..];
        let mut metadata = Self::default();
        let mut fields = Fields(bytes);
        while let Some((number, field)) = fields.next()? {
            match number {
                1 => metadata.family = family_type(field.varint()?),
                2 => name = field.bytes()?,
                4 => metadata.help = field.bytes()?,
                5 => metadata.unit = field.bytes()?,
                _ => {}
            }
        }
        Ok((name, metadata))
    }

    /// Whether the type, help and unit are all unset.
    pub(super) fn is_empty(&self) -> bool {
        self.family == FamilyType::Unknown && self.help.is_empty() && self.unit.is_empty()
    }

    /// The protobuf enum number of the family's type.
    pub(super) fn type_number(&self) -> u64 {
        TYPES.iter().position(|&family| family == self.family).unwrap_or_default() as u64
    }

    /// Writes a 1.0 `Metadata` message for the family that the samples called `name` belong to.
    pub(super) fn put(&self, out: &mut Vec<u8>, name: &[u8]) {
        use FamilyType::{GaugeHistogram, Histogram, Summary};
        let has_lines = matches!(self.family, Histogram | GaugeHistogram | Summary);
        let mut suffixes = self.family.suffixes().iter().rev().filter(|_| has_lines);
        let name = suffixes.find_map(|suffix| name.strip_suffix(suffix.as_bytes())).unwrap_or(name);
        out.put_nonzero(1, self.type_number());
        for (number, text) in [(2, name), (4, self.help), (5, self.unit)] {
            if !text.is_empty() {
                out.put_bytes(number, text);
            }
        }
    }

    /// Whether this metadata describes the samples called `name`. A `_created` sample is sent with
    /// its family's metadata, but holds a time, so it does not fit.
    pub(super) fn fits(&self, name: &str) -> bool {
        use FamilyType::{Counter, Histogram, Summary};
        self.family.suffixes().iter().any(|suffix| name.ends_with(suffix))
            && !(matches!(self.family, Counter | Histogram | Summary) && name.ends_with("_created"))
    }
}
