//! Reads a YAML file of targets, within a bound on what its aliases expand to.

use std::fmt;

use serde::de::{self, Deserialize, DeserializeSeed, MapAccess, SeqAccess, Visitor};
use serde_norway::Deserializer;

use super::group::Group;

/// How much larger than its text a file may become.
const MAX_GROWTH: usize = 16;

/// Like Prometheus, it reads the first document alone.
pub(super) fn groups(text: &str) -> Result<Option<Vec<Group>>, serde_norway::Error> {
    let first = || Deserializer::from_str(text).next();
    if let Some(document) = first().filter(|_| text.contains('*')) {
        Room(&mut (MAX_GROWTH * text.len()).max(1 << 20)).deserialize(document)?;
    }
    first().map_or(Ok(None), Option::deserialize)
}

/// Walks a document, keeping nothing, until its text has used up these bytes.
struct Room<'a>(&'a mut usize);

impl Room<'_> {
    fn take<E: de::Error>(self, bytes: usize) -> Result<(), E> {
        let left = self.0.checked_sub(bytes + size_of::<String>());
        *self.0 = left.ok_or_else(|| E::custom("its aliases make it too large"))?;
        Ok(())
    }
}

impl<'de> DeserializeSeed<'de> for Room<'_> {
    type Value = ();

    fn deserialize<D: de::Deserializer<'de>>(self, deserializer: D) -> Result<(), D::Error> {
        deserializer.deserialize_any(self)
    }
}

macro_rules! scalars {
    ($($visit:ident($($kind:ty)?)),*) => {
        $(fn $visit<E: de::Error>(self $(, _: $kind)?) -> Result<(), E> {
            self.take(0)
        })*
    };
}

impl<'de> Visitor<'de> for Room<'_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("lists, mappings and text")
    }

    scalars!(visit_unit(), visit_none(), visit_bool(bool), visit_f64(f64));
    scalars!(visit_i64(i64), visit_u64(u64), visit_i128(i128), visit_u128(u128));

    fn visit_str<E: de::Error>(self, text: &str) -> Result<(), E> {
        self.take(text.len())
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<(), A::Error> {
        while items.next_element_seed(Room(self.0))?.is_some() {}
        Ok(())
    }

    fn visit_map<A: MapAccess<'de>>(self, mut entries: A) -> Result<(), A::Error> {
        while entries.next_key_seed(Room(self.0))?.is_some() {
            entries.next_value_seed(Room(self.0))?;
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
