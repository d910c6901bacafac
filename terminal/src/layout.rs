//! Lays out paragraphs and tables within a fixed width.
//!
//! Widths are in terminal columns: a CJK character takes two, and a combining accent takes none.

use textwrap::core::display_width;
use textwrap::{WordSeparator, WordSplitter, WrapAlgorithm};
use unicode_width::UnicodeWidthChar;

use crate::escape::harmless;

/// Tables and paragraphs keep within this many columns.
pub const WIDTH: usize = 100;

/// What comes before each cell of a table.
const CELL_GAP: &str = "  ";

/// Takes as many of `chars` as fit in `max_width` columns.
fn take_columns(chars: impl Iterator<Item = char>, max_width: usize) -> Vec<char> {
    let mut taken = Vec::new();
    let mut width = 0;
    for c in chars {
        width += c.width().unwrap_or(0);
        if width > max_width {
            break;
        }
        taken.push(c);
    }
    taken
}

/// Shortens a text to `max_width` columns. The middle is replaced with an ellipsis, since long names
/// tend to differ at their ends.
fn elide_middle(text: &str, max_width: usize) -> String {
    if display_width(text) <= max_width {
        return text.into();
    }
    let head = take_columns(text.chars(), max_width / 2);
    let reversed_tail = take_columns(text.chars().rev(), (max_width - 1) / 2);
    head.into_iter().chain(['…']).chain(reversed_tail.into_iter().rev()).collect()
}

/// Wraps `text` after `prefix`, and indents the later lines as far as the prefix is wide. Control
/// characters are escaped, and a word that is longer than a line is shortened.
pub fn paragraph(prefix: &str, text: &str) -> String {
    let indent = display_width(prefix);
    let line_width = WIDTH - indent;
    let text = harmless(text);
    let words: Vec<_> = text.split(' ').map(|word| elide_middle(word, line_width)).collect();
    // Lines break only at spaces, so that flags and names with hyphens stay whole.
    let options = textwrap::Options::new(line_width)
        .word_separator(WordSeparator::AsciiSpace)
        .word_splitter(WordSplitter::NoHyphenation)
        .wrap_algorithm(WrapAlgorithm::FirstFit);
    let line_break = format!("\n{:indent$}", "");
    format!("{prefix}{}\n", textwrap::wrap(&words.join(" "), options).join(&line_break))
}

/// Chooses the width of each column. While the table is too wide, its widest column is narrowed.
fn column_widths<const N: usize>(rows: &[[String; N]]) -> [usize; N] {
    let mut widths = [1; N];
    for row in rows {
        for (width, cell) in widths.iter_mut().zip(row) {
            *width = display_width(cell).clamp(*width, WIDTH);
        }
    }
    while widths.iter().sum::<usize>() + N * CELL_GAP.len() > WIDTH
        && let Some(widest) = widths.iter_mut().max()
    {
        *widest -= 1;
    }
    widths
}

/// Lays out an indented table. A heading that begins with `>` aligns its column to the right.
/// Control characters are escaped, and cells that do not fit are shortened.
pub fn table<const N: usize>(
    headings: [&str; N],
    rows: impl IntoIterator<Item = [String; N]>,
) -> String {
    let mut all_rows = vec![headings.map(|heading| heading.trim_start_matches('>').to_owned())];
    all_rows.extend(rows);
    for cell in all_rows.iter_mut().flatten() {
        *cell = harmless(cell);
    }
    let widths = column_widths(&all_rows);
    let mut out = String::new();
    for row in &all_rows {
        let mut line = String::new();
        for column in 0..N {
            let cell = elide_middle(&row[column], widths[column]);
            let padding = " ".repeat(widths[column].saturating_sub(display_width(&cell)));
            if headings[column].starts_with('>') {
                line += &format!("{CELL_GAP}{padding}{cell}");
            } else {
                line += &format!("{CELL_GAP}{cell}{padding}");
            }
        }
        out += line.trim_end();
        out.push('\n');
    }
    out
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_table_fits_whatever_is_in_it() {
        let text = table(["a", ">b"], [["宽".repeat(90) + "end", "\x1b[2J".into()]]);
        assert!(text.lines().all(|line| display_width(line) <= WIDTH), "{text}");
        assert!(text.contains("end") && text.contains("\\u001b[2J"), "{text}");
    }

    #[test]
    fn columns_line_up_after_wide_narrow_and_combining_characters() {
        let names = ["宽宽", "ｱｲ", "e\u{301}", "⌚"];
        let text = table(["name", ">n"], names.map(|name| [name.into(), "1".into()]));
        assert_eq!(text, "  name  n\n  宽宽  1\n  ｱｲ    1\n  e\u{301}     1\n  ⌚    1\n");
    }

    #[test]
    fn a_paragraph_breaks_only_at_spaces_and_shortens_a_word_that_fills_a_line() {
        let filler = "a".repeat(90);
        let text = paragraph("> ", &format!("{filler} --max-series {}", "b".repeat(200)));
        let shortened = format!("{}…{}", "b".repeat(49), "b".repeat(48));
        assert_eq!(text, format!("> {filler}\n  --max-series\n  {shortened}\n"));
        assert_eq!(paragraph("> ", ""), "> \n");
    }
}
