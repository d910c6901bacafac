//! The form of a parser's check, and helpers for writing one.

/// The check of one parser, and inputs to start mutating from.
pub struct Parser {
    /// Runs the parser on any bytes, and panics if a property fails. Returns whether the parser
    /// accepted the bytes.
    pub check: fn(&[u8]) -> bool,
    /// Makes inputs that the parser accepts.
    pub seeds: fn() -> Vec<Vec<u8>>,
}

impl Parser {
    pub(crate) const fn new(check: fn(&[u8]) -> bool, seeds: fn() -> Vec<Vec<u8>>) -> Self {
        Self { check, seeds }
    }
}

/// Turns texts into seeds.
pub(crate) fn text_seeds(texts: &[&str]) -> Vec<Vec<u8>> {
    texts.iter().map(|&text| text.into()).collect()
}

/// Splits an input into its first line and the rest, for a check that needs two texts.
pub(crate) fn split_first_line(bytes: &[u8]) -> (String, String) {
    let text = String::from_utf8_lossy(bytes);
    let (first, rest) = text.split_once('\n').unwrap_or((&text, ""));
    (first.into(), rest.into())
}
