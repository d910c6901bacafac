//! Each component's last warning or error, for the status page.
//!
//! Only the log records messages here, so the page shows only what the log does, which holds no
//! secret.

use std::collections::VecDeque;

use gpupipe_model::Timestamp;
use gpupipe_pipeline::metrics::Role;
use parking_lot::Mutex;
use serde::Serialize;

const MAX_COMPONENTS: usize = 256;
const MAX_MESSAGE_BYTES: usize = 1000;

/// A warning or error as the JSON API shows it.
#[derive(Clone, Serialize)]
pub(crate) struct LastError {
    /// When the message was logged, in milliseconds since 1970.
    time: u64,
    message: String,
}

struct Entry {
    role: Option<Role>,
    component: String,
    error: LastError,
}

/// The last error of each component, newest first.
static ERRORS: Mutex<VecDeque<Entry>> = Mutex::new(VecDeque::new());

/// Makes `message` the last error of `component`. With no `role`, the message is shown for any
/// component of that name.
pub fn record(role: Option<Role>, component: &str, message: &str) {
    let message = message[..message.floor_char_boundary(MAX_MESSAGE_BYTES)].into();
    let error = LastError { time: Timestamp::now().millis(), message };
    let mut errors = ERRORS.lock();
    errors.retain(|entry| entry.role != role || entry.component != component);
    errors.truncate(MAX_COMPONENTS - 1);
    errors.push_front(Entry { role, component: component.into(), error });
}

/// The last warning or error that a component logged.
pub(crate) fn last_error(role: Role, component: &str) -> Option<LastError> {
    let errors = ERRORS.lock();
    let found = errors.iter().find(|entry| {
        entry.component == component && (entry.role.is_none() || entry.role == Some(role))
    });
    found.map(|entry| entry.error.clone())
}
