//! Expands `${VAR}` and `${VAR:-default}` in the config's strings. Expansion runs after parsing, so a
//! variable can neither change the file's structure nor shift the position of an error.

pub(crate) mod syntax;

use syntax::substitute;
use toml::de::DeValue;

use super::diagnostic::Diagnostic;
use super::value::Value;

/// Expands every string in `value`, except under its `literal_keys`.
pub(super) fn expand(value: &mut Value<'_>, literal_keys: &[&str]) -> Result<(), Diagnostic> {
    let span = value.span();
    match value.get_mut() {
        DeValue::String(text) => {
            let expanded = substitute(text, |name| std::env::var(name).ok());
            *text = expanded
                .map_err(|error| Diagnostic::new(span, error.to_string(), error.fix()))?
                .into();
            Ok(())
        }
        DeValue::Array(items) => items.iter_mut().try_for_each(|item| expand(item, &[])),
        DeValue::Table(table) => table
            .iter_mut()
            .filter(|(key, _)| !literal_keys.contains(&key.get_ref().as_ref()))
            .try_for_each(|(_, item)| expand(item, &[])),
        _ => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn substitutes_as_a_shell_does() {
        let lookup = |name: &str| match name {
            "SET" => Some("${SET}\"".to_owned()),
            "EMPTY" => Some(String::new()),
            _ => None,
        };
        for (text, expected) in [
            ("a${SET}b", Some("a${SET}\"b")),
            ("${UNSET:-http://h:1}|${EMPTY:-d}|${EMPTY}|${UNSET:-}", Some("http://h:1|d||")),
            ("$SET $${SET} $", Some("$SET ${SET} $")),
            ("${UNSET}", None),
            ("${SET", None),
            ("${env:SET}", None),
            ("${UNSET:-${SET}}", None),
        ] {
            assert_eq!(substitute(text, lookup).ok().as_deref(), expected, "{text}");
        }
    }
}
