//! The tables of the report for a person, which stay short however big the input is.

use std::cmp::Reverse;

use gpupipe_terminal::{grouped, table};

use super::Pair;
use super::labels::Multiplier;
use super::shares::Share;

/// The most rows of a table. `--json` has them all.
pub(super) const ROWS: usize = 10;

pub(super) fn change(Pair { before, after }: Pair<u64>) -> String {
    let percent = (after as f64 / before as f64 - 1.0) * 100.0;
    match (before, after) {
        _ if before == after => String::new(),
        (0, _) => "new".into(),
        (_, 0) => "gone".into(),
        _ if percent.abs() < 1.0 || percent < -99.0 => format!("{percent:+.2}%"),
        _ => format!("{percent:+.0}%"),
    }
}

pub(super) fn compare(name: &str, pair: Pair<u64>, show: impl Fn(u64) -> String) -> [String; 4] {
    [name.into(), show(pair.before), show(pair.after), change(pair)]
}

pub(super) fn or_none(name: &str) -> &str {
    if name.is_empty() { "(none)" } else { name }
}

/// A table of the first few `items`.
pub(super) fn some<T, const N: usize>(
    headings: [&str; N],
    items: &[T],
    row: impl Fn(&T) -> [String; N],
) -> String {
    match items.len() {
        0 => String::new(),
        1..=ROWS => table(headings, items.iter().map(row)),
        all => {
            table(headings, items[..ROWS].iter().map(row))
                + &format!("  … and {} more\n", grouped((all - ROWS) as u64))
        }
    }
}

pub(super) fn shares(heading: &str, shares: &[Share], most: usize) -> String {
    let mut order: Vec<_> = (0..shares.len()).collect();
    // The largest, and then those that change most, which are what a config is tried for.
    let small = order.get_mut(most / 2..).unwrap_or_default();
    small.sort_by_key(|&at| Reverse(shares[at].before.abs_diff(shares[at].after)));
    let (shown, rest) =
        order.split_at_mut(if shares.len() > most + 1 { most } else { shares.len() });
    shown.sort_unstable();
    let row = |own: &Share| {
        let name =
            own.becomes.iter().fold(or_none(&own.name).to_owned(), |old, new| old + " → " + new);
        compare(&name, Pair { before: own.before, after: own.after }, grouped)
    };
    let sum = |read: fn(&Share) -> u64| rest.iter().map(|&at| read(&shares[at])).sum();
    let others = Pair { before: sum(|own| own.before), after: sum(|own| own.after) };
    let others = (!rest.is_empty())
        .then(|| compare(&format!("… and {} more", grouped(rest.len() as u64)), others, grouped));
    table(
        [heading, ">before", ">after", ">change"],
        shown.iter().map(|&at| row(&shares[at])).chain(others),
    )
}

pub(super) fn multipliers(heading: &str, all: &[Multiplier]) -> String {
    let row = |own: &Multiplier| {
        [own.labels.join(", "), grouped(own.values as u64), grouped(own.series), grouped(own.adds)]
    };
    table([heading, ">values", ">on series", ">series added"], all.iter().take(ROWS / 2).map(row))
}
