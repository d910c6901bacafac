//! Makes the processors' state exact across a crash, by an input log and a snapshot.
//!
//! Everything that changes the state is an [event](event::Event): a batch, a tick, a pause, a sweep
//! or a reload. The [`journal`] numbers each event and appends it to a [segment](segment) of the log.
//! From time to time a [`snapshot`] of all state begins a new segment, and replaces the older files.
//! A start loads the snapshot and [replays](replay) the log.
//!
//! Invariants:
//! - No output leaves before its event is durable. So recovered state is never older than what a
//!   backend has, and no counter falls.
//! - A request is acknowledged once its event is durable in a log that has a snapshot, and the queues
//!   have its output.
//! - A snapshot is stored only once the queues have the output of all events before it.
//! - State that cannot be recovered whole is not recovered at all. Counters then begin from 0, which
//!   counts nothing twice.

pub(super) mod checkpoint_v1;
pub(super) mod event;
mod files;
pub(super) mod journal;
pub(super) mod replay;
mod segment;
pub(super) mod snapshot;
mod snapshot_file;
