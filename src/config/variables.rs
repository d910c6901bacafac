//! `${VAR}` and `${VAR:-default}` in strings. This runs after parsing, so a value can neither
//! change the file's structure nor shift the place of an error.

use toml::de::DeValue;

use super::Value;
use super::diagnostic::Diagnostic;

/// Expands every string in `value`, except under its `literal_keys`.
pub(super) fn expand(value: &mut Value<'_>, literal_keys: &[&str]) -> Result<(), Diagnostic> {
    let span = value.span();
    match value.get_mut() {
        DeValue::String(text) => {
            let expanded = substitute(text, |name| std::env::var(name).ok());
            *text = expanded.map_err(|(cause, fix)| Diagnostic::new(span, cause, fix))?.into();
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

/// The error is a cause and a fix.
fn substitute(
    text: &str,
    lookup: impl Fn(&str) -> Option<String>,
) -> Result<String, (String, String)> {
    let (mut out, mut rest) = (String::new(), text);
    while let Some((before, after)) = rest.split_once("${") {
        out.push_str(before);
        if before.ends_with('$') {
            out.push('{');
            rest = after;
            continue;
        }
        let malformed = || {
            let fix = "write ${NAME} or ${NAME:-default}, or $${ for a literal ${";
            ("this is not a reference to an environment variable".to_owned(), fix.to_owned())
        };
        let (reference, after) = after.split_once('}').ok_or_else(malformed)?;
        let (name, default) =
            reference.split_once(":-").map_or((reference, None), |(n, d)| (n, Some(d)));
        let is_name = |byte: u8| byte.is_ascii_alphanumeric() || byte == b'_';
        if name.is_empty() || !name.bytes().all(is_name) || reference.contains("${") {
            return Err(malformed());
        }
        // As in a shell, the default also stands in for an empty value.
        let value = lookup(name).filter(|value| !value.is_empty() || default.is_none());
        out.push_str(value.as_deref().or(default).ok_or_else(|| {
            let fix = format!("set it, or give a default: ${{{name}:-value}}");
            (format!("the environment variable {name} is not set"), fix)
        })?);
        rest = after;
    }
    Ok(out + rest)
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
