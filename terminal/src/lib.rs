//! What gpupipe's commands share: text for a terminal, and how a command fails.

mod escape;
mod layout;
mod numbers;
mod output;

pub use escape::{harmless, harmless_lines};
pub use layout::{WIDTH, paragraph, table};
pub use numbers::{counted, grouped, quantity, rounded};
pub use output::{Failure, print};
