//! What the user is told on standard error while the input is read.

use std::cell::Cell;
use std::ffi::OsString;
use std::fmt::Display;
use std::io::{self, Read, Write};

use gpupipe_terminal::harmless;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

/// Inputs smaller than this get no progress bar, since they are read before anyone could see it.
const MIN_BYTES_FOR_BAR: u64 = 1 << 20;

/// The progress bar, and the notes that are printed above it.
pub(crate) struct Progress {
    bar: ProgressBar,
    skipped_lines: Cell<u64>,
}

/// The size of a regular file. `None` for a URL, a pipe or a missing file.
fn file_size(path: &OsString) -> Option<u64> {
    let metadata = std::fs::metadata(path).ok()?;
    metadata.is_file().then_some(metadata.len())
}

impl Progress {
    /// Makes a progress bar for reading `inputs`. The bar is drawn only on a terminal.
    pub(crate) fn new(inputs: &[OsString]) -> Self {
        let (bar, template) = match inputs.iter().map(file_size).sum::<Option<u64>>() {
            Some(..MIN_BYTES_FOR_BAR) => (ProgressBar::hidden(), ""),
            Some(total) => (ProgressBar::new(total), "{msg} {wide_bar} {bytes} of {total_bytes}"),
            None => (ProgressBar::no_length(), "{msg} {spinner} {bytes}"),
        };
        if let Ok(style) = ProgressStyle::with_template(template) {
            bar.set_style(style);
        }
        let bar = bar.with_message("reading").with_finish(ProgressFinish::AndClear);
        Self { bar, skipped_lines: Cell::new(0) }
    }

    /// Wraps a reader so that the bytes read from it advance the bar.
    pub(super) fn track<R: Read>(&self, reader: R) -> impl Read + use<R> {
        self.bar.wrap_read(reader)
    }

    /// Replaces the word beside the bar, to say what takes time once all input has been read.
    pub(crate) fn set_activity(&self, activity: &'static str) {
        self.bar.set_message(activity);
    }

    /// Prints one line above the bar.
    pub(crate) fn note(&self, text: impl Display) {
        let line = harmless(&text.to_string()) + "\n";
        // A closed standard error is ignored, since the result on standard output is still wanted.
        self.bar.suspend(|| io::stderr().write_all(line.as_bytes()).ok());
    }

    /// Reports and counts a line of the input `name` that is left out.
    pub(super) fn skip_line(&self, name: &str, line: usize, cause: impl Display) {
        self.skipped_lines.set(self.skipped_lines.get() + 1);
        self.note(format_args!("{name}: skipped line {line}: {cause}"));
    }

    /// How many lines have been reported as left out.
    pub(crate) fn skipped_lines(&self) -> u64 {
        self.skipped_lines.get()
    }
}
