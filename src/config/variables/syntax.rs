//! Parses and replaces the references to environment variables in one string.

/// Why a string's variables cannot be expanded.
#[derive(Debug, thiserror::Error)]
pub(crate) enum VariableError {
    #[error("this is not a reference to an environment variable")]
    Malformed,
    #[error("the environment variable {0} is not set")]
    Unset(String),
}

impl VariableError {
    /// Says what the user should change.
    pub(super) fn fix(&self) -> String {
        match self {
            Self::Malformed => "write ${NAME} or ${NAME:-default}, or $${ for a literal ${".into(),
            Self::Unset(name) => format!("set it, or give a default: ${{{name}:-value}}"),
        }
    }
}

/// Replaces each `${NAME}` and `${NAME:-default}` in `text` with the value that `lookup` gives.
pub(crate) fn substitute(
    text: &str,
    lookup: impl Fn(&str) -> Option<String>,
) -> Result<String, VariableError> {
    let mut out = String::new();
    let mut rest = text;
    while let Some((before, after)) = rest.split_once("${") {
        out.push_str(before);
        if before.ends_with('$') {
            out.push('{');
            rest = after;
            continue;
        }
        let (reference, after) = after.split_once('}').ok_or(VariableError::Malformed)?;
        let (name, default) = match reference.split_once(":-") {
            Some((name, default)) => (name, Some(default)),
            None => (reference, None),
        };
        let is_name = |byte: u8| byte.is_ascii_alphanumeric() || byte == b'_';
        if name.is_empty() || !name.bytes().all(is_name) || reference.contains("${") {
            return Err(VariableError::Malformed);
        }
        // As in a shell, the default also replaces a value that is set but empty.
        let value = lookup(name).filter(|value| !value.is_empty() || default.is_none());
        let Some(value) = value.as_deref().or(default) else {
            return Err(VariableError::Unset(name.into()));
        };
        out.push_str(value);
        rest = after;
    }
    Ok(out + rest)
}
