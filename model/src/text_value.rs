//! Config values that are written as text, such as selectors, durations and URLs.

use std::fmt;
use std::str::FromStr;

use serde::de::{self, Deserializer};

/// Implements `JsonSchema` for a type with a hand-written `Deserialize`. The schema may use
/// `$generator` to refer to the schemas of other types.
#[macro_export]
macro_rules! schema {
    ($type:ty, |$generator:pat_param| $schema:tt) => {
        impl schemars::JsonSchema for $type {
            fn inline_schema() -> bool {
                true
            }

            fn schema_name() -> std::borrow::Cow<'static, str> {
                stringify!($type).into()
            }

            fn json_schema($generator: &mut schemars::SchemaGenerator) -> schemars::Schema {
                schemars::json_schema!($schema)
            }
        }
    };
}

/// Deserializes a string through [`FromStr`], so that an error points at the value's line and column.
/// The error quotes `expected` if the value is not a string.
pub fn from_text<'de, D, T>(deserializer: D, expected: &'static str) -> Result<T, D::Error>
where
    D: Deserializer<'de>,
    T: FromStr<Err: fmt::Display>,
{
    struct Text<T>(&'static str, std::marker::PhantomData<T>);

    impl<T: FromStr<Err: fmt::Display>> de::Visitor<'_> for Text<T> {
        type Value = T;

        fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
            f.write_str(self.0)
        }

        fn visit_str<E: de::Error>(self, text: &str) -> Result<T, E> {
            text.parse().map_err(E::custom)
        }
    }

    deserializer.deserialize_str(Text(expected, std::marker::PhantomData))
}
