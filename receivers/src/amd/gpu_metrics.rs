//! Parses amdgpu's `gpu_metrics` file, a binary table whose layout depends on its version. A field
//! with all bits set has no reading.

use super::sysfs::Reading;
use crate::devices::{Missing, sum_counters};

const JOULES_PER_UNIT: f64 = 15.259e-6;
const LINKS: usize = 8;

/// The size of one version of the table, and the byte offsets that vary between versions.
#[derive(Clone, Copy)]
struct Format {
    size: usize,
    energy: usize,
    /// The offset of the XGMI totals, in the versions that have them.
    links: Option<usize>,
}

impl Format {
    /// The format of a table, or `None` if the version is unknown or the table is cut short.
    fn of(bytes: &[u8]) -> Option<Self> {
        let format = match bytes {
            [_, _, 1, 1, ..] => Self { size: 96, energy: 24, links: None },
            [_, _, 1, 2, ..] => Self { size: 104, energy: 24, links: None },
            [_, _, 1, 3, ..] => Self { size: 120, energy: 24, links: None },
            [_, _, 1, 4, ..] => Self { size: 288, energy: 24, links: Some(104) },
            [_, _, 1, 5, ..] => Self { size: 360, energy: 88, links: Some(176) },
            [_, _, 1, 6, ..] => Self { size: 1664, energy: 16, links: Some(128) },
            [_, _, 1, 7, ..] => Self { size: 2208, energy: 24, links: Some(136) },
            [_, _, 1, 8, ..] => Self { size: 3872, energy: 24, links: Some(136) },
            _ => return None,
        };
        let size_field = (format.size as u16).to_le_bytes();
        if bytes.len() < format.size || !bytes.starts_with(&size_field) {
            return None;
        }
        Some(format)
    }
}

/// The readings in a `gpu_metrics` table, in base units.
#[derive(Debug, PartialEq)]
pub(super) struct Table {
    pub edge_celsius: Reading,
    pub hotspot_celsius: Reading,
    pub memory_celsius: Reading,
    pub watts: Reading,
    pub busy: Reading,
    pub memory_busy: Reading,
    pub joules: Reading,
    /// The running total of bytes read over all XGMI links, which connect AMD's GPUs.
    pub bytes_read: Reading,
    pub bytes_written: Reading,
}

impl Table {
    /// Parses a table. If the table is cut short or of an unknown version, every reading is
    /// unsupported. That includes the APUs' formats, and version 1.9, which has no fixed offsets.
    pub(super) fn parse(bytes: Result<&[u8], Missing>) -> Self {
        let format = bytes.ok().and_then(Format::of);
        let number = |offset: Option<usize>, width: usize| {
            let bytes = bytes?;
            let (Some(_), Some(offset)) = (format, offset) else {
                return Err(Missing::Unsupported);
            };
            let field = bytes.get(offset..offset + width).ok_or(Missing::Unsupported)?;
            let value = field.iter().rev().fold(0, |value, &byte| value << 8 | u64::from(byte));
            if field.iter().all(|&byte| byte == 0xff) {
                Err(Missing::Unsupported)
            } else {
                Ok(value as f64)
            }
        };
        let energy = format.map(|format| format.energy);
        let links = format.and_then(|format| format.links);
        // The 16-bit fields are at other offsets in the newer tables, which have XGMI totals.
        let short = |old: usize, new: Option<usize>| {
            number(if links.is_some() { new } else { Some(old) }, 2)
        };
        let total = |skip: usize| {
            let each = (0..LINKS).map(|link| number(links.map(|at| at + 8 * (skip + link)), 8));
            sum_counters(each).map(|kib| kib * 1024.0)
        };
        Self {
            edge_celsius: short(4, None),
            hotspot_celsius: short(6, Some(4)),
            memory_celsius: short(8, Some(6)),
            watts: short(22, Some(10)),
            busy: short(16, Some(12)).map(|percent| percent / 100.0),
            memory_busy: short(18, Some(14)).map(|percent| percent / 100.0),
            joules: number(energy, 8).map(|units| units * JOULES_PER_UNIT),
            bytes_read: total(0),
            bytes_written: total(LINKS),
        }
    }
}

#[cfg(feature = "fuzzing")]
impl crate::Checks {
    /// Checks that no `gpu_metrics` reading comes from a field with all bits set, and that no
    /// reading depends on the bytes after the table.
    pub fn amd_table(bytes: &[u8]) -> bool {
        let table = Table::parse(Ok(bytes));
        let Table { edge_celsius, hotspot_celsius, memory_celsius, watts, busy, .. } = table;
        let shorts =
            [edge_celsius, hotspot_celsius, memory_celsius, watts, busy, table.memory_busy];
        assert!(shorts.iter().flatten().all(|value| (0.0..65_535.0).contains(value)));
        let totals = [table.joules, table.bytes_read, table.bytes_written];
        assert!(totals.iter().flatten().all(|total| total.is_finite() && *total >= 0.0));
        let is_known = table != Table::parse(Err(Missing::Unsupported));
        if is_known {
            let size = usize::from(u16::from_le_bytes([bytes[0], bytes[1]]));
            assert_eq!(Table::parse(Ok(&bytes[..size])), table);
        }
        is_known
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Makes up a table with XGMI totals, which none of the captured tables has.
    fn table(version: u8, size: u16, [energy, read, written]: [usize; 3]) -> Vec<u8> {
        let mut bytes = vec![0xff; size.into()];
        let mut put = |at: usize, value: &[u8]| bytes[at..at + value.len()].copy_from_slice(value);
        put(0, &size.to_le_bytes());
        put(2, &[1, version, 71, 0, 60, 0, 0xff, 0xff, 0xee, 2, 99, 0, 40, 0]);
        put(energy, &1_000_000u64.to_le_bytes());
        put(read + 8, &3u64.to_le_bytes());
        put(read + 56, &4u64.to_le_bytes());
        put(written, &5u64.to_le_bytes());
        bytes
    }

    #[test]
    fn each_version_has_its_own_offsets() {
        for (version, size, offsets) in [
            (4, 288, [24, 104, 168]),
            (5, 360, [88, 176, 240]),
            (6, 1664, [16, 128, 192]),
            (7, 2208, [24, 136, 200]),
            (8, 3872, [24, 136, 200]),
        ] {
            let expected = Table {
                edge_celsius: Err(Missing::Unsupported),
                hotspot_celsius: Ok(71.0),
                memory_celsius: Ok(60.0),
                watts: Ok(750.0),
                busy: Ok(0.99),
                memory_busy: Ok(0.4),
                joules: Ok(15.259),
                bytes_read: Ok(7168.0),
                bytes_written: Ok(5120.0),
            };
            assert_eq!(Table::parse(Ok(&table(version, size, offsets))), expected, "1.{version}");
        }
    }

    #[test]
    fn a_table_that_is_short_or_unknown_gives_nothing() {
        let whole = table(5, 360, [88, 176, 240]);
        let nothing = Table::parse(Err(Missing::Unsupported));
        for length in 0..whole.len() {
            assert_eq!(Table::parse(Ok(&whole[..length])), nothing);
        }
        assert_eq!(Table::parse(Ok(&table(9, 360, [88, 176, 240]))), nothing);
        assert_eq!(Table::parse(Ok(&table(4, 360, [88, 176, 240]))), nothing);
    }
}
