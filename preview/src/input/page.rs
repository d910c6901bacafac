//! Pages of text as people save them: with a command or HTTP headers on top, or several in a file.

use std::io::Read;
use std::rc::Rc;

use gpupipe_model::store::Store;
use gpupipe_model::{Batch, Timestamp};
use gpupipe_terminal::Failure;
use gpupipe_wire::text::{self, Format};

use super::open::{Input, MAX_BYTES, Progress, no_samples, unreadable};
use super::survey::survey;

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
