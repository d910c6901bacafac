//! A file, a URL or standard input as UTF-8, and what the user is told while it is read.

use std::cell::Cell;
use std::ffi::{OsStr, OsString};
use std::fmt::Display;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Cursor, Read, Write};
use std::time::Duration;

use encoding_rs_io::DecodeReaderBytesBuilder;
use flate2::read::MultiGzDecoder;
use gpupipe_net::http::Url;
use gpupipe_receivers::scrape::fetch_once;
use gpupipe_wire::text::Format;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use gpupipe_terminal::Failure;
use gpupipe_terminal::harmless;

const TIMEOUT: Duration = Duration::from_secs(30);
const GZIP: [u8; 2] = [0x1f, 0x8b];
/// How much is searched for OTLP's first key. A recording may begin in the middle of a long line.
const SNIFFED: u64 = 4 << 20;
/// The most that is held of one page or one request, which is far more than any exporter gives.
pub(super) const MAX_BYTES: u64 = 1 << 30;
/// Less than this is done before a bar could be read.
const LONG_INPUT: u64 = 1 << 20;

/// The progress bar, and the notes that go above it. Both are on standard error.
pub(crate) struct Progress {
    bar: ProgressBar,
    skipped: Cell<u64>,
}

impl Progress {
    /// The bar shows only on a terminal.
    pub(crate) fn new(inputs: &[OsString]) -> Self {
        let size =
            |path| std::fs::metadata(path).ok().filter(|own| own.is_file()).map(|own| own.len());
        let (bar, template) = match inputs.iter().map(size).sum::<Option<u64>>() {
            Some(..LONG_INPUT) => (ProgressBar::hidden(), ""),
            Some(total) => (ProgressBar::new(total), "{msg} {wide_bar} {bytes} of {total_bytes}"),
            None => (ProgressBar::no_length(), "{msg} {spinner} {bytes}"),
        };
        ProgressStyle::with_template(template).into_iter().for_each(|style| bar.set_style(style));
        let bar = bar.with_message("reading").with_finish(ProgressFinish::AndClear);
        Self { bar, skipped: Cell::new(0) }
    }

    /// Says what takes time once all has been read.
    pub(crate) fn doing(&self, work: &'static str) {
        self.bar.set_message(work);
    }

    pub(crate) fn note(&self, text: impl Display) {
        let line = harmless(&text.to_string()) + "\n";
        // With nobody to read the notes, the result is still wanted.
        self.bar.suspend(|| io::stderr().write_all(line.as_bytes()).ok());
    }

    pub(super) fn skip(&self, name: &str, line: usize, cause: impl Display) {
        self.skipped.set(self.skipped.get() + 1);
        self.note(format_args!("{name}: skipped line {line}: {cause}"));
    }

    pub(crate) fn skipped(&self) -> u64 {
        self.skipped.get()
    }
}

pub(super) struct Input {
    pub name: String,
    pub text: Box<dyn BufRead>,
    pub is_json: bool,
    /// What a server said that it is.
    pub format: Option<Format>,
}

pub(super) fn unreadable(name: &str, cause: impl Display) -> Failure {
    Failure::Runtime(harmless(&format!("error: cannot read {name}: {cause}")))
}

pub(super) fn no_samples(name: &str) -> Failure {
    Failure::Runtime(harmless(&format!(
        "error: {name} has no samples; give a page of Prometheus text or OpenMetrics, or OTLP JSON"
    )))
}

/// The first bytes of `reader`, as many as there are.
fn start_of(reader: &mut impl Read, bytes: u64) -> io::Result<Cursor<Vec<u8>>> {
    let mut start = Vec::new();
    reader.take(bytes).read_to_end(&mut start)?;
    Ok(Cursor::new(start))
}

fn decode(mut raw: impl Read + 'static) -> io::Result<(Box<dyn BufRead>, bool)> {
    let start = start_of(&mut raw, 2)?;
    let plain: Box<dyn Read> = match *start.get_ref() == GZIP {
        true => Box::new(MultiGzDecoder::new(start.chain(raw))),
        false => Box::new(start.chain(raw)),
    };
    let mut text = DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(plain);
    let start = start_of(&mut text, SNIFFED)?;
    let seen = String::from_utf8_lossy(start.get_ref());
    let is_key = |(at, key): (usize, &str)| seen[at + key.len()..].trim_start().starts_with(':');
    let keys = ["\"resourceMetrics\"", "\"resource_metrics\""];
    let is_json = keys.iter().any(|key| seen.match_indices(key).any(is_key));
    Ok((Box::new(BufReader::new(start.chain(text))), is_json))
}

pub(super) async fn open(input: &OsStr, progress: &Progress) -> Result<Input, Failure> {
    let (mut name, mut format) = (input.to_string_lossy().into_owned(), None);
    let raw: Box<dyn Read> = if name == "-" {
        name = "standard input".into();
        Box::new(io::stdin())
    } else if name.starts_with("http://") || name.starts_with("https://") {
        let url: Url = name.parse().map_err(|cause| Failure::Usage(format!("error: {cause}")))?;
        // Without its password.
        name = url.to_string();
        let page = fetch_once(&url, TIMEOUT).await.map_err(|cause| unreadable(&name, cause))?;
        format = Some(page.1);
        Box::new(Cursor::new(page.0))
    } else {
        let port = name.split('/').next().and_then(|host| host.rsplit_once(':'));
        let is_address = port.is_some_and(|(_, port)| port.parse::<u16>().is_ok());
        let hint = if is_address { "; a URL begins with http:// or https://" } else { "" };
        Box::new(File::open(input).map_err(|cause| unreadable(&name, format!("{cause}{hint}")))?)
    };
    let decoded = decode(progress.bar.wrap_read(raw));
    let (text, is_json) = decoded.map_err(|cause| unreadable(&name, cause))?;
    Ok(Input { name, text, is_json, format })
}
