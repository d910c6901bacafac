//! One Prometheus `relabel_config`: parsing it, validating it, and applying it to a label set.

use std::borrow::Cow;
use std::fmt;
use std::str::FromStr;

use gpupipe_model::from_text;
use gpupipe_model::matching::Pattern;
use md5::{Digest, Md5};
use schemars::JsonSchema;
use serde::Serialize;
use serde::de::value::MapAccessDeserializer;
use serde::de::{self, Deserialize, Deserializer, IntoDeserializer};

use super::label_set::LabelSet;

const DEFAULT_REGEX: &str = "(.*)";
const DEFAULT_SEPARATOR: &str = ";";
const DEFAULT_REPLACEMENT: &str = "$1";

#[derive(Clone, Copy, Debug, Default, PartialEq, serde::Deserialize, JsonSchema, Serialize)]
#[serde(rename_all = "lowercase")]
#[schemars(inline)]
enum Action {
    #[default]
    Replace,
    Keep,
    Drop,
    KeepEqual,
    DropEqual,
    HashMod,
    Lowercase,
    Uppercase,
    LabelMap,
    LabelDrop,
    LabelKeep,
}

/// Parses an action's name in any letter case, as Prometheus does.
impl FromStr for Action {
    type Err = de::value::Error;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        Self::deserialize(text.to_lowercase().into_deserializer())
    }
}

/// A rule as it is written.
#[derive(serde::Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(rename = "relabel_rule")]
struct Fields {
    /// What the rule does.
    #[serde(default, deserialize_with = "action")]
    action: Action,
    /// The labels whose values are joined and matched.
    source_labels: Option<Vec<String>>,
    /// What joins the values of `source_labels`.
    #[schemars(extend("default" = DEFAULT_SEPARATOR))]
    separator: Option<String>,
    /// The regular expression to match, in RE2's syntax. It is anchored at both ends.
    #[serde(default, deserialize_with = "regex")]
    #[schemars(extend("default" = DEFAULT_REGEX))]
    #[schemars(with = "Option<String>")]
    regex: Option<Pattern>,
    /// The number by which `hashmod` divides the hash, to write the remainder.
    #[serde(default)]
    modulus: u64,
    /// The label that is written.
    target_label: Option<String>,
    /// The value that is written, with `$1` or `${name}` for captures. YAML's null is the empty string,
    /// here as in `regex`.
    #[serde(default, deserialize_with = "replacement")]
    #[schemars(extend("default" = DEFAULT_REPLACEMENT))]
    replacement: Option<String>,
}

fn action<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Action, D::Error> {
    from_text(deserializer, "an action, such as \"drop\"")
}

fn regex<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<Pattern>, D::Error> {
    #[derive(serde::Deserialize)]
    #[serde(transparent)]
    struct Given(#[serde(deserialize_with = "pattern")] Pattern);

    fn pattern<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Pattern, D::Error> {
        from_text(deserializer, "a regular expression")
    }

    let given = Option::<Given>::deserialize(deserializer)?;
    given.map_or_else(|| "".parse(), |given| Ok(given.0)).map(Some).map_err(de::Error::custom)
}

fn replacement<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<String>, D::Error> {
    Option::<String>::deserialize(deserializer).map(|given| Some(given.unwrap_or_default()))
}

/// A relabel rule that has been validated, with its defaults filled in.
pub(super) struct Rule {
    action: Action,
    source_labels: Vec<String>,
    separator: String,
    regex: Pattern,
    modulus: u64,
    target_label: String,
    replacement: String,
}

impl TryFrom<Fields> for Rule {
    type Error = String;

    fn try_from(fields: Fields) -> Result<Self, String> {
        use Action::*;
        let has_sources = fields.source_labels.is_some();
        let has_regex = fields.regex.is_some();
        let rule = Self {
            action: fields.action,
            source_labels: fields.source_labels.unwrap_or_default(),
            separator: fields.separator.unwrap_or_else(|| DEFAULT_SEPARATOR.into()),
            regex: fields.regex.map_or_else(|| DEFAULT_REGEX.parse(), Ok)?,
            modulus: fields.modulus,
            target_label: fields.target_label.unwrap_or_default(),
            replacement: fields.replacement.unwrap_or_else(|| DEFAULT_REPLACEMENT.into()),
        };
        let source_labels = ("source_labels", has_sources);
        let separator = ("separator", rule.separator != DEFAULT_SEPARATOR);
        let regex = ("regex", has_regex);
        let modulus = ("modulus", rule.modulus != 0);
        let target = ("target_label", !rule.target_label.is_empty());
        let replacement = ("replacement", rule.replacement != DEFAULT_REPLACEMENT);
        let (required, forbidden) = match rule.action {
            Keep | Drop => (vec![], vec![]),
            Replace => (vec![target], vec![]),
            HashMod => (vec![target, modulus], vec![]),
            Lowercase | Uppercase => (vec![target], vec![replacement]),
            KeepEqual | DropEqual => (vec![target], vec![separator, regex, modulus, replacement]),
            LabelMap => (vec![("replacement", !rule.replacement.is_empty())], vec![]),
            LabelDrop | LabelKeep => {
                (vec![], vec![source_labels, separator, modulus, target, replacement])
            }
        };
        let action = rule.action();
        if let Some((key, _)) = required.iter().find(|(_, given)| !given) {
            Err(format!("the action `{action}` needs `{key}`; add it to this rule"))
        } else if let Some((key, _)) = forbidden.iter().find(|(_, given)| *given) {
            Err(format!("the action `{action}` takes no `{key}`; remove it from this rule"))
        } else if rule.source_labels.iter().any(String::is_empty) {
            Err("a source label is empty; remove it from this rule".into())
        } else {
            Ok(rule)
        }
    }
}

gpupipe_model::schema!(Rule, |of| { "allOf": [of.subschema_for::<Fields>()] });

/// Parses and validates a rule. Validation happens inside serde's visitor, so that the TOML and
/// YAML parsers both report an error at this rule's position in the file.
impl<'de> Deserialize<'de> for Rule {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct Table;

        impl<'de> de::Visitor<'de> for Table {
            type Value = Rule;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str("a relabel rule")
            }

            fn visit_map<A: de::MapAccess<'de>>(self, map: A) -> Result<Rule, A::Error> {
                let fields = Fields::deserialize(MapAccessDeserializer::new(map))?;
                fields.try_into().map_err(de::Error::custom)
            }
        }

        deserializer.deserialize_map(Table)
    }
}

impl Rule {
    /// The name of the rule's action, as a config writes it.
    pub(super) fn action(&self) -> String {
        format!("{:?}", self.action).to_lowercase()
    }

    /// Whether the rule can change labels, and so make two series identical.
    pub(super) fn changes_labels(&self) -> bool {
        !matches!(self.action, Action::Keep | Action::Drop | Action::KeepEqual | Action::DropEqual)
    }

    /// Applies the rule to `labels`. Returns false if the rule drops the series.
    pub(super) fn apply(&self, labels: &mut LabelSet<'_>) -> bool {
        let input: Cow<'_, str> = match &self.source_labels[..] {
            [only] => labels.get(only).into(),
            many => {
                many.iter().map(|n| labels.get(n)).collect::<Vec<_>>().join(&self.separator).into()
            }
        };
        let value = match self.action {
            Action::Keep => return self.regex.matches(&input),
            Action::Drop => return !self.regex.matches(&input),
            Action::KeepEqual => return input == labels.get(&self.target_label),
            Action::DropEqual => return input != labels.get(&self.target_label),
            Action::HashMod => {
                let digest = u128::from_be_bytes(Md5::digest(&*input).into());
                (digest as u64 % self.modulus).to_string()
            }
            Action::Lowercase => input.chars().map(lower).collect(),
            Action::Uppercase => input.chars().map(upper).collect(),
            Action::Replace => {
                if let Some(captures) = self.regex.captures(&input) {
                    let expand = |template| self.regex.expand(template, &captures);
                    let (name, value) = (expand(&self.target_label), expand(&self.replacement));
                    labels.set(name, value);
                }
                return true;
            }
            Action::LabelMap => {
                self.map_names(labels);
                return true;
            }
            Action::LabelDrop | Action::LabelKeep => {
                labels
                    .retain(|name| self.regex.matches(name) == (self.action == Action::LabelKeep));
                return true;
            }
        };
        labels.set(self.target_label.clone(), value);
        true
    }

    /// Applies `labelmap`: copies each label whose name matches to the name that `replacement` gives.
    fn map_names(&self, labels: &mut LabelSet<'_>) {
        let copy = |(name, value): (&str, &str)| {
            let captures = self.regex.captures(name).filter(|_| !value.is_empty())?;
            Some((self.regex.expand(&self.replacement, &captures), value.to_owned()))
        };
        for (name, value) in labels.iter().filter_map(copy).collect::<Vec<_>>() {
            labels.set(name, value);
        }
    }
}

/// Lowercases as Go does, one character to one. Rust's own mapping may give several.
fn lower(c: char) -> char {
    c.to_lowercase().next().unwrap_or(c)
}

/// Uppercases as Go does, one character to one. Rust's own mapping may give several, as for `ß`.
fn upper(c: char) -> char {
    let mut full = c.to_uppercase();
    let simple = match u32::from(c) {
        // Greek letters with a subscript iota are the only ones for which Rust gives several
        // uppercase characters and Go gives one other character, so they are mapped by hand.
        code @ (0x1f80..=0x1f87 | 0x1f90..=0x1f97 | 0x1fa0..=0x1fa7) => char::from_u32(code + 8),
        code @ (0x1fb3 | 0x1fc3 | 0x1ff3) => char::from_u32(code + 9),
        _ if full.len() == 1 => full.next(),
        _ => None,
    };
    simple.unwrap_or(c)
}
