//! Keeps a watch on one GPU's profiling counters. Before Hopper, only one program on a host can use
//! the counters. So the watch can be refused or stop giving values at any time, and is restarted
//! until it works.

use std::sync::Arc;

use super::connection::Connection;
use super::library::{Code, Group, Result, Watch};
use crate::devices::{Missing, Profiling};

/// The profiling watch is restarted after this many readings in a row without a value.
const MAX_EMPTY_READINGS: u32 = 3;

#[derive(Default)]
pub(super) struct Profiler {
    watch: Option<Watch>,
    empty_readings: u32,
    /// The last known state of the counters, which is kept until a new watch gives its first
    /// values.
    state: Option<Profiling>,
}

/// The state of the profiling counters after a watch on them has failed with `code`.
fn profiling_state(code: Code) -> Profiling {
    match (code, code.into()) {
        (Code::IN_USE | Code::PROFILING_LIBRARY, _) => Profiling::InUse,
        (Code::PAUSED, _) => Profiling::Paused,
        (_, Missing::Unsupported) => Profiling::Unsupported,
        (_, Missing::NoPermission) => Profiling::NoPermission,
        _ => Profiling::Failed,
    }
}

/// Watches as many of the profiling fields `ids` as the GPU can sample together.
fn begin(
    connection: &Connection,
    group: &Arc<Group>,
    gpu: u32,
    mut ids: Vec<u16>,
) -> Result<Watch> {
    let offered = connection.engine.profiling_fields(gpu)?;
    ids.retain(|id| offered.contains(id));
    // If the GPU cannot sample all the fields together, they are dropped from the end of the list.
    // Sort the list so that the floating-point pipes (1006 to 1008) are dropped first, and the SM
    // fields last.
    ids.sort_by_key(|id| (1006..=1008).contains(id));
    while !ids.is_empty() {
        let fields = Arc::new(connection.engine.field_group(&ids)?);
        match group.watch(&fields, connection.period(), connection.retention()) {
            Err(Code::TOO_MANY_PASSES) => ids.pop(),
            watch => return watch,
        };
    }
    Err(Code::NOT_SUPPORTED)
}

impl Profiler {
    /// Returns the profiling fields to read now, and starts the watch if there is none.
    pub(super) fn fields(
        &mut self,
        connection: &Connection,
        group: &Arc<Group>,
        gpu: u32,
    ) -> Vec<u16> {
        let wanted = connection.settings.selection.ids(true);
        if wanted.is_empty() {
            return wanted;
        }
        if connection.is_paused() && self.state != Some(Profiling::Unsupported) {
            self.state = Some(Profiling::Paused);
            self.empty_readings = 0;
            return Vec::new();
        }
        if self.watch.is_none() {
            match begin(connection, group, gpu, wanted) {
                Ok(watch) => {
                    self.watch = Some(watch);
                    self.empty_readings = 0;
                }
                Err(code) => self.state = Some(profiling_state(code)),
            }
        }
        self.watch.as_ref().map(|watch| watch.fields.fields.clone()).unwrap_or_default()
    }

    /// Records whether the profiling fields had values at this reading.
    pub(super) fn record_reading(&mut self, had_values: bool) {
        self.empty_readings = if had_values { 0 } else { self.empty_readings + 1 };
        match self.empty_readings {
            0 => self.state = Some(Profiling::Up),
            1 if self.state != Some(Profiling::Up) => {}
            _ => self.state = Some(Profiling::NoData),
        }
        if self.empty_readings >= MAX_EMPTY_READINGS {
            self.restart();
        }
    }

    pub(super) fn restart(&mut self) {
        self.watch = None;
    }

    /// Records that the counters give zeros although the GPU is busy.
    pub(super) fn mark_silent(&mut self) {
        self.state = Some(Profiling::Silent);
    }

    pub(super) fn state(&self) -> Option<Profiling> {
        self.state
    }
}
