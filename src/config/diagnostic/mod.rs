//! A config error as the user sees it: the file, line and column, the cause, and a likely fix.

pub(crate) mod redact;

use std::ops::Range;
use std::path::{Path, PathBuf};

use annotate_snippets::{AnnotationKind, Level, Renderer, Snippet};
use gpupipe_pipeline::config::{FileCache, read_text};
use redact::Redacted;

/// The text of a config, and where it came from.
#[derive(Clone)]
pub(crate) struct Source {
    pub path: PathBuf,
    pub text: String,
    /// The files that it names.
    pub named: FileCache,
}

impl Source {
    pub(crate) fn new(path: impl Into<PathBuf>, text: impl Into<String>) -> Self {
        Self { path: path.into(), text: text.into(), named: FileCache::default() }
    }

    /// The error is ready to print.
    pub(crate) fn read(path: &Path) -> Result<Self, String> {
        match read_text(path) {
            Ok(text) => Ok(Self::new(path, text)),
            Err(error) => Err(format!("error: cannot read {}: {error}", path.display())),
        }
    }

    pub(super) fn directory(&self) -> &Path {
        self.path.parent().unwrap_or(Path::new(""))
    }
}

pub(super) struct Diagnostic {
    span: Range<usize>,
    cause: String,
    /// One piece of advice on each line.
    fix: String,
}

/// The nearest of `known` if one is close to `word`, or else all of them.
pub(super) fn suggest<'a>(word: &str, known: impl Iterator<Item = &'a str>) -> String {
    let (word, known) = (word.to_lowercase(), known.collect::<Vec<_>>());
    let distance = |name: &&str| strsim::osa_distance(&word, &name.to_lowercase());
    let is_close = |name: &&str| distance(name) <= (word.len() / 3).max(1);
    let is_part = |name: &&str| word.len() > 3 && (name.contains(&word) || word.contains(name));
    let nearest =
        |fits: &dyn Fn(&&str) -> bool| known.iter().copied().filter(fits).min_by_key(distance);
    match (nearest(&is_close).or_else(|| nearest(&is_part)), &known[..]) {
        (Some(name), _) => format!("did you mean `{name}`?"),
        (None, []) => String::new(),
        (None, [only]) => format!("the only choice is `{only}`"),
        (None, all) => format!("choose from `{}`", all.join("`, `")),
    }
}

impl Diagnostic {
    /// `cause` may be one of serde's messages, or have a fix of its own after a semicolon. Either
    /// then replaces `fix`.
    pub(super) fn new(
        span: Range<usize>,
        cause: impl Into<String>,
        fix: impl Into<String>,
    ) -> Self {
        let cause = cause.into();
        let (cause, fix) = reword(&cause).unwrap_or((cause, fix.into()));
        Self { span, cause, fix }
    }

    pub(super) fn of_syntax(error: toml::de::Error) -> Self {
        let fix = match error.message() {
            message if message.contains("duplicate") => "define each key and table only once",
            message if message.contains("escape") => "put text with backslashes in 'single quotes'",
            _ => "the file must be TOML: [tables], and key = \"value\" with text in quotes",
        };
        Self {
            span: error.span().unwrap_or_default(),
            cause: error.message().into(),
            fix: fix.into(),
        }
    }

    /// The text has no secret in it, so it may be logged.
    pub(super) fn render(&self, source: &Source) -> String {
        let text = &source.text;
        let span =
            text.floor_char_boundary(self.span.start)..text.ceil_char_boundary(self.span.end);
        let Redacted { text, span, cause } = Redacted::new(text, span, &self.cause);
        let snippet = Snippet::source(&text)
            .path(source.path.to_string_lossy())
            .annotation(AnnotationKind::Primary.span(span));
        let help = self.fix.lines().map(|line| Level::HELP.message(line));
        let report = Level::ERROR.primary_title(&cause).element(snippet).elements(help);
        Renderer::plain().render(&[report])
    }
}

/// Splits a message into a cause and a fix, in TOML's words rather than serde's.
fn reword(message: &str) -> Option<(String, String)> {
    for (serde_words, ours) in
        [("unknown field `", "unknown key"), ("unknown variant `", "unknown value")]
    {
        if let Some((place, rest)) = message.split_once(serde_words) {
            let (word, expected) = rest.split_once("`, ")?;
            let fix = suggest(word, expected.split('`').skip(1).step_by(2));
            return Some((format!("{place}{ours} `{word}`"), fix));
        }
    }
    if let Some(key) = message.strip_prefix("missing field ") {
        return Some((format!("missing key {key}"), format!("add {key} to this table")));
    }
    let mistyped =
        ["invalid type: ", "invalid value: "].iter().find_map(|s| message.strip_prefix(s));
    if let Some((found, expected)) = mistyped.and_then(|rest| rest.rsplit_once(", expected ")) {
        let expected = match expected {
            "u32" | "u64" => "a whole number that is not negative, without quotes",
            "a boolean" => "true or false, without quotes",
            "a string" => "text in quotes",
            "a sequence" => "a list in square brackets",
            table if table == "a map" || table.starts_with("struct ") => "a table",
            other => other,
        };
        let found = match found {
            "sequence" => "list",
            // Text in the wrong place may be a secret, from a variable too.
            text if text.starts_with("string ") && message.starts_with("invalid type") => "string",
            other => other,
        };
        return Some((format!("unexpected {found}"), format!("write {expected}")));
    }
    message.rsplit_once("; ").map(|(cause, fix)| (cause.into(), fix.into()))
}

impl From<toml::de::Error> for Diagnostic {
    fn from(error: toml::de::Error) -> Self {
        let fix = "docs/configuration.md lists every key and its values";
        Self::new(error.span().unwrap_or_default(), error.message(), fix)
    }
}
