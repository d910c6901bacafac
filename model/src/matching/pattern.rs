//! Regular expressions that match and expand as Prometheus's do.

use std::str::FromStr;

use regex::{Captures, Regex};

use super::re2;

/// A regular expression as Prometheus reads it: Go's syntax, anchored at both ends, with `.`
/// matching a newline.
#[derive(Clone, Debug)]
pub struct Pattern {
    regex: Regex,
    /// The name and number of each named group. They are kept here because Go allows repeated names,
    /// and names that the `regex` crate refuses.
    names: Vec<(String, usize)>,
}

impl FromStr for Pattern {
    type Err = String;

    fn from_str(source: &str) -> Result<Self, String> {
        let compiled = re2::translate(&format!("^(?s:{source})$")).and_then(|(text, names)| {
            // Only the last line of the `regex` crate's error is shown. The other lines quote the
            // expression as translated from Go's syntax, which is not what the user wrote.
            let cause = |error: regex::Error| {
                let text = error.to_string();
                text.lines().last().unwrap_or_default().trim_start_matches("error: ").to_owned()
            };
            Ok(Self { regex: Regex::new(&text).map_err(cause)?, names })
        });
        compiled.map_err(|cause| {
            format!("{source:?} is not a regular expression: {cause}; use Go's RE2 syntax")
        })
    }
}

impl Pattern {
    /// Whether the whole of `text` matches.
    pub fn matches(&self, text: &str) -> bool {
        self.regex.is_match(text)
    }

    /// The capture groups for [`expand`](Self::expand), if the whole of `text` matches.
    pub fn captures<'a>(&self, text: &'a str) -> Option<Captures<'a>> {
        self.regex.captures(text)
    }

    /// Fills in `$1`, `${1}`, `$name` and `$$` in a template, as Go does. A name takes as many characters
    /// as it can, an unknown group is empty, and a `$` that starts no reference is kept.
    pub fn expand(&self, template: &str, captures: &Captures<'_>) -> String {
        let mut out = String::new();
        let mut rest = template;
        while let Some((before, after)) = rest.split_once('$') {
            out.push_str(before);
            if let Some((name, after)) = reference(after) {
                out.push_str(self.group(name, captures).unwrap_or_default());
                rest = after;
            } else {
                out.push('$');
                rest = after.strip_prefix('$').unwrap_or(after);
            }
        }
        out + rest
    }

    /// The text of the capture group that has this number or name.
    fn group<'a>(&self, name: &str, captures: &Captures<'a>) -> Option<&'a str> {
        let found = match name.parse() {
            Ok(number) if name == "0" || !name.starts_with('0') => captures.get(number),
            _ => {
                let mut named = self.names.iter().filter(|(known, _)| known == name);
                named.find_map(|&(_, number)| captures.get(number))
            }
        };
        found.map(|group| group.as_str())
    }
}

/// Splits `name…` or `{name}…` into the name and the rest.
fn reference(text: &str) -> Option<(&str, &str)> {
    let braced = text.strip_prefix('{');
    let text = braced.unwrap_or(text);
    let end = text.find(|c: char| !c.is_alphanumeric() && c != '_').unwrap_or(text.len());
    let (name, rest) = text.split_at(end);
    let rest = if braced.is_some() { rest.strip_prefix('}')? } else { rest };
    (!name.is_empty()).then_some((name, rest))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_go_syntax() {
        for (source, text, matches) in [
            ("a|b", "ab", false),
            (".+", "a\nb", true),
            (r"\d", "٣", false),
            (r"[^\W\d]+", "ab_", true),
            (r"\Qa.b\E+", "a.bb", true),
            (r"\Qa.b\E", "axb", false),
            ("a{,2}", "a{,2}", true),
            ("[[a]+", "[a", true),
            ("[a&&b]", "&", true),
            ("[]a-]+", "]-", true),
            ("[+--]", ",", true),
            (r"\<\101\x42\>", "<AB>", true),
            (r"\p{^Greek}\pL[[:digit:]]", "aβ1", true),
            ("(?i)é", "É", true),
        ] {
            assert_eq!(source.parse::<Pattern>().unwrap().matches(text), matches, "{source}");
        }
    }

    #[test]
    fn refuses_what_go_refuses() {
        for source in
            ["(", "(?=a)", "a**", "a{1001}", r"(a)\1", "(?x)a", r"\e", "[b-a]", "[a", "\\"]
        {
            assert!(source.parse::<Pattern>().is_err(), "{source}");
        }
    }

    #[test]
    fn expands_as_go_does() {
        let pattern: Pattern = "(?P<first>a)(b)(c)?".parse().unwrap();
        let captures = pattern.captures("ab").unwrap();
        for (template, expected) in [
            ("$1x|${1}x|$first-$2$3", "|ax|a-b"),
            ("$$1 $ ${1 ${} $", "$1 $ ${1 ${} $"),
            ("$0 $01 $9", "ab  "),
        ] {
            assert_eq!(pattern.expand(template, &captures), expected);
        }
    }
}
