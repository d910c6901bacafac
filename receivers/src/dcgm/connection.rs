//! The state that a DCGM session shares with its probes, and the state that outlives a session.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicI64, AtomicU32, Ordering::Relaxed};
use std::time::Duration;

use parking_lot::Mutex;

use super::library::{Engine, FieldGroup};
use super::selection::Selection;
use super::values::now_micros;
use crate::devices::XidInbox;

/// DCGM as a [`Driver`](crate::devices::Driver): how to reach it, and what to read.
#[derive(Clone)]
pub(super) struct Dcgm {
    pub library: Option<PathBuf>,
    pub host: String,
    pub interval: Duration,
    pub timeout: Duration,
    pub selection: Arc<Selection>,
    pub history: Arc<History>,
}

/// The state that is kept from one connection to the next.
#[derive(Default)]
pub(super) struct History {
    /// Whether the host engine gives only old or blank values. Only a fresh value clears the flag,
    /// since a stalled engine still accepts connections.
    pub stalled: AtomicBool,
    /// The number of reconnections since the engine stalled.
    pub reconnections: AtomicU32,
    /// How far each GPU's XIDs have been read, by DCGM's GPU id.
    pub xids: Mutex<HashMap<u32, XidCursor>>,
}

/// The time and code of the newest XID sample that has been read from a GPU.
#[derive(Clone, Copy)]
pub(super) struct XidCursor {
    pub micros: i64,
    pub code: u32,
}

impl Default for XidCursor {
    /// Starts reading XIDs from the present time, so that XIDs that a host engine saw earlier are
    /// not counted.
    fn default() -> Self {
        Self { micros: now_micros(), code: 0 }
    }
}

/// One connection to a host engine, shared by the probes of a session.
pub(super) struct Connection {
    pub settings: Dcgm,
    pub engine: Arc<Engine>,
    /// The fields that need no profiling counters. Profiling fields are watched separately, since
    /// a watch on them can fail.
    pub basic: Vec<Arc<FieldGroup>>,
    pub xids: Arc<FieldGroup>,
    pub paused: AtomicBool,
    pub broken: AtomicBool,
    pub inbox: XidInbox,
    /// The ids of the GPUs that the engine lists now. DCGM 4 leaves out a GPU that is lost.
    pub listed: Mutex<Vec<u32>>,
    /// The time of the newest value of any GPU, in microseconds since 1970.
    pub newest: AtomicI64,
}

impl Connection {
    /// How often DCGM samples: a little under the interval, so that each reading finds a new
    /// sample.
    pub(super) fn period(&self) -> Duration {
        self.settings.interval.mul_f64(0.9)
    }

    /// How long DCGM keeps samples: long enough that XIDs outlast a slow reading.
    pub(super) fn retention(&self) -> Duration {
        4 * (self.settings.interval + self.settings.timeout)
    }

    pub(super) fn is_paused(&self) -> bool {
        self.paused.load(Relaxed)
    }
}
