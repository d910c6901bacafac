//! Tests of the `budget` processor, and the helpers that they share.

mod folding;
mod limits;
mod recovery;
mod reloads;
mod streams;
mod timing;

/// Sorts output lines, and writes the overflow label of each fold as `*`.
fn short(lines: Vec<String>) -> Vec<String> {
    let mut lines: Vec<_> =
        lines.iter().map(|line| line.replace(" otel_metric_overflow=true", "*")).collect();
    lines.sort();
    lines
}
