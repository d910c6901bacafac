//! The public API for custom components. It is separate from the engine's traits, so that those
//! traits stay free to change.

mod config;
mod processor;
mod receiver;

use std::process::ExitCode;

use config::Custom;
pub use processor::{Processor, Series};
pub use receiver::{Error, Page, Receiver};

use crate::components::ComponentTypes;
use crate::config::component_type;

/// The whole gpupipe program, with every built-in command and component, plus your own components.
///
/// A custom type hides a built-in type of the same name, so no later release can take the name away.
#[derive(Default)]
#[must_use]
pub struct Program(ComponentTypes);

impl Program {
    /// Creates the program with only the built-in components.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds the receiver `type = "<name>"`.
    pub fn receiver<R: Receiver>(mut self, name: &'static str) -> Self {
        self.0.receivers.push(component_type::<_, Custom<R>>(name));
        self
    }

    /// Adds the processor `type = "<name>"`.
    pub fn processor<P: Processor>(mut self, name: &'static str) -> Self {
        self.0.processors.push(component_type::<_, Custom<P>>(name));
        self
    }

    /// Runs the command in the process's arguments. Call this once, from `main`, outside any async runtime.
    pub fn run(self) -> ExitCode {
        self.0.install();
        crate::cli::main()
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
