//! Opens a file, a URL or standard input as UTF-8 text, and detects whether it is OTLP JSON.

use std::ffi::OsStr;
use std::fmt::Display;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Cursor, Read};
use std::time::Duration;

use encoding_rs_io::DecodeReaderBytesBuilder;
use flate2::read::MultiGzDecoder;
use gpupipe_net::http::Url;
use gpupipe_receivers::scrape::fetch_once;
use gpupipe_terminal::{Failure, harmless};
use gpupipe_wire::text::Format;

use super::progress::Progress;

const FETCH_TIMEOUT: Duration = Duration::from_secs(30);
const GZIP_MAGIC: [u8; 2] = [0x1f, 0x8b];
/// How many bytes of an input are searched for OTLP's top-level key. It is large because a
/// recording may begin in the middle of a long line.
const SNIFF_BYTES: u64 = 4 << 20;
/// The size limit of one file of pages or one OTLP request, far above what any exporter produces.
pub(super) const MAX_BYTES: u64 = 1 << 30;

/// An opened input, decompressed and decoded to UTF-8.
pub(super) struct Input {
    /// What messages call the input. It never holds a URL's password.
    pub name: String,
    pub text: Box<dyn BufRead>,
    /// Whether the input is a recording in OTLP JSON, rather than pages of text.
    pub is_json: bool,
    /// The text format that the server declared, if the input is a URL.
    pub format: Option<Format>,
}

/// The error for an input that cannot be opened or read.
pub(super) fn unreadable(name: &str, cause: impl Display) -> Failure {
    Failure::Runtime(harmless(&format!("error: cannot read {name}: {cause}")))
}

/// The error for an input in which no sample was found.
pub(super) fn no_samples(name: &str) -> Failure {
    Failure::Runtime(harmless(&format!(
        "error: {name} has no samples; give a page of Prometheus text or OpenMetrics, or OTLP JSON"
    )))
}

/// Reads up to `max_bytes` from the start of `reader`.
fn read_prefix(reader: &mut impl Read, max_bytes: u64) -> io::Result<Cursor<Vec<u8>>> {
    let mut prefix = Vec::new();
    reader.take(max_bytes).read_to_end(&mut prefix)?;
    Ok(Cursor::new(prefix))
}

/// Whether `text` has the top-level key of an OTLP metrics request, followed by a colon.
fn has_otlp_key(text: &str) -> bool {
    ["\"resourceMetrics\"", "\"resource_metrics\""]
        .iter()
        .any(|key| text.split(key).skip(1).any(|rest| rest.trim_start().starts_with(':')))
}

/// Undoes gzip and UTF-16, and looks at the start of the text to detect its format.
fn decode(name: &str, mut raw: impl Read + 'static, format: Option<Format>) -> io::Result<Input> {
    let magic = read_prefix(&mut raw, 2)?;
    let plain: Box<dyn Read> = if *magic.get_ref() == GZIP_MAGIC {
        Box::new(MultiGzDecoder::new(magic.chain(raw)))
    } else {
        Box::new(magic.chain(raw))
    };
    let mut text = DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(plain);
    let prefix = read_prefix(&mut text, SNIFF_BYTES)?;
    let is_json = has_otlp_key(&String::from_utf8_lossy(prefix.get_ref()));
    let text = Box::new(BufReader::new(prefix.chain(text)));
    Ok(Input { name: name.into(), text, is_json, format })
}

/// Whether an argument begins with `host:port`, and so is probably a URL that lacks its scheme.
fn looks_like_address(argument: &str) -> bool {
    let authority = argument.split('/').next().unwrap_or_default();
    authority.rsplit_once(':').is_some_and(|(_, port)| port.parse::<u16>().is_ok())
}

/// Opens one argument of the command: a path, a URL, or `-` for standard input.
pub(super) async fn open(argument: &OsStr, progress: &Progress) -> Result<Input, Failure> {
    let mut name = argument.to_string_lossy().into_owned();
    let mut format = None;
    let raw: Box<dyn Read> = if name == "-" {
        name = "standard input".into();
        Box::new(io::stdin())
    } else if name.starts_with("http://") || name.starts_with("https://") {
        let url: Url = name.parse().map_err(|cause| Failure::Usage(format!("error: {cause}")))?;
        // A `Url` is displayed without its password.
        name = url.to_string();
        let (body, declared_format) =
            fetch_once(&url, FETCH_TIMEOUT).await.map_err(|cause| unreadable(&name, cause))?;
        format = Some(declared_format);
        Box::new(Cursor::new(body))
    } else {
        let hint =
            if looks_like_address(&name) { "; a URL begins with http:// or https://" } else { "" };
        let file = File::open(argument);
        Box::new(file.map_err(|cause| unreadable(&name, format!("{cause}{hint}")))?)
    };
    decode(&name, progress.track(raw), format).map_err(|cause| unreadable(&name, cause))
}
