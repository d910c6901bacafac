//! Pages of text as people save them: with a command or HTTP headers on top, or several in a file.

use std::io::Read;
use std::rc::Rc;

use gpupipe_pipeline::model::{Batch, Timestamp};
use gpupipe_pipeline::store::Store;
use gpupipe_wire::text::{self, Format};

use super::open::{Input, MAX_BYTES, Progress, no_samples, unreadable};
use crate::Failure;

/// The time of a sample that has none of its own, until its page is given one.
pub(super) const UNTIMED: Timestamp = Timestamp(0);
/// Of a file that is no page at all, a few lines say enough.
const EXAMPLES: usize = 3;

pub(super) struct Page {
    /// Its file.
    pub name: Rc<str>,
    pub batch: Batch,
    /// Each point's line in that file.
    pub lines: Vec<usize>,
}

fn is_command(line: &[u8]) -> bool {
    let line = String::from_utf8_lossy(line);
    let mut words = line.split_whitespace();
    let is_program = |word: &str| ["curl", "curl.exe", "wget", "kubectl"].contains(&word);
    // A metric may be called `curl`, and a label's value may mention it.
    !line.starts_with('#')
        && !line.contains("=\"")
        && words.any(is_program)
        && words.next().is_some_and(|next| next.parse::<f64>().is_err())
}

/// Finds where each page begins, as an offset and the number of lines before it. Blanks what is
/// around the pages, since a header such as `Age: 0` would pass for a sample.
fn survey(body: &mut [u8], skipped: &mut Vec<(usize, String)>) -> Vec<(usize, usize)> {
    let (mut starts, mut offset) = (vec![(0, 0)], 0);
    let (mut in_headers, mut has_samples) = (false, false);
    // The page's first `# HELP` or `# TYPE`, and whether another has followed its samples.
    let mut opening: Option<(Vec<u8>, bool)> = None;
    for (before, whole) in body.split_inclusive_mut(|&byte| byte == b'\n').enumerate() {
        let (line, range) = (whole.trim_ascii(), offset..offset + whole.len());
        offset = range.end;
        let is_header = |word: &[u8]| word.ends_with(b":");
        in_headers = line.starts_with(b"HTTP/")
            || in_headers && line.split(|&byte| byte == b' ').next().is_some_and(is_header);
        if in_headers || !has_samples && is_command(line) {
            let what = if in_headers { "an HTTP header" } else { "a shell command" };
            skipped.push((before + 1, format!("it is {what}")));
            whole.iter_mut().filter(|byte| **byte != b'\n').for_each(|byte| *byte = b' ');
        } else if line == b"# EOF" {
            starts.push((range.end, before + 1));
            (opening, has_samples) = (None, false);
        } else if line.starts_with(b"# HELP ") || line.starts_with(b"# TYPE ") {
            let (first, has_moved_on) = opening.get_or_insert_with(|| (line.into(), false));
            let family = |line: &'_ [u8]| line.split(|&byte| byte == b' ').nth(2).map(Vec::from);
            if *has_moved_on && first == line {
                starts.push((range.start, before));
                (*has_moved_on, has_samples) = (false, false);
            }
            *has_moved_on |= has_samples && family(first) != family(line);
        } else {
            has_samples |= opening.is_some() && !line.is_empty() && line[0] != b'#';
        }
    }
    starts
}

/// The pages of one input, of which there is at least one.
pub(super) fn read(
    Input { name, text, format, .. }: Input,
    store: &mut Store,
    progress: &Progress,
) -> Result<Vec<Page>, Failure> {
    let mut body = Vec::new();
    text.take(MAX_BYTES + 1).read_to_end(&mut body).map_err(|cause| unreadable(&name, cause))?;
    if body.len() as u64 > MAX_BYTES {
        return Err(unreadable(&name, "it is over 1 GiB; give it in parts"));
    }
    if !body.contains(&b'\n') {
        body.iter_mut().filter(|byte| **byte == b'\r').for_each(|byte| *byte = b'\n');
    }
    let (name, mut pages, mut skipped) = (Rc::<str>::from(name), Vec::new(), Vec::new());
    let starts = survey(&mut body, &mut skipped);
    let ends = starts.iter().skip(1).map(|&(offset, _)| offset).chain([body.len()]);
    for (&(start, before), end) in starts.iter().zip(ends) {
        let (own, mut batch) = (&body[start..end], Batch::default());
        let format = format.unwrap_or_else(|| match Format::of("", own) {
            Format::Text => Format::Either,
            finished => finished,
        });
        let lines = text::read_saved(own, format, UNTIMED, &mut batch, store);
        skipped.extend(lines.skipped.into_iter().map(|(line, cause)| (before + line, cause)));
        if !batch.is_empty() {
            let lines = lines.kept.into_iter().map(|line| before + line).collect();
            pages.push(Page { name: name.clone(), batch, lines });
        }
    }
    skipped.sort();
    let shown =
        if pages.is_empty() && skipped.len() > 5 * EXAMPLES { EXAMPLES } else { usize::MAX };
    skipped.iter().take(shown).for_each(|(line, cause)| progress.skip(&name, *line, cause));
    if shown < skipped.len() {
        progress
            .note(format_args!("{name}: skipped its other {} lines too", skipped.len() - shown));
    }
    if pages.is_empty() { Err(no_samples(&name)) } else { Ok(pages) }
}
