//! TOML values that remember their position in the config file.

use toml::Spanned;
use toml::de::DeValue;

/// A TOML value, with its position in the file.
pub(super) type Value<'a> = Spanned<DeValue<'a>>;

/// A list of component names, with the positions of the list and of each name.
pub(super) type Names = Spanned<Vec<Spanned<String>>>;
