//! A running exporter, and the ways in which a pipeline's output reaches it.

use gpupipe_model::store::Store;
use gpupipe_model::{Batch, Timestamp};

use crate::component::{Deferred, Exporter, Stamp};
use crate::metrics::Meter;

/// How many of a stamp's low bits tell the pipelines of one event apart.
const PIPELINE_BITS: u32 = 16;

/// How the output of an event reaches the exporters.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Outlet {
    /// The event is not logged.
    Direct,
    /// The event has this number in the log `log`.
    Logged { log: u64, sequence: u64 },
    /// The event is being replayed. With `is_queued`, the queues are known to have its output.
    Replayed { log: u64, sequence: u64, is_queued: bool },
}

/// A running exporter.
pub(super) struct Destination {
    pub meter: Meter,
    pub exporter: Box<dyn Exporter>,
    /// The name of the exporter that this one has replaced.
    pub predecessor: Option<String>,
    /// Whether the exporter's queue may have output of a logged event, which a snapshot must wait for.
    pub has_logged_output: bool,
}

impl Destination {
    pub(super) fn name(&self) -> &str {
        self.meter.name()
    }

    /// Whether this is the exporter that an earlier config called `name`.
    pub(super) fn answers_to(&self, name: &str) -> bool {
        self.name() == name || self.predecessor.as_deref() == Some(name)
    }

    /// Whether the exporter's queue has had the output of the event `sequence`, or of a later one.
    pub(super) fn has_output_from(&self, log: u64, sequence: u64) -> bool {
        let last = self.exporter.last_stamp();
        last.is_some_and(|last| last.log == log && last.sequence >> PIPELINE_BITS >= sequence)
    }

    /// Gives the exporter a batch from the pipeline at `position`.
    pub(super) fn write(
        &mut self,
        batch: &Batch,
        position: usize,
        outlet: Outlet,
        store: &Store,
        now: Timestamp,
    ) -> Option<Deferred> {
        let stamp = |log, sequence: u64| Stamp {
            log,
            sequence: sequence << PIPELINE_BITS | position as u64,
        };
        self.has_logged_output |= outlet != Outlet::Direct;
        match outlet {
            Outlet::Direct => self.exporter.write(batch, store, now),
            Outlet::Logged { log, sequence } => {
                self.exporter.write_logged(batch, store, now, stamp(log, sequence))
            }
            Outlet::Replayed { is_queued: true, .. } => {
                self.exporter.absorb(batch, store, now);
                None
            }
            Outlet::Replayed { log, sequence, .. } => {
                let stamp = stamp(log, sequence);
                let last = self.exporter.last_stamp();
                if last.is_none_or(|last| last.log != log || last.sequence < stamp.sequence) {
                    self.meter.recovered().add(batch.len() as u64);
                }
                self.exporter.write_logged(batch, store, now, stamp)
            }
        }
    }
}
