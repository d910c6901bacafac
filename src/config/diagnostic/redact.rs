//! What a diagnostic may show of a config.
//!
//! A secret can stand under a misspelt key, so values are hidden unless there is a reason to show
//! them: the value at fault, and the tables of processors and pipelines. Even those lose whatever
//! is under a key that sounds secret. Comments are never shown. Each hidden character becomes one
//! star, which keeps lines and columns true.

use std::ops::Range;

use toml::Spanned;
use toml::de::{DeTable, DeValue};

const SECRET_WORDS: [&str; 7] = ["auth", "credential", "header", "key", "pass", "secret", "token"];
/// Longer than any real key under `auth`.
const MAX_KEY: usize = 20;

/// A config, the place of an error in it and its cause, fit to be shown.
pub(crate) struct Redacted {
    pub text: String,
    pub span: Range<usize>,
    pub cause: String,
}

#[derive(Clone, Copy, PartialEq)]
enum Mark {
    /// Outside every key and value.
    Between,
    Shown,
    Hidden,
}

struct Marker<'a> {
    text: &'a str,
    fault: Range<usize>,
    /// For each byte.
    marks: Vec<Mark>,
    /// What is at fault is hidden, so the cause must not quote it either.
    hides_fault: bool,
}

impl Redacted {
    pub(crate) fn new(text: &str, fault: Range<usize>, cause: &str) -> Self {
        let marks = vec![Mark::Between; text.len()];
        let mut marker = Marker { text, fault: fault.clone(), marks, hides_fault: false };
        match DeTable::parse(text) {
            Ok(root) => marker.table(root.get_ref(), &mut Vec::new()),
            Err(_) => marker.broken_lines(),
        }
        let (mut shown, mut span, mut in_comment) = (String::new(), 0..0, false);
        for (at, own) in text.char_indices() {
            let mark = marker.marks[at];
            in_comment = own != '\n' && (in_comment || own == '#' && mark == Mark::Between);
            match own {
                _ if in_comment => {}
                '\n' => shown.push(own),
                _ => shown.push(if mark == Mark::Hidden { '*' } else { own }),
            }
            span.start = if at < fault.start { shown.len() } else { span.start };
            span.end = if at < fault.end { shown.len() } else { span.end };
        }
        Self { text: shown, span, cause: without_secrets(cause, marker.hides_fault) }
    }
}

impl Marker<'_> {
    fn mark(&mut self, span: Range<usize>, mark: Mark) {
        self.marks.get_mut(span).unwrap_or_default().fill(mark);
    }

    fn is_at_fault(&self, span: &Range<usize>) -> bool {
        span.start <= self.fault.start && self.fault.end <= span.end
    }

    fn table(&mut self, table: &DeTable<'_>, path: &mut Vec<String>) {
        for (key, value) in table {
            let name = key.get_ref();
            // A token may have been taken for a key, or a whole header line for a name.
            let is_plain = match path.last() {
                Some(last) if last.contains("header") => !name.contains([' ', ':', '=']),
                _ if is_secret(path) => {
                    name.len() <= MAX_KEY
                        && name.chars().all(|c| c.is_ascii_lowercase() || c == '_')
                }
                _ => true,
            };
            self.hides_fault |= !is_plain && self.is_at_fault(&key.span());
            self.mark(key.span(), if is_plain { Mark::Shown } else { Mark::Hidden });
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
            _ => self.mark(span.clone(), Mark::Shown),
        }
        let written = self.text.get(span.clone()).unwrap_or_default();
        let quotes = usize::from(written.len() > 1 && written.starts_with(['"', '\'']));
        let inner = span.start + quotes..span.end - quotes;
        let is_open = matches!(path.first().map(String::as_str), Some("processors" | "pipelines"));
        if is_secret(path) || !is_open && !self.is_at_fault(&span) {
            self.hides_fault |= self.is_at_fault(&span);
            self.mark(inner, Mark::Hidden);
        } else if !is_open || written.contains("://") {
            for part in url_secrets(self.text.get(inner.clone()).unwrap_or_default()) {
                self.mark(inner.start + part.start..inner.start + part.end, Mark::Hidden);
            }
        }
    }

    /// Where the syntax is broken, nothing tells what a word is. Only punctuation shows, with a
    /// table's name or the key that a line begins with.
    fn broken_lines(&mut self) {
        let is_key = |c: char| c.is_ascii_alphanumeric() || "_-. \t".contains(c);
        let mut start = 0;
        for line in self.text.split_inclusive('\n') {
            let name = line.trim_start_matches([' ', '\t', '[']);
            let rest = name.trim_start_matches(is_key);
            let sections = ["service", "receivers", "processors", "exporters", "pipelines"];
            let is_header = line.trim_start().starts_with('[')
                && sections.iter().any(|section| name.starts_with(section));
            // Base64 ends with equals signs too.
            let is_pair = rest.starts_with('=') && rest.contains(|c: char| c.is_alphanumeric());
            let plain = if is_header || is_pair { line.len() - rest.len() } else { 0 };
            for (at, own) in line.char_indices() {
                let is_shown = at < plain || own.is_whitespace() || "\"'=,[]{}#\\".contains(own);
                self.marks[start + at] = if is_shown { Mark::Shown } else { Mark::Hidden };
            }
            start += line.len();
        }
    }
}

/// The names of sections and components are not keys of the kind that says anything.
fn is_secret(path: &[String]) -> bool {
    let names = match path.first().map(String::as_str) {
        Some("receivers" | "processors" | "exporters" | "pipelines") => 2,
        _ => 0,
    };
    path.iter().skip(names).any(|key| SECRET_WORDS.iter().any(|word| key.contains(word)))
}

/// The user and password, and the query, of something like a URL. It may be a broken one, so each
/// reaches as far as it could.
fn url_secrets(text: &str) -> impl Iterator<Item = Range<usize>> + use<> {
    let user = text.rfind('@').map(|end| text[..end].find("://").map_or(0, |at| at + 3)..end);
    user.into_iter().chain(text.find('?').map(|at| at + 1..text.len()))
}

/// A cause quotes values as they are once variables have been expanded.
fn without_secrets(cause: &str, hides_fault: bool) -> String {
    let quotes = ['"', '`'];
    let (Some(open), Some(close)) = (cause.find(quotes), cause.rfind(quotes)) else {
        return cause.into();
    };
    let quoted = cause.get(open + 1..close).unwrap_or_default();
    let mut parts: Vec<_> = url_secrets(quoted).filter(|_| quoted.contains(':')).collect();
    // gpupipe's own messages quote no secret, but serde's quote whatever they are given.
    if hides_fault && ["unexpected ", "unknown "].iter().any(|start| cause.starts_with(start)) {
        parts.push(0..quoted.len());
    }
    let is_hidden = |at: usize| at > open && parts.iter().any(|p| p.contains(&(at - open - 1)));
    cause.char_indices().map(|(at, own)| if is_hidden(at) { '*' } else { own }).collect()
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
        fn the_place_stays_inside_any_text(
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
