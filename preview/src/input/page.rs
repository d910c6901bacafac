//! Parses a saved file of Prometheus text or OpenMetrics into its pages.

use std::io::Read;
use std::rc::Rc;

use gpupipe_model::store::Store;
use gpupipe_model::{Batch, Timestamp};
use gpupipe_terminal::Failure;
use gpupipe_wire::text::{self, Format};

use super::open::{Input, MAX_BYTES, no_samples, unreadable};
use super::page_starts::{SkippedLine, find_page_starts};
use super::progress::Progress;

/// The placeholder time of a sample that has no timestamp, until its page is given a time.
pub(super) const UNTIMED: Timestamp = Timestamp(0);
/// How many skipped lines are reported of a long file that has no samples at all.
const EXAMPLE_LINES: usize = 3;

/// The samples of one scrape.
pub(super) struct Page {
    /// The name of the input that the page is in.
    pub input_name: Rc<str>,
    pub batch: Batch,
    /// The line number of each point of `batch`, in that input.
    pub line_numbers: Vec<usize>,
}

/// Reads the whole text of an input. Lines that end in a bare carriage return get a newline instead.
fn read_body(name: &str, text: impl Read) -> Result<Vec<u8>, Failure> {
    let mut body = Vec::new();
    text.take(MAX_BYTES + 1).read_to_end(&mut body).map_err(|cause| unreadable(name, cause))?;
    if body.len() as u64 > MAX_BYTES {
        return Err(unreadable(name, "it is over 1 GiB; give it in parts"));
    }
    if !body.contains(&b'\n') {
        for byte in body.iter_mut().filter(|byte| **byte == b'\r') {
            *byte = b'\n';
        }
    }
    Ok(body)
}

/// Reads the pages of one input, and reports the lines that are left out. An input with no samples
/// is an error.
pub(super) fn read(
    input: Input,
    store: &mut Store,
    progress: &Progress,
) -> Result<Vec<Page>, Failure> {
    let name = Rc::<str>::from(input.name);
    let mut body = read_body(&name, input.text)?;
    let mut pages = Vec::new();
    let mut skipped = Vec::new();
    let starts = find_page_starts(&mut body, &mut skipped);
    let ends = starts.iter().skip(1).map(|start| start.offset).chain([body.len()]);
    for (start, end) in starts.iter().zip(ends) {
        let page_text = &body[start.offset..end];
        // A saved page without `# EOF` may still be OpenMetrics that was cut short, so it is parsed
        // in a way that accepts both that format and Prometheus text.
        let format = input.format.unwrap_or_else(|| match Format::of("", page_text) {
            Format::Text => Format::Either,
            detected => detected,
        });
        let mut batch = Batch::default();
        let lines = text::read_saved(page_text, format, UNTIMED, &mut batch, store);
        for (line, cause) in lines.skipped {
            skipped.push(SkippedLine { number: start.lines_before + line, cause });
        }
        if !batch.is_empty() {
            let line_numbers = lines.kept.iter().map(|line| start.lines_before + line).collect();
            pages.push(Page { input_name: name.clone(), batch, line_numbers });
        }
    }

    skipped.sort();
    let is_other_format = pages.is_empty() && skipped.len() > 5 * EXAMPLE_LINES;
    let shown = if is_other_format { EXAMPLE_LINES } else { skipped.len() };
    for line in &skipped[..shown] {
        progress.skip_line(&name, line.number, &line.cause);
    }
    if is_other_format {
        let others = skipped.len() - shown;
        progress.note(format_args!("{name}: skipped its other {others} lines too"));
    }
    if pages.is_empty() {
        return Err(no_samples(&name));
    }
    Ok(pages)
}
