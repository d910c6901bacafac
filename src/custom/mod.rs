//! The public API. It is kept apart from the engine's own traits, so that those stay free to change.

mod processor;
mod receiver;

use std::process::ExitCode;

pub use processor::{Processor, Series};
pub use receiver::{Page, Receiver};
use serde::Deserialize;

use crate::components::Table;
use crate::config::of;

/// Any error. Its text is shown to the operator, so it must hold no secret.
pub type Error = Box<dyn std::error::Error + Send + Sync>;

/// All of gpupipe, with every command and component, and those that are added here.
///
/// An added type hides a built-in one of the same name, so no later release can take the name away.
#[derive(Default)]
#[must_use]
pub struct Program(Table);

impl Program {
    /// gpupipe as it is shipped.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds the receiver `type = "<name>"`.
    pub fn receiver<R: Receiver>(mut self, name: &'static str) -> Self {
        self.0.receivers.push(of::<_, Custom<R>>(name));
        self
    }

    /// Adds the processor `type = "<name>"`.
    pub fn processor<P: Processor>(mut self, name: &'static str) -> Self {
        self.0.processors.push(of::<_, Custom<P>>(name));
        self
    }

    /// Does what the process's arguments say. Call it once, from `main`, outside any async runtime.
    pub fn run(self) -> ExitCode {
        self.0.install();
        crate::cli::main()
    }
}

/// The table of an added component.
#[derive(Deserialize)]
#[serde(transparent)]
struct Custom<T>(T);

/// Its keys are not known, so editors allow any.
impl<T> schemars::JsonSchema for Custom<T> {
    fn schema_name() -> std::borrow::Cow<'static, str> {
        "custom".into()
    }

    fn json_schema(_: &mut schemars::SchemaGenerator) -> schemars::Schema {
        schemars::json_schema!({ "type": "object" })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_page_and_a_series_can_be_made_without_a_pipeline() {
        let mut page = Page::default();
        page.counter("a_total", &[("x", "1"), ("y", "2")], 3.0);
        assert_eq!(page.value("a_total", &[("y", "2"), ("x", "1")]), Some(3.0));
        assert_eq!(page.value("a_total", &[("x", "1")]), None);
        let series = Series::new("a", &[("x", "1")]);
        assert_eq!([series.name(), series.label("x"), series.label("y")], ["a", "1", ""]);
    }
}
