//! Prometheus's ways of choosing series: its regular expressions and its selectors.

mod pattern;
mod re2;
mod selector;

pub use pattern::Pattern;
pub use selector::Selector;
