//! Each component's last warning or error, for the status page.
//!
//! A line is a component's if it begins with ``receiver `name`: ``, or the like. So the page shows only
//! what the log does, which holds no secret.

use std::collections::VecDeque;

use gpupipe_model::Timestamp;
use gpupipe_pipeline::metrics::Role;
use parking_lot::Mutex;
use serde::Serialize;

const MAX_COMPONENTS: usize = 256;
const MAX_BYTES: usize = 1000;

#[derive(Clone, Serialize)]
pub(crate) struct LastError {
    /// In milliseconds since 1970.
    time: u64,
    message: String,
}

/// The newest first. A listener does not say its role.
static ERRORS: Mutex<VecDeque<(Option<Role>, String, LastError)>> = Mutex::new(VecDeque::new());

/// The role and name of a line's component, and the rest of the line.
pub(super) fn about(line: &str) -> Option<(Option<Role>, &str, &str)> {
    let (word, rest) = line.split_once('`')?;
    let mut roles = [Role::Receiver, Role::Processor, Role::Exporter].into_iter();
    let role = roles.find(|role| word.strip_suffix(' ') == Some(role.word()));
    let (name, rest) = rest.split_once("`: ")?;
    (role.is_some() || word.is_empty()).then_some((role, name, rest))
}

pub(super) fn note(line: &str) {
    let Some((role, name, rest)) = about(line) else { return };
    let message = rest[..rest.floor_char_boundary(MAX_BYTES)].into();
    let mut errors = ERRORS.lock();
    errors.retain(|own| (own.0, &*own.1) != (role, name));
    errors.truncate(MAX_COMPONENTS - 1);
    errors.push_front((role, name.into(), LastError { time: Timestamp::now().millis(), message }));
}

pub(crate) fn last_error(role: Role, name: &str) -> Option<LastError> {
    let errors = ERRORS.lock();
    let found = errors.iter().find(|own| own.0.is_none_or(|own| own == role) && own.1 == name);
    found.map(|own| own.2.clone())
}
