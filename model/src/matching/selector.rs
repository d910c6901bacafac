//! PromQL series selectors: parsing them, and matching series against them.

use std::str::FromStr;

use serde::{Deserialize, Deserializer};

use super::Pattern;
use crate::NAME_LABEL;
use crate::store::SeriesView;

/// The condition that a matcher puts on a label's value.
#[derive(Clone, Debug)]
enum Test {
    Equals(String),
    Matches(Pattern),
}

/// One condition of a selector, such as `model!~"A.*"`.
#[derive(Clone, Debug)]
struct Matcher {
    label: String,
    test: Test,
    negated: bool,
}

impl Matcher {
    fn name(name: String) -> Self {
        Self { label: NAME_LABEL.into(), test: Test::Equals(name), negated: false }
    }

    fn accepts(&self, value: &str) -> bool {
        let passes = match &self.test {
            Test::Equals(wanted) => wanted == value,
            Test::Matches(pattern) => pattern.matches(value),
        };
        passes != self.negated
    }

    /// Whether this matcher allows only one value, and `other` refuses that value.
    fn excludes(&self, other: &Self) -> bool {
        matches!(&self.test, Test::Equals(value) if !self.negated && !other.accepts(value))
    }
}

/// A PromQL series selector, such as `gpu_power_watts{model=~"H100.*"}`. Names may hold dots
/// without being quoted, as OTLP's do.
#[derive(Clone, Debug)]
pub struct Selector {
    text: String,
    matchers: Vec<Matcher>,
}

impl Selector {
    /// Whether the selector matches `series`.
    pub fn matches(&self, series: &SeriesView<'_>) -> bool {
        self.matches_as(&series.metric.name, series)
    }

    /// Whether the selector would match `series` if its metric were called `name`.
    pub fn matches_as(&self, name: &str, series: &SeriesView<'_>) -> bool {
        self.matchers.iter().all(|matcher| match &*matcher.label {
            NAME_LABEL => matcher.accepts(name),
            label => matcher.accepts(series.label(label)),
        })
    }

    /// The selector as it was written.
    pub fn text(&self) -> &str {
        &self.text
    }

    /// The value that the selector demands of `label` with `=`, if it has such a matcher.
    pub fn required(&self, label: &str) -> Option<&str> {
        self.matchers.iter().find_map(|matcher| match &matcher.test {
            Test::Equals(value) if matcher.label == label && !matcher.negated => Some(&**value),
            _ => None,
        })
    }

    /// The labels for which it is certain that no value satisfies both selectors.
    pub fn conflicts<'a>(&'a self, other: &'a Self) -> impl Iterator<Item = &'a str> {
        let pairs = self.matchers.iter().flat_map(|a| other.matchers.iter().map(move |b| (a, b)));
        let opposed =
            |(a, b): &(&Matcher, &Matcher)| a.label == b.label && (a.excludes(b) || b.excludes(a));
        pairs.filter(opposed).map(|(a, _)| a.label.as_str())
    }
}

impl FromStr for Selector {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let matchers = Parser(text).selector().map_err(|cause| {
            format!("bad selector: {cause}; write one as in PromQL: name{{label=\"value\"}}")
        })?;
        Ok(Self { text: text.trim().into(), matchers })
    }
}

crate::schema!(Selector, |_| { "type": "string", "title": "selector" });

impl<'de> Deserialize<'de> for Selector {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        crate::from_text(deserializer, "a selector, such as 'name{label=\"value\"}'")
    }
}

/// The part of a selector's text that has not been read yet.
struct Parser<'a>(&'a str);

impl Parser<'_> {
    fn selector(&mut self) -> Result<Vec<Matcher>, String> {
        let mut matchers: Vec<_> = self.word().map(Matcher::name).into_iter().collect();
        if self.eat("{") {
            while !self.eat("}") {
                matchers.push(self.matcher()?);
                if !self.eat(",") && !self.0.starts_with('}') {
                    return Err(self.expected("`,` or `}`"));
                }
            }
        }
        if !self.0.trim().is_empty() {
            return Err(self.expected("the end"));
        }
        if matchers.is_empty() {
            return Err("it is empty, where {__name__=~\".+\"} would select everything".into());
        }
        Ok(matchers)
    }

    fn matcher(&mut self) -> Result<Matcher, String> {
        let word = self.word();
        let quoted = word.is_none();
        let label = word.map_or_else(|| self.string("a label name"), Ok)?;
        let operator = ["=~", "!~", "!=", "="].into_iter().find(|operator| self.eat(operator));
        let Some(operator) = operator else {
            return if quoted {
                Ok(Matcher::name(label))
            } else {
                Err(self.expected("an operator"))
            };
        };
        let value = self.string("a value in quotes")?;
        let test = if operator.ends_with('~') {
            Test::Matches(value.parse()?)
        } else {
            Test::Equals(value)
        };
        Ok(Matcher { label, test, negated: operator.starts_with('!') })
    }

    fn eat(&mut self, token: &str) -> bool {
        self.0 = self.0.trim_start();
        let Some(rest) = self.0.strip_prefix(token) else { return false };
        self.0 = rest;
        true
    }

    fn word(&mut self) -> Option<String> {
        let text = self.0.trim_start();
        let end = text.find(|c: char| !c.is_ascii_alphanumeric() && !"_:.".contains(c));
        let (word, rest) = text.split_at(end.unwrap_or(text.len()));
        self.0 = rest;
        (!word.is_empty()).then(|| word.to_owned())
    }

    fn string(&mut self, what: &str) -> Result<String, String> {
        let mut chars = self.0.trim_start().chars();
        let quote = chars.next().filter(|c| "\"'`".contains(*c));
        let quote = quote.ok_or_else(|| self.expected(what))?;
        let mut out = String::new();
        loop {
            match chars.next().ok_or("a quote is not closed")? {
                c if c == quote => break,
                '\\' if quote != '`' => out.push(match chars.next() {
                    Some('n') => '\n',
                    Some('r') => '\r',
                    Some('t') => '\t',
                    Some(c @ ('\\' | '"' | '\'')) => c,
                    _ => {
                        return Err("an unknown escape, where a regex needs two backslashes".into());
                    }
                }),
                c => out.push(c),
            }
        }
        self.0 = chars.as_str();
        Ok(out)
    }

    fn expected(&self, what: &str) -> String {
        match self.0.trim() {
            "" => format!("it ends where {what} should be"),
            rest => format!("expected {what} at `{rest}`"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{FamilyType, Labels, Metric, Origin};

    #[test]
    fn selects_as_promql_does() {
        let metric = Metric::prometheus("gpu.power", FamilyType::Gauge);
        let attrs = Labels::from_pairs([("model", "H100"), ("k8s.pod", "a\"b")]);
        let series = SeriesView { metric: &metric, origin: &Origin::default(), attrs: &attrs };
        for (text, expected) in [
            ("gpu.power", true),
            ("gpu", false),
            (r#" gpu.power { model =~ "H\\d+" , } "#, true),
            (r#"{model=~"H1"}"#, false),
            (r#"{"gpu.power", "k8s.pod"="a\"b"}"#, true),
            (r"{model!~`A\d+`, absent=''}", true),
            (r#"{model!="H100"}"#, false),
        ] {
            assert_eq!(text.parse::<Selector>().unwrap().matches(&series), expected, "{text}");
        }
    }

    #[test]
    fn refuses_what_is_no_selector() {
        for text in ["", "{}", "a{", "a{b}", "a{b=c}", "a{b=\"c}", "sum(a)", "a{b=~\"(\"}", "a b"] {
            assert!(text.parse::<Selector>().is_err(), "{text}");
        }
    }
}
