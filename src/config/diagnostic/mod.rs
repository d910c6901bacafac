//! A config error as the user sees it: the file, line and column, the cause, and a likely fix.

pub(crate) mod redact;

use std::ops::Range;

use annotate_snippets::{AnnotationKind, Level, Renderer, Snippet};
use gpupipe_pipeline::config::{ConfigError, Step};
use redact::Redacted;

use super::source::Source;
use super::value::Value;

/// An error at some position in a config file.
pub(super) struct Diagnostic {
    span: Range<usize>,
    cause: String,
    /// How to fix the error, with one piece of advice on each line.
    fix: String,
}

/// Writes the advice for an unknown `word`: the nearest `known` name if one is close, or else a list
/// of all known names.
pub(super) fn suggest<'a>(word: &str, known: impl Iterator<Item = &'a str>) -> String {
    let word = word.to_lowercase();
    let known: Vec<_> = known.collect();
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
    /// Creates an error at `span`. If `cause` is one of serde's messages, or has advice after a
    /// semicolon, the advice drawn from `cause` replaces `fix`.
    pub(super) fn new(
        span: Range<usize>,
        cause: impl Into<String>,
        fix: impl Into<String>,
    ) -> Self {
        let cause = cause.into();
        let (cause, fix) = reword(&cause).unwrap_or((cause, fix.into()));
        Self { span, cause, fix }
    }

    /// Places a component's error inside the component's `table`, at the last value on the error's
    /// path that exists.
    pub(super) fn in_table(error: ConfigError, table: &Value<'_>) -> Self {
        let mut value = table;
        for step in error.path {
            let inner = match step {
                Step::Key(key) => value.get_ref().get(key),
                Step::Index(index) => value.get_ref().get(index),
            };
            let Some(inner) = inner else { break };
            value = inner;
        }
        Self::new(value.span(), error.cause, error.fix)
    }

    /// Converts the TOML parser's error, adding advice.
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

    /// Renders the error with the config's lines around it. Secrets are hidden, so the result may be
    /// logged.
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
            // A string of the wrong type is not quoted: it may be a secret, even one from a variable.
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
