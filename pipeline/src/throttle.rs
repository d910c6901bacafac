//! Keeps a repeated failure from flooding the log. The metrics still count every failure.

use std::time::{Duration, Instant};

use parking_lot::Mutex;

const PERIOD: Duration = Duration::from_secs(60);

/// Lets one message through each minute.
#[derive(Debug, Default)]
pub struct Throttle {
    last: Mutex<Option<Instant>>,
}

impl Throttle {
    /// Whether the caller should log now.
    pub fn allows(&self) -> bool {
        let mut last = self.last.lock();
        let due = last.is_none_or(|last| last.elapsed() >= PERIOD);
        if due {
            *last = Some(Instant::now());
        }
        due
    }
}
