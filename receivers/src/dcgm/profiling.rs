//! One GPU's watch on the profiling counters. Before Hopper they have one owner on the whole host,
//! so the watch can be refused or go quiet at any time, and is begun again until it works.

use std::sync::Arc;

use super::library::{Code, Group, Result, Watch};
use super::session::Connection;
use crate::devices::{Missing, Profiling};

/// Rounds without a value, after which the watch is begun again.
const PATIENCE: u32 = 3;

#[derive(Default)]
pub(super) struct Profiler {
    watch: Option<Watch>,
    quiet_rounds: u32,
    /// Stands while a new watch has yet to give its first values.
    state: Option<Profiling>,
}

fn why_not(code: Code) -> Profiling {
    match (code, code.into()) {
        (Code::IN_USE | Code::PROFILING_LIBRARY, _) => Profiling::InUse,
        (Code::PAUSED, _) => Profiling::Paused,
        (_, Missing::Unsupported) => Profiling::Unsupported,
        (_, Missing::Denied) => Profiling::NoPermission,
        _ => Profiling::Failed,
    }
}

fn begin(
    connection: &Connection,
    group: &Arc<Group>,
    gpu: u32,
    mut ids: Vec<u16>,
) -> Result<Watch> {
    let offered = connection.engine.profiling_fields(gpu)?;
    ids.retain(|id| offered.contains(id));
    // When the hardware cannot take them all, the FP pipes go first, and the SM figures last.
    ids.sort_by_key(|id| (1006..=1008).contains(id));
    while !ids.is_empty() {
        let fields = Arc::new(connection.engine.field_group(&ids)?);
        match group.watch(&fields, connection.period(), connection.keep()) {
            Err(Code::TOO_MANY_PASSES) => ids.pop(),
            watch => return watch,
        };
    }
    Err(Code::NOT_SUPPORTED)
}

impl Profiler {
    /// The fields to read this round.
    pub(super) fn fields(
        &mut self,
        connection: &Connection,
        group: &Arc<Group>,
        gpu: u32,
    ) -> Vec<u16> {
        let wanted = connection.settings.selection.ids(true);
        if wanted.is_empty() {
            return wanted;
        } else if connection.is_paused() && self.state != Some(Profiling::Unsupported) {
            (self.state, self.quiet_rounds) = (Some(Profiling::Paused), 0);
            return Vec::new();
        } else if self.watch.is_none() {
            match begin(connection, group, gpu, wanted) {
                Ok(watch) => (self.watch, self.quiet_rounds) = (Some(watch), 0),
                Err(code) => self.state = Some(why_not(code)),
            }
        }
        self.watch.as_ref().map(|watch| watch.fields.fields.clone()).unwrap_or_default()
    }

    /// Notes whether the fields that were read had values.
    pub(super) fn note(&mut self, had_values: bool) {
        self.quiet_rounds = if had_values { 0 } else { self.quiet_rounds + 1 };
        match self.quiet_rounds {
            0 => self.state = Some(Profiling::Up),
            1 if self.state != Some(Profiling::Up) => {}
            _ => self.state = Some(Profiling::NoData),
        }
        if self.quiet_rounds >= PATIENCE {
            self.restart();
        }
    }

    pub(super) fn restart(&mut self) {
        self.watch = None;
    }

    /// For counters that give values, though not true ones.
    pub(super) fn mark_silent(&mut self) {
        self.state = Some(Profiling::Silent);
    }

    pub(super) fn state(&self) -> Option<Profiling> {
        self.state
    }
}
