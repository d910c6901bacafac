//! Reads a YAML file of targets, within a bound on what its aliases expand to.
//!
//! `serde_norway` has no limit on the bytes that aliases copy, so a small file could fill the
//! memory. `serde-saphyr` has such limits, but `relabel` reads its rules with `serde_norway` and
//! builds its error messages from that crate's. Using `serde-saphyr` here alone would put two YAML
//! parsers in the binary, and two dialects of YAML in one config. Switch both files together or
//! neither.

use std::fmt;

use serde::de::{self, Deserialize, DeserializeSeed, MapAccess, SeqAccess, Visitor};
use serde_norway::Deserializer;

use super::group::Group;

/// How many times larger than its text a YAML file may become when its aliases are expanded.
const MAX_GROWTH: usize = 16;

/// Parses a file's target groups. Like Prometheus, it reads only the first YAML document.
pub(super) fn groups(text: &str) -> Result<Option<Vec<Group>>, serde_norway::Error> {
    let first_document = || Deserializer::from_str(text).next();
    let may_have_aliases = text.contains('*');
    if may_have_aliases && let Some(document) = first_document() {
        let mut bytes_left = (MAX_GROWTH * text.len()).max(1 << 20);
        SizeLimit(&mut bytes_left).deserialize(document)?;
    }
    first_document().map_or(Ok(None), Option::deserialize)
}

/// A serde visitor that walks a document and keeps nothing. It fails once the document's scalars,
/// with aliases expanded, take more than the given number of bytes.
struct SizeLimit<'a>(&'a mut usize);

impl SizeLimit<'_> {
    /// Deducts the memory of one scalar that has `bytes` of text.
    fn charge<E: de::Error>(self, bytes: usize) -> Result<(), E> {
        let left = self.0.checked_sub(bytes + size_of::<String>());
        *self.0 = left.ok_or_else(|| E::custom("its aliases make it too large"))?;
        Ok(())
    }
}

impl<'de> DeserializeSeed<'de> for SizeLimit<'_> {
    type Value = ();

    fn deserialize<D: de::Deserializer<'de>>(self, deserializer: D) -> Result<(), D::Error> {
        deserializer.deserialize_any(self)
    }
}

/// Defines the visitor's methods for scalars that are not text, which all have the same cost.
macro_rules! scalars {
    ($($visit:ident($($kind:ty)?)),*) => {
        $(fn $visit<E: de::Error>(self $(, _: $kind)?) -> Result<(), E> {
            self.charge(0)
        })*
    };
}

impl<'de> Visitor<'de> for SizeLimit<'_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("lists, mappings and text")
    }

    scalars!(visit_unit(), visit_none(), visit_bool(bool), visit_f64(f64));
    scalars!(visit_i64(i64), visit_u64(u64), visit_i128(i128), visit_u128(u128));

    fn visit_str<E: de::Error>(self, text: &str) -> Result<(), E> {
        self.charge(text.len())
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<(), A::Error> {
        while items.next_element_seed(SizeLimit(self.0))?.is_some() {}
        Ok(())
    }

    fn visit_map<A: MapAccess<'de>>(self, mut entries: A) -> Result<(), A::Error> {
        while entries.next_key_seed(SizeLimit(self.0))?.is_some() {
            entries.next_value_seed(SizeLimit(self.0))?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn aliases_work_within_a_bound_and_later_documents_are_ignored() {
        let file = |size: usize| {
            let first = format!("- {{targets: [&a {}], labels: {{n: 1}}}}\n", "h".repeat(size));
            first + &"- targets: [*a]\n".repeat(999) + "---\n"
        };
        assert_eq!(groups(&file(20)).unwrap().unwrap().len(), 1000);
        assert!(groups(&file(40_000)).is_err_and(|error| error.to_string().contains("aliases")));
        assert!(groups("").unwrap().is_none());
    }
}
