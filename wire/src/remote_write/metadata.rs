//! A family's type, help and unit.

use gpupipe_model::FamilyType;

use crate::DecodeError;
use crate::proto::{Fields, Put};

const MAX_TEXT_BYTES: usize = 2048;
/// By their number, in both versions.
const TYPES: [FamilyType; 8] = {
    use FamilyType::*;
    [Unknown, Counter, Gauge, Histogram, GaugeHistogram, Summary, Info, StateSet]
};

pub(super) fn family_type(number: u64) -> FamilyType {
    usize::try_from(number).ok().and_then(|at| TYPES.get(at)).copied().unwrap_or_default()
}

/// The texts are not known to be UTF-8, since checking that for every series would cost.
#[derive(Clone, Copy, Default)]
pub(super) struct Metadata<'a> {
    pub family: FamilyType,
    pub help: &'a [u8],
    pub unit: &'a [u8],
}

impl<'a> Metadata<'a> {
    /// With texts that are short enough to be repeated for every point.
    pub(super) fn new(family: FamilyType, help: &'a str, unit: &'a str) -> Self {
        let clip = |text: &'a str| &text.as_bytes()[..text.floor_char_boundary(MAX_TEXT_BYTES)];
        Self { family, help: clip(help), unit: clip(unit) }
    }

    /// Reads 1.0's message. Returns the family's name too.
    pub(super) fn read(bytes: &'a [u8]) -> Result<(&'a [u8], Self), DecodeError> {
        let (mut name, mut own, mut fields) = (&[][..], Self::default(), Fields(bytes));
        while let Some((number, field)) = fields.next()? {
            match number {
                1 => own.family = family_type(field.varint()?),
                2 => name = field.bytes()?,
                4 => own.help = field.bytes()?,
                5 => own.unit = field.bytes()?,
                _ => {}
            }
        }
        Ok((name, own))
    }

    /// Whether it says nothing.
    pub(super) fn is_empty(&self) -> bool {
        self.family == FamilyType::Unknown && self.help.is_empty() && self.unit.is_empty()
    }

    /// The number of its type.
    pub(super) fn type_number(&self) -> u64 {
        TYPES.iter().position(|&own| own == self.family).unwrap_or_default() as u64
    }

    /// Writes 1.0's message, for the family of the samples called `name`.
    pub(super) fn put(&self, out: &mut Vec<u8>, name: &[u8]) {
        use FamilyType::{GaugeHistogram, Histogram, Summary};
        let has_lines = matches!(self.family, Histogram | GaugeHistogram | Summary);
        let mut suffixes = self.family.suffixes().iter().rev().filter(|_| has_lines);
        let name = suffixes.find_map(|own| name.strip_suffix(own.as_bytes())).unwrap_or(name);
        out.put_nonzero(1, self.type_number());
        for (number, text) in [(2, name), (4, self.help), (5, self.unit)] {
            if !text.is_empty() {
                out.put_bytes(number, text);
            }
        }
    }

    /// Whether it describes the samples called `name`. A `_created` line comes with its family's
    /// metadata, but holds a time.
    pub(super) fn fits(&self, name: &str) -> bool {
        use FamilyType::{Counter, Histogram, Summary};
        self.family.suffixes().iter().any(|suffix| name.ends_with(suffix))
            && !(matches!(self.family, Counter | Histogram | Summary) && name.ends_with("_created"))
    }
}
