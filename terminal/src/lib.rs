//! Text for people: numbers that can be read at a glance, tables, and nothing that could steer a
//! terminal.

use std::io::{ErrorKind, Write};

/// Why a command ends with an error. The text is ready to print.
pub enum Failure {
    /// Bad usage or a bad config. The exit status is 2.
    Usage(String),
    /// A failure while the command ran. The exit status is 1.
    Runtime(String),
    /// The command has already reported the failure, and exits with this status.
    Status(u8),
}

/// Tables and paragraphs keep within this many columns.
pub const WIDTH: usize = 100;

/// Whether `c` moves the cursor, or turns the text around it.
fn steers(c: char) -> bool {
    c.is_control() || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// One line of `text`, with control characters written as JSON writes them.
pub fn harmless(text: &str) -> String {
    let mut out = String::with_capacity(text.len());
    for c in text.chars() {
        if steers(c) { out.push_str(&format!("\\u{:04x}", u32::from(c))) } else { out.push(c) }
    }
    out
}

/// As [`harmless`], keeping the lines apart.
pub fn harmless_lines(text: &str) -> String {
    text.split('\n').map(harmless).collect::<Vec<_>>().join("\n")
}

/// Writes a result. A reader that has seen enough is no error.
pub fn print(text: &str) -> Result<(), Failure> {
    let mut out = std::io::stdout().lock();
    match out.write_all(text.as_bytes()).and_then(|()| out.flush()) {
        Err(error) if error.kind() != ErrorKind::BrokenPipe => {
            Err(Failure::Runtime(format!("error: cannot write the result: {error}")))
        }
        _ => Ok(()),
    }
}

/// `4,250`
pub fn grouped(number: u64) -> String {
    indicatif::HumanCount(number).to_string()
}

/// `1 page`, `2 pages`, `3 series`
pub fn counted(number: u64, noun: &str) -> String {
    let plural = if number == 1 || noun.ends_with("series") { "" } else { "s" };
    format!("{} {noun}{plural}", grouped(number))
}

/// About four digits of `value`, and all of a whole part that is not huge.
pub fn rounded(value: f64) -> String {
    let (size, sign) = (value.abs(), if value < 0.0 { "-" } else { "" });
    if size != 0.0 && !(1e-3..1e15).contains(&size) {
        return format!("{value:.3e}");
    } else if size >= 999.95 {
        return format!("{sign}{}", grouped(size.round() as u64));
    }
    let decimals = if size >= 100.0 { 1 } else { 2 + usize::from(size < 10.0) };
    format!("{value:.decimals$}").trim_end_matches('0').trim_end_matches('.').into()
}

/// `value`, in a unit of the catalogue.
pub fn quantity(value: f64, unit: &str) -> String {
    let scaled = |step: f64, units: &[&str]| {
        let power = (value.abs().max(1.0).log(step) as usize).min(units.len() - 1);
        format!("{} {}", rounded(value / step.powi(power as i32)), units[power])
    };
    match unit {
        "watts" => format!("{} W", rounded(value)),
        "seconds" => format!("{} s", rounded(value)),
        "joules" => scaled(1e3, &["J", "kJ", "MJ", "GJ", "TJ"]),
        "bytes" => scaled(1024.0, &["B", "KiB", "MiB", "GiB", "TiB"]),
        "bytes_per_second" => scaled(1e3, &["B/s", "kB/s", "MB/s", "GB/s", "TB/s"]),
        _ => rounded(value),
    }
}

/// Counts two columns for the scripts and symbols that may take two.
fn columns(c: char) -> usize {
    1 + usize::from(matches!(c, '\u{1100}'..='\u{115f}' | '\u{2e80}'..))
}

fn width(text: &str) -> usize {
    text.chars().map(columns).sum()
}

/// Takes the middle out of a long text, since names differ at either end.
fn shortened(text: &str, most: usize) -> String {
    if width(text) <= most {
        return text.into();
    }
    let fitting = |mut room: usize| {
        move |c: &char| room.checked_sub(columns(*c)).inspect(|left| room = *left).is_some()
    };
    let tail: Vec<_> = text.chars().rev().take_while(fitting((most - 1) / 2)).collect();
    text.chars().take_while(fitting(most / 2)).chain(['…']).chain(tail.into_iter().rev()).collect()
}

/// `text` after `first`, with later lines indented as far.
pub fn paragraph(first: &str, text: &str) -> String {
    let (mut out, indent) = (first.to_owned(), width(first));
    let mut column = indent;
    for word in harmless(text).split(' ').map(|word| shortened(word, WIDTH - indent)) {
        if column > indent && column + 1 + width(&word) > WIDTH {
            out += &format!("\n{:indent$}", "");
            column = indent;
        } else if column > indent {
            out.push(' ');
            column += 1;
        }
        out += &word;
        column += width(&word);
    }
    out + "\n"
}

/// An indented table. The column of a heading that begins with `>` is aligned to the right.
pub fn table<const N: usize>(
    headings: [&str; N],
    rows: impl IntoIterator<Item = [String; N]>,
) -> String {
    let head = headings.map(|heading| heading.trim_start_matches('>').to_owned());
    let rows = rows.into_iter().map(|row| row.map(|cell| harmless(&cell)));
    let rows: Vec<_> = [head].into_iter().chain(rows).collect();
    let widest = |column: usize| rows.iter().map(|row| width(&row[column])).max().unwrap_or(0);
    let mut widths: [usize; N] = std::array::from_fn(|column| widest(column).clamp(1, WIDTH));
    while widths.iter().sum::<usize>() + 2 * N > WIDTH {
        widths.iter_mut().max().into_iter().for_each(|width| *width -= 1);
    }
    let mut out = String::new();
    for row in &rows {
        let mut line = String::new();
        for ((cell, most), heading) in row.iter().zip(widths).zip(headings) {
            let cell = shortened(cell, most);
            let gap = " ".repeat(most - width(&cell));
            line.extend(if heading.starts_with('>') {
                ["  ", &gap, &cell]
            } else {
                ["  ", &cell, &gap]
            });
        }
        out.extend([line.trim_end(), "\n"]);
    }
    out
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn quantities_are_short() {
        for (value, unit, text) in [
            (4250.0, "watts", "4,250 W"),
            (112.252, "watts", "112.3 W"),
            (100.0, "", "100"),
            (0.0, "bytes", "0 B"),
            (1.5 * 1024.0 * 1024.0, "bytes", "1.5 MiB"),
            (-2.5e6, "joules", "-2.5 MJ"),
            (1e300, "", "1.000e300"),
        ] {
            assert_eq!(quantity(value, unit), text);
        }
    }

    #[test]
    fn a_table_fits_whatever_is_in_it() {
        let text = table(["a", ">b"], [["宽".repeat(90) + "end", "\x1b[2J".into()]]);
        assert!(text.lines().all(|line| width(line) <= WIDTH), "{text}");
        assert!(text.contains("end") && text.contains("\\u001b[2J"), "{text}");
    }
}
