//! Hides secrets in the config text that an error message shows.
//!
//! A secret can be under a misspelt key, so every value is hidden except the value at fault and the
//! tables of processors and pipelines. Even there, values under a key that sounds secret are hidden.
//! Comments are never shown. Each hidden character becomes one star, which keeps lines and columns
//! correct.

use std::ops::Range;

use toml::Spanned;
use toml::de::{DeTable, DeValue};

const SECRET_WORDS: [&str; 7] = ["auth", "credential", "header", "key", "pass", "secret", "token"];
/// The longest key that an error message shows under a table that sounds secret, such as `auth`.
/// Every real key there is shorter, so a longer one may be a misplaced secret.
const MAX_KEY_LENGTH: usize = 20;

/// A config's text, and the position and cause of an error in the text, with secrets hidden.
pub(crate) struct Redacted {
    pub text: String,
    pub span: Range<usize>,
    pub cause: String,
}

#[derive(Clone, Copy, PartialEq)]
enum Visibility {
    /// The byte is outside every key and value: punctuation, space or a comment.
    Between,
    Shown,
    Hidden,
}

struct Redactor<'a> {
    text: &'a str,
    fault: Range<usize>,
    /// The visibility of each byte of `text`.
    marks: Vec<Visibility>,
    /// Whether the key or value at fault is hidden, so that the error's cause must not quote it.
    hides_fault: bool,
}

impl Redacted {
    pub(crate) fn new(text: &str, fault: Range<usize>, cause: &str) -> Self {
        let marks = vec![Visibility::Between; text.len()];
        let mut redactor = Redactor { text, fault: fault.clone(), marks, hides_fault: false };
        match DeTable::parse(text) {
            Ok(root) => redactor.table(root.get_ref(), &mut Vec::new()),
            Err(_) => redactor.broken_lines(),
        }
        let mut shown = String::new();
        let mut span = 0..0;
        let mut in_comment = false;
        for (at, character) in text.char_indices() {
            let mark = redactor.marks[at];
            if character == '\n' {
                in_comment = false;
            } else if character == '#' && mark == Visibility::Between {
                in_comment = true;
            }
            if !in_comment {
                let is_hidden = mark == Visibility::Hidden && character != '\n';
                shown.push(if is_hidden { '*' } else { character });
            }
            if at < fault.start {
                span.start = shown.len();
            }
            if at < fault.end {
                span.end = shown.len();
            }
        }
        Self { text: shown, span, cause: without_secrets(cause, redactor.hides_fault) }
    }
}

impl Redactor<'_> {
    fn mark(&mut self, span: Range<usize>, mark: Visibility) {
        self.marks.get_mut(span).unwrap_or_default().fill(mark);
    }

    fn is_at_fault(&self, span: &Range<usize>) -> bool {
        span.start <= self.fault.start && self.fault.end <= span.end
    }

    fn table(&mut self, table: &DeTable<'_>, path: &mut Vec<String>) {
        for (key, value) in table {
            let name = key.get_ref();
            // A key can be a secret too: the user may have written a token as a key, or a whole header
            // line as a header's name.
            let is_plain = match path.last() {
                Some(last) if last.contains("header") => !name.contains([' ', ':', '=']),
                _ if is_secret(path) => {
                    name.len() <= MAX_KEY_LENGTH
                        && name.chars().all(|c| c.is_ascii_lowercase() || c == '_')
                }
                _ => true,
            };
            self.hides_fault |= !is_plain && self.is_at_fault(&key.span());
            self.mark(key.span(), if is_plain { Visibility::Shown } else { Visibility::Hidden });
            path.push(name.to_lowercase());
            self.value(value, path);
            path.pop();
        }
    }

    fn value(&mut self, value: &Spanned<DeValue<'_>>, path: &mut Vec<String>) {
        let span = value.span();
        match value.get_ref() {
            DeValue::Table(table) => return self.table(table, path),
            DeValue::Array(items) => return items.iter().for_each(|item| self.value(item, path)),
            _ => self.mark(span.clone(), Visibility::Shown),
        }
        let written = self.text.get(span.clone()).unwrap_or_default();
        let quotes = usize::from(written.len() > 1 && written.starts_with(['"', '\'']));
        let inner = span.start + quotes..span.end - quotes;
        let is_public =
            matches!(path.first().map(String::as_str), Some("processors" | "pipelines"));
        if is_secret(path) || !is_public && !self.is_at_fault(&span) {
            self.hides_fault |= self.is_at_fault(&span);
            self.mark(inner, Visibility::Hidden);
        } else if !is_public || written.contains("://") {
            for part in url_secrets(self.text.get(inner.clone()).unwrap_or_default()) {
                self.mark(inner.start + part.start..inner.start + part.end, Visibility::Hidden);
            }
        }
    }

    /// Marks a config that does not parse, in which any word may be a secret. Only punctuation, table
    /// names and the key at the start of a line are shown.
    fn broken_lines(&mut self) {
        let is_key = |c: char| c.is_ascii_alphanumeric() || "_-. \t".contains(c);
        let mut start = 0;
        for line in self.text.split_inclusive('\n') {
            let name = line.trim_start_matches([' ', '\t', '[']);
            let rest = name.trim_start_matches(is_key);
            let sections = ["service", "receivers", "processors", "exporters", "pipelines"];
            let is_header = line.trim_start().starts_with('[')
                && sections.iter().any(|section| name.starts_with(section));
            // A line counts as `key = value` only if something follows the equals sign. Otherwise a
            // base64 secret, which also ends with `=`, would be shown as if it were a key.
            let is_pair = rest.starts_with('=') && rest.contains(|c: char| c.is_alphanumeric());
            let plain = if is_header || is_pair { line.len() - rest.len() } else { 0 };
            for (at, character) in line.char_indices() {
                let is_shown =
                    at < plain || character.is_whitespace() || "\"'=,[]{}#\\".contains(character);
                self.marks[start + at] =
                    if is_shown { Visibility::Shown } else { Visibility::Hidden };
            }
            start += line.len();
        }
    }
}

/// Whether a key on `path` sounds secret. The names of sections and components do not count.
fn is_secret(path: &[String]) -> bool {
    let names = match path.first().map(String::as_str) {
        Some("receivers" | "processors" | "exporters" | "pipelines") => 2,
        _ => 0,
    };
    path.iter().skip(names).any(|key| SECRET_WORDS.iter().any(|word| key.contains(word)))
}

/// Finds the user and password, and the query, in text that may be a URL. The URL may be malformed,
/// so each range is the widest that it could be.
fn url_secrets(text: &str) -> impl Iterator<Item = Range<usize>> + use<> {
    let user = text.rfind('@').map(|end| text[..end].find("://").map_or(0, |at| at + 3)..end);
    user.into_iter().chain(text.find('?').map(|at| at + 1..text.len()))
}

/// Hides the secrets that an error's `cause` quotes. A cause quotes values after variables have been
/// expanded, so it can hold secrets that the config's text does not.
fn without_secrets(cause: &str, hides_fault: bool) -> String {
    let quotes = ['"', '`'];
    let (Some(open), Some(close)) = (cause.find(quotes), cause.rfind(quotes)) else {
        return cause.into();
    };
    let quoted = cause.get(open + 1..close).unwrap_or_default();
    let mut parts: Vec<_> = url_secrets(quoted).filter(|_| quoted.contains(':')).collect();
    // If the value at fault is hidden, also hide whatever serde's messages quote, since they may
    // quote that value. gpupipe's own messages never quote a secret.
    if hides_fault && ["unexpected ", "unknown "].iter().any(|start| cause.starts_with(start)) {
        parts.push(0..quoted.len());
    }
    let is_hidden = |at: usize| at > open && parts.iter().any(|p| p.contains(&(at - open - 1)));
    cause
        .char_indices()
        .map(|(at, character)| if is_hidden(at) { '*' } else { character })
        .collect()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn shows_the_value_at_fault_and_nothing_that_may_be_secret() {
        for (text, fault, expected) in [
            ("a = { b = 'é', c = 'x' } # old", "'x'", "a = { b = '*', c = 'x' } "),
            ("url = 'h://me:p@ss@h/p?t=1'", "h/p", "url = 'h://*******@h/p?***'"),
            ("auth = { T0ken = 12 }", "12", "auth = { ***** = ** }"),
            ("[processors.a]\nb = 'c?#'", "a", "[processors.a]\nb = 'c?#'"),
            ("[service]\npassword = 'a'b\nYWJj==", "b", "[service]\npassword = '*'*\n****=="),
        ] {
            let start = text.find(fault).unwrap();
            let shown = Redacted::new(text, start..start + fault.len(), "");
            assert_eq!(shown.text, expected);
            assert_eq!(shown.text[..shown.span.start].len(), text[..start].chars().count());
        }
    }

    proptest! {
        #[test]
        fn the_error_position_stays_inside_any_text(
            text in r#"((a|auth|é)( = |\.)('é@?'|"\?:@"|1|\{\}|\[\])?( #é)?\n|[\[\]"'=é#\n]){0,6}"#,
            ends: [prop::sample::Index; 2],
            cause in "[\"`é:@?a]{0,8}",
        ) {
            let [a, b] = ends.map(|end| text.floor_char_boundary(end.index(text.len() + 1)));
            let shown = Redacted::new(&text, a.min(b)..a.max(b), &cause);
            prop_assert!(shown.text.get(shown.span).is_some());
            prop_assert_eq!(shown.text.matches('\n').count(), text.matches('\n').count());
        }
    }
}
