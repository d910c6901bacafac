//! XIDs from DCGM, which keeps each as a sample of one field.

use std::time::{Duration, Instant};

use super::abi::Entity;
use super::library::{Code, Engine, Result, Watch};
use super::values::{between, now_micros, number};
use crate::devices::{Inbox, Sighting};

pub(super) const FIELD: u16 = 230;
/// DCGM takes these from the kernel log as well as from NVML, and so can have one event twice.
const DOUBLED: [u32; 3] = [79, 119, 120];
const DOUBLE_WITHIN: Duration = Duration::from_secs(1);

pub(super) struct Xids {
    /// The time of the newest sample that has been read, and its code.
    last: (i64, u32),
}

impl Xids {
    /// What a host engine saw before now is not counted.
    pub(super) fn new() -> Self {
        Self { last: (now_micros(), 0) }
    }

    pub(super) fn read(
        &mut self,
        engine: &Engine,
        watch: &Watch,
        gpu: Entity,
        inbox: &Inbox,
    ) -> Result<()> {
        let (after, mut samples) = (self.last.0, Vec::new());
        let mut take = |micros, code: std::result::Result<f64, _>| {
            if let Ok(code @ 1.0..=65_535.0) = code
                && micros > after
                && samples.len() < 8 * Inbox::ROOM
            {
                samples.push((micros, code as u32));
            }
        };
        match watch.since(after.saturating_add(1), &mut |v| {
            take(v.micros, number(v.kind, v.status, &v.bytes))
        }) {
            // Then only the last of a round's events can be had.
            Err(Code::NOT_SUPPORTED) => {
                engine
                    .latest(gpu, &[FIELD], false)?
                    .iter()
                    .for_each(|v| take(v.micros, v.number()));
            }
            status => status?,
        }
        // An instance's event is also its GPU's.
        samples.sort_unstable();
        samples.dedup();
        for (micros, code) in samples {
            let (before, last_code) = std::mem::replace(&mut self.last, (micros, code));
            if !(DOUBLED.contains(&code)
                && code == last_code
                && between(before, micros) < DOUBLE_WITHIN)
            {
                let now = Instant::now();
                let at = now.checked_sub(between(micros, now_micros())).unwrap_or(now);
                inbox.put(Sighting { code, from: at, to: at, harmless: false });
            }
        }
        Ok(())
    }
}
