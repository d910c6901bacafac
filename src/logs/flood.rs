//! The last guard against a flood of warnings. Components that expect a failure to repeat have a
//! throttle of their own.

use std::hash::Hash;
use std::time::{Duration, Instant};

use ahash::{HashMap, RandomState};

const PERIOD: Duration = Duration::from_secs(60);
/// In a period, of one text, and from one place in the code.
const MAX_REPEATS: usize = 3;
const MAX_LINES: usize = 100;

struct Gate {
    opened: Instant,
    /// The hashes of the lines that have passed since.
    passed: Vec<u64>,
    left_out: u64,
}

/// A gate for each place in the code, which bounds their number.
pub(super) struct Gates<Place>(HashMap<Place, Gate>, RandomState);

impl<Place> Default for Gates<Place> {
    fn default() -> Self {
        Self(HashMap::default(), RandomState::new())
    }
}

impl<Place: Eq + Hash> Gates<Place> {
    /// If the line may be written, how many from its place were left out before it.
    pub(super) fn pass(&mut self, place: Place, line: &str, now: Instant) -> Option<u64> {
        let hash = self.1.hash_one(line);
        let gate = self.0.entry(place).or_insert(Gate { opened: now, passed: vec![], left_out: 0 });
        if now.duration_since(gate.opened) >= PERIOD {
            gate.opened = now;
            gate.passed.clear();
        }
        let repeats = gate.passed.iter().filter(|&&own| own == hash).count();
        if repeats >= MAX_REPEATS || gate.passed.len() >= MAX_LINES {
            gate.left_out += 1;
            return None;
        }
        gate.passed.push(hash);
        Some(std::mem::take(&mut gate.left_out))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flood_is_cut_short_and_counted_and_silences_nothing_else() {
        let (mut gates, start) = (Gates::default(), Instant::now());
        assert_eq!((0..1000).filter_map(|_| gates.pass('a', "same", start)).count(), 3);
        assert_eq!(gates.pass('a', "other", start), Some(997));
        assert_eq!((0..1000).filter_map(|n| gates.pass('b', &n.to_string(), start)).count(), 100);
        assert_eq!(gates.pass('c', "same", start), Some(0));
        assert_eq!(gates.pass('b', "later", start + PERIOD), Some(900));
    }
}
