//! The references in one string.

/// The error is a cause and a fix.
pub(crate) fn substitute(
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
