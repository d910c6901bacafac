//! Limits how often warnings and errors are written, as the last guard against a flood. A component
//! that expects a failure to repeat also has its own throttle.

use std::cell::Cell;
use std::hash::Hash;
use std::time::{Duration, Instant};

use ahash::{HashMap, RandomState};
use parking_lot::Mutex;
use tracing::span::{Attributes, Id, Record};
use tracing::{Event, Level, Subscriber, callsite};
use tracing_subscriber::layer::{Context, Layer};
use tracing_subscriber::registry::LookupSpan;

use super::component::{Component, message_and_fields};

const PERIOD: Duration = Duration::from_secs(60);
/// The most times in a period that a line with the same component, message and fields is written.
const MAX_REPEATS: usize = 3;
/// The most lines in a period that one log statement writes.
const MAX_LINES: usize = 100;

thread_local! {
    /// The count of left-out lines for the event that this thread is writing. A layer cannot add a
    /// field to an event, so the flood filter passes the count to the formatter here.
    static LEFT_OUT: Cell<u64> = const { Cell::new(0) };
}

/// Returns how many similar lines were left out before the event that is being written, if any were.
pub(super) fn take_left_out() -> Option<u64> {
    Some(LEFT_OUT.take()).filter(|&count| count > 0)
}

/// A layer that passes events on to the log's output, except those below `--log-level` and the
/// warnings and errors that repeat too often.
///
/// This wraps the output because a per-layer `Filter` that refuses events by their fields trips a
/// debug assertion in tracing-subscriber 0.3.
pub(super) struct FloodFilter<L> {
    output: L,
    level: Level,
    limiter: Mutex<RateLimiter<callsite::Identifier>>,
}

impl<L> FloodFilter<L> {
    pub(super) fn new(output: L, level: Level) -> Self {
        Self { output, level, limiter: Mutex::default() }
    }
}

impl<S: Subscriber + for<'a> LookupSpan<'a>, L: Layer<S>> Layer<S> for FloodFilter<L> {
    fn on_new_span(&self, attributes: &Attributes<'_>, id: &Id, context: Context<'_, S>) {
        self.output.on_new_span(attributes, id, context);
    }

    fn on_record(&self, id: &Id, values: &Record<'_>, context: Context<'_, S>) {
        self.output.on_record(id, values, context);
    }

    fn on_event(&self, event: &Event<'_>, context: Context<'_, S>) {
        // In `tracing`, a greater level is less severe.
        let level = *event.metadata().level();
        if level > self.level {
            return;
        }
        if level <= Level::WARN {
            let line = (Component::of(context.event_scope(event)), message_and_fields(event));
            let statement = event.metadata().callsite();
            let admitted = self.limiter.lock().admit(statement, line, Instant::now());
            let Some(left_out) = admitted else { return };
            LEFT_OUT.set(left_out);
        }
        self.output.on_event(event, context);
    }
}

/// What one log statement has written in the current period.
struct Window {
    start: Instant,
    /// The hash of each line that has been written since `start`.
    written: Vec<u64>,
    left_out: u64,
}

/// Counts lines for each log statement. The number of statements in the code bounds its memory.
struct RateLimiter<Statement> {
    windows: HashMap<Statement, Window>,
    hasher: RandomState,
}

impl<Statement> Default for RateLimiter<Statement> {
    fn default() -> Self {
        Self { windows: HashMap::default(), hasher: RandomState::new() }
    }
}

impl<Statement: Eq + Hash> RateLimiter<Statement> {
    /// Returns `None` if `line` must be left out. Otherwise returns how many lines of the same
    /// statement have been left out since the statement's last written line.
    fn admit(&mut self, statement: Statement, line: impl Hash, now: Instant) -> Option<u64> {
        let hash = self.hasher.hash_one(line);
        let empty = Window { start: now, written: Vec::new(), left_out: 0 };
        let window = self.windows.entry(statement).or_insert(empty);
        if now.duration_since(window.start) >= PERIOD {
            window.start = now;
            window.written.clear();
        }
        let repeats = window.written.iter().filter(|&&written| written == hash).count();
        if repeats >= MAX_REPEATS || window.written.len() >= MAX_LINES {
            window.left_out += 1;
            return None;
        }
        window.written.push(hash);
        Some(std::mem::take(&mut window.left_out))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flood_is_cut_short_and_counted_and_silences_nothing_else() {
        let mut limiter = RateLimiter::default();
        let start = Instant::now();
        assert_eq!((0..1000).filter_map(|_| limiter.admit('a', "same", start)).count(), 3);
        assert_eq!(limiter.admit('a', "other", start), Some(997));
        assert_eq!((0..1000).filter_map(|line| limiter.admit('b', line, start)).count(), 100);
        assert_eq!(limiter.admit('c', "same", start), Some(0));
        assert_eq!(limiter.admit('b', "later", start + PERIOD), Some(900));
    }
}
