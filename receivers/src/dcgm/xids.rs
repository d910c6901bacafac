//! XIDs from DCGM, which keeps each as a sample of one field, on the GPU or the MIG instance that
//! had it.

use std::time::{Duration, Instant};

use super::abi::Entity;
use super::library::{Code, Result, Watch};
use super::session::Connection;
use super::values::{between, now_micros, number};
use crate::devices::{Inbox, Sighting};

pub(super) const FIELD: u16 = 230;
/// DCGM takes one event a second for the whole node, and stamps each as it does. In a burst, an
/// event can be this much older than its stamp.
const LAG: Duration = Duration::from_secs(600);

/// The time of the newest sample that has been read, and its code.
#[derive(Clone, Copy)]
pub(super) struct Cursor(i64, u32);

impl Default for Cursor {
    /// What a host engine saw before now is not counted.
    fn default() -> Self {
        Self(now_micros(), 0)
    }
}

/// DCGM takes three codes from the kernel log as well as from NVML, and so can have one event twice.
/// A GPU falls off the bus only once, and firmware requests time out six seconds apart.
fn is_double(code: u32, apart: Duration) -> bool {
    match code {
        79 => apart < Duration::from_secs(60),
        119 | 120 => apart < Duration::from_secs(3),
        _ => false,
    }
}

pub(super) fn read(connection: &Connection, watch: &Watch, gpu: Entity, uuid: &str) -> Result<()> {
    let cursors = &connection.settings.past.xids;
    let mut cursor = *cursors.lock().entry(gpu.id).or_default();
    let (after, mut samples) = (cursor.0, Vec::new());
    let mut take = |micros, code: std::result::Result<f64, _>| {
        if let Ok(code @ 1.0..=65_535.0) = code
            && micros > after
            && samples.len() < Inbox::ROUND
        {
            samples.push((micros, code as u32));
        }
    };
    match watch
        .since(after.saturating_add(1), &mut |v| take(v.micros, number(v.kind, v.status, &v.bytes)))
    {
        // Then only the last of a round's events can be had.
        Err(Code::NOT_SUPPORTED) => {
            connection
                .engine
                .latest(gpu, &[FIELD], false)?
                .iter()
                .for_each(|v| take(v.micros, v.number()));
        }
        status => status?,
    }
    samples.sort_unstable();
    samples.dedup();
    for (micros, code) in samples {
        let Cursor(before, last_code) = std::mem::replace(&mut cursor, Cursor(micros, code));
        if code != last_code || !is_double(code, between(before, micros)) {
            let (now, age) = (Instant::now(), between(micros, now_micros()));
            connection
                .inbox
                .put(uuid, Sighting::since(now.checked_sub(age + LAG).unwrap_or(now), code));
        }
    }
    cursors.lock().insert(gpu.id, cursor);
    Ok(())
}
