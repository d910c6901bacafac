//! Reads XIDs from DCGM, which stores each XID as a sample of one field, on the GPU or MIG instance
//! where the XID happened.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::abi::Entity;
use super::connection::{Connection, XidCursor};
use super::library::{Code, Result, Watch};
use super::values::{between, now_micros, number};
use crate::devices::{Identity, Missing, XidEvent, XidInbox};

pub(super) const FIELD: u16 = 230;
/// How much older an XID can be than its timestamp. DCGM takes in one event a second for the whole
/// node and stamps each event only then, so in a burst the stamps lag.
const LAG: Duration = Duration::from_secs(600);

/// Whether two samples with the same code, this far apart, are one event. DCGM takes three codes
/// from the kernel log as well as from NVML, and so can record an event twice. A GPU falls off the
/// bus (79) only once, and firmware requests (119, 120) time out six seconds apart.
fn is_duplicate(code: u32, apart: Duration) -> bool {
    match code {
        79 => apart < Duration::from_secs(60),
        119 | 120 => apart < Duration::from_secs(3),
        _ => false,
    }
}

/// Puts a GPU's XIDs since the last call in the connection's inbox.
pub(super) fn read(
    connection: &Connection,
    watch: &Watch,
    gpu: Entity,
    card: &Arc<Identity>,
) -> Result<()> {
    let cursors = &connection.settings.history.xids;
    let mut cursor = *cursors.lock().entry(gpu.id).or_default();
    let after = cursor.micros;
    let mut samples = Vec::new();
    let mut take = |micros, code: std::result::Result<f64, Missing>| {
        if let Ok(code @ 1.0..=65_535.0) = code
            && micros > after
            && samples.len() < XidInbox::MAX_PER_READING
        {
            samples.push((micros, code as u32));
        }
    };
    let status = watch.since(after.saturating_add(1), &mut |value| {
        take(value.micros, number(value.kind, value.status, &value.bytes));
    });
    match status {
        // This DCGM cannot list a field's past samples, so read the newest sample. Only the last
        // XID of each interval is then seen.
        Err(Code::NOT_SUPPORTED) => {
            for value in connection.engine.latest(gpu, &[FIELD], false)? {
                take(value.micros, value.number());
            }
        }
        status => status?,
    }
    samples.sort_unstable();
    samples.dedup();
    for (micros, code) in samples {
        let previous = std::mem::replace(&mut cursor, XidCursor { micros, code });
        if code == previous.code && is_duplicate(code, between(previous.micros, micros)) {
            continue;
        }
        let now = Instant::now();
        let age = between(micros, now_micros());
        let earliest = now.checked_sub(age + LAG).unwrap_or(now);
        connection.inbox.put(card, XidEvent::since(earliest, code));
    }
    cursors.lock().insert(gpu.id, cursor);
    Ok(())
}
