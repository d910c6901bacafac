//! Parses one line of a page. An error is the text that tells the user what is wrong with the line.

use std::borrow::Cow;

use gpupipe_model::NAME_LABEL;

use crate::limits::check_label_count;

type Result<T> = std::result::Result<T, &'static str>;

/// A sample line, cut into its parts.
pub(super) struct Sample<'a> {
    pub name: Cow<'a, str>,
    /// The text between the braces, not yet checked.
    pub labels: &'a str,
    /// Whether the name is written among the labels, as in `{"a.b"} 1`.
    pub name_inside: bool,
    pub value: f64,
    pub time: Option<&'a str>,
    /// The text after the `#` that follows the value.
    pub exemplar: Option<&'a str>,
}

/// A `# HELP`, `# TYPE` or `# UNIT` line.
pub(super) struct Metadata<'a> {
    pub keyword: &'a str,
    pub family: Cow<'a, str>,
    /// The help text, type or unit, still escaped.
    pub text: &'a str,
}

/// Splits `text` after a leading name that needs no quotes. The name is empty if there is none.
fn bare_name(text: &str) -> (&str, &str) {
    let valid = |byte: u8| byte.is_ascii_alphanumeric() || byte == b'_' || byte == b':';
    let end = text.bytes().position(|byte| !valid(byte)).unwrap_or(text.len());
    text.split_at(if text.starts_with(|c: char| c.is_ascii_digit()) { 0 } else { end })
}

/// Splits the text after an opening quote into the quoted part and what follows the closing quote.
fn split_quoted(text: &str) -> Result<(&str, &str)> {
    let mut from = 0;
    loop {
        let rest = text.as_bytes().get(from..).unwrap_or_default();
        let at = from + memchr::memchr2(b'"', b'\\', rest).ok_or("a quote is not closed")?;
        if text.as_bytes()[at] == b'"' {
            return Ok((&text[..at], &text[at + 1..]));
        }
        from = at + 2;
    }
}

/// Splits the text after an opening brace into the braced part and what follows the closing brace.
fn split_braced(text: &str) -> Result<(&str, &str)> {
    let mut rest = text;
    loop {
        let at = memchr::memchr2(b'"', b'}', rest.as_bytes()).ok_or("a brace is not closed")?;
        if rest.as_bytes()[at] == b'}' {
            return Ok((&text[..text.len() - rest.len() + at], &rest[at + 1..]));
        }
        rest = split_quoted(&rest[at + 1..])?.1;
    }
}

/// Undoes `\\`, `\"` and `\n`. As in Prometheus, other escapes stay as written.
pub(super) fn unescape(text: &str) -> Cow<'_, str> {
    if !text.contains('\\') {
        return text.into();
    }
    let mut out = String::with_capacity(text.len());
    let mut chars = text.chars();
    while let Some(c) = chars.next() {
        match (c, chars.clone().next()) {
            ('\\', Some(escaped @ ('\\' | '"' | 'n'))) => {
                out.push(if escaped == 'n' { '\n' } else { escaped });
                chars.next();
            }
            _ => out.push(c),
        }
    }
    out.into()
}

fn name(text: &str) -> Result<(Cow<'_, str>, &str)> {
    let (name, rest) = match text.strip_prefix('"') {
        Some(quoted) => split_quoted(quoted)?,
        None => bare_name(text),
    };
    if name.is_empty() { Err("a name is missing or not valid") } else { Ok((unescape(name), rest)) }
}

/// Parses the text between two braces into names and values. A quoted name with no value is the
/// metric's name.
pub(super) fn labels(text: &str) -> Result<Vec<(Cow<'_, str>, Cow<'_, str>)>> {
    let mut pairs = Vec::new();
    let mut rest = text.trim_ascii();
    while !rest.is_empty() {
        let quoted = rest.starts_with('"');
        let (key, after) = name(rest)?;
        rest = match after.trim_ascii_start().strip_prefix('=') {
            Some(after) => {
                let value = after.trim_ascii_start().strip_prefix('"');
                let (value, after) = split_quoted(value.ok_or("a label's value has no quotes")?)?;
                pairs.push((key, unescape(value)));
                after
            }
            None if quoted => {
                pairs.push((NAME_LABEL.into(), key));
                after
            }
            None => return Err("a label has no value"),
        };
        rest = match rest.trim_ascii_start() {
            "" => "",
            more => more.strip_prefix(',').ok_or("a comma is missing")?.trim_ascii_start(),
        };
        check_label_count(pairs.len()).map_err(|_| "there are too many labels")?;
    }
    Ok(pairs)
}

pub(super) fn number(text: &str) -> Result<f64> {
    let overflowed =
        |value: &f64| value.is_infinite() && text.contains(|c: char| c.is_ascii_digit());
    text.parse().ok().filter(|value| !overflowed(value)).ok_or("the value is not a number")
}

/// Parses a value, and splits off the timestamp if there is one.
fn value_and_time(text: &str) -> Result<(f64, Option<&str>)> {
    let mut words = text.split_ascii_whitespace();
    let value = number(words.next().ok_or("the value is missing")?)?;
    let time = words.next();
    if words.next().is_some() {
        return Err("there is text after the timestamp");
    }
    Ok((value, time))
}

/// Reads a line that is neither blank nor a comment.
pub(super) fn sample(line: &str) -> Result<Sample<'_>> {
    let (bare, rest) = bare_name(line);
    let (label_text, rest) = match rest.trim_ascii_start().strip_prefix('{') {
        Some(braced) => split_braced(braced)?,
        None if bare.is_empty() || rest.starts_with(|c: char| !c.is_ascii_whitespace()) => {
            return Err("the metric's name is not valid");
        }
        None => ("", rest),
    };
    let name = if bare.is_empty() { name_among(label_text)? } else { bare.into() };
    let (rest, exemplar) = match rest.split_once('#') {
        Some((rest, exemplar)) => (rest, Some(exemplar)),
        None => (rest, None),
    };
    let (value, time) = value_and_time(rest)?;
    Ok(Sample { name, labels: label_text, name_inside: bare.is_empty(), value, time, exemplar })
}

fn name_among(label_text: &str) -> Result<Cow<'_, str>> {
    let found = labels(label_text)?.into_iter().find(|(key, _)| key == NAME_LABEL);
    found.map(|(_, name)| name).filter(|name| !name.is_empty()).ok_or("the metric has no name")
}

/// An exemplar, cut into its parts.
pub(super) struct Exemplar<'a> {
    /// The text between the braces, not yet checked.
    pub labels: &'a str,
    pub value: f64,
    pub time: Option<&'a str>,
}

/// Reads the text after the `#` of a sample line.
pub(super) fn exemplar(text: &str) -> Result<Exemplar<'_>> {
    let braced = text.trim_ascii_start().strip_prefix('{').ok_or("an exemplar has no labels")?;
    let (labels, rest) = split_braced(braced)?;
    let (value, time) = value_and_time(rest)?;
    Ok(Exemplar { labels, value, time })
}

/// Reads a comment, without its `#`. Returns `None` unless it is `HELP`, `TYPE` or `UNIT`.
pub(super) fn metadata(comment: &str) -> Option<Metadata<'_>> {
    let (keyword, rest) = bare_name(comment.trim_ascii_start());
    if !["HELP", "TYPE", "UNIT"].contains(&keyword) {
        return None;
    }
    let (family, text) = name(rest.trim_ascii_start()).ok()?;
    Some(Metadata { keyword, family, text: text.trim_ascii() })
}
