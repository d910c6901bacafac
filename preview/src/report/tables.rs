//! The tables of the text report, which stay short however big the input is.

use std::cmp::Reverse;

use gpupipe_terminal::{grouped, table};

use super::before_after::BeforeAfter;
use super::labels::Multiplier;
use super::series_counts::SeriesCount;

/// The usual limit on the rows of a table. `--json` has all rows.
pub(super) const MAX_ROWS: usize = 10;
/// The limit on the rows of a table of labels, and on the sentences about double counting.
pub(super) const MAX_BRIEF_ROWS: usize = 5;

/// Describes the change in a count: a percentage, `new` or `gone`. Empty if the count is unchanged.
pub(super) fn change(count: BeforeAfter<u64>) -> String {
    let BeforeAfter { before, after } = count;
    if before == after {
        return String::new();
    }
    if before == 0 {
        return "new".into();
    }
    if after == 0 {
        return "gone".into();
    }
    let percent = (after as f64 / before as f64 - 1.0) * 100.0;
    // Decimals keep a small change from reading as 0%, and a large cut from reading as -100%.
    if percent.abs() < 1.0 || percent < -99.0 {
        format!("{percent:+.2}%")
    } else {
        format!("{percent:+.0}%")
    }
}

/// A table row with a name, a count before and after, and the change.
pub(super) fn comparison_row(
    name: &str,
    count: BeforeAfter<u64>,
    format: impl Fn(u64) -> String,
) -> [String; 4] {
    [name.into(), format(count.before), format(count.after), change(count)]
}

/// Shows an empty name as `(none)`.
pub(super) fn or_none(name: &str) -> &str {
    if name.is_empty() { "(none)" } else { name }
}

/// A table of the first [`MAX_ROWS`] items, with a count of the rest. Empty if there are no items.
pub(super) fn truncated_table<T, const N: usize>(
    headings: [&str; N],
    items: &[T],
    row: impl Fn(&T) -> [String; N],
) -> String {
    if items.is_empty() {
        return String::new();
    }
    let mut text = table(headings, items.iter().take(MAX_ROWS).map(row));
    if items.len() > MAX_ROWS {
        text += &format!("  … and {} more\n", grouped((items.len() - MAX_ROWS) as u64));
    }
    text
}

/// A table of series counts, which are given largest first.
///
/// If there are too many, half of `max_rows` goes to the largest counts, and half to those that
/// change most, since changes are what a config is previewed for. A last row sums up the rest.
pub(super) fn series_count_table(heading: &str, counts: &[SeriesCount], max_rows: usize) -> String {
    let mut shown: Vec<usize> = (0..counts.len()).collect();
    let mut hidden = Vec::new();
    // A table that is just one row over the limit is shown in full, since the row that sums up the
    // rest would take as much room.
    if counts.len() > max_rows + 1 {
        shown[max_rows / 2..]
            .sort_by_key(|&index| Reverse(counts[index].before.abs_diff(counts[index].after)));
        hidden = shown.split_off(max_rows);
        shown.sort_unstable();
    }
    let mut rows = Vec::new();
    for index in shown {
        let SeriesCount { name, becomes, before, after } = &counts[index];
        let name = match becomes {
            Some(new_name) => format!("{} → {new_name}", or_none(name)),
            None => or_none(name).into(),
        };
        rows.push(comparison_row(&name, BeforeAfter { before: *before, after: *after }, grouped));
    }
    if !hidden.is_empty() {
        let rest = BeforeAfter {
            before: hidden.iter().map(|&index| counts[index].before).sum(),
            after: hidden.iter().map(|&index| counts[index].after).sum(),
        };
        let name = format!("… and {} more", grouped(hidden.len() as u64));
        rows.push(comparison_row(&name, rest, grouped));
    }
    table([heading, ">before", ">after", ">change"], rows)
}

/// A table of the labels that add most series.
pub(super) fn multiplier_table(heading: &str, multipliers: &[Multiplier]) -> String {
    let rows = multipliers.iter().take(MAX_BRIEF_ROWS).map(|multiplier| {
        [
            multiplier.labels.join(", "),
            grouped(multiplier.values as u64),
            grouped(multiplier.series),
            grouped(multiplier.adds),
        ]
    });
    table([heading, ">values", ">on series", ">series added"], rows)
}
