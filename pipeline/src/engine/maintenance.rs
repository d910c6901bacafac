//! The engine's periodic work: ticks, sweeps, commits of the log, and snapshots.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use gpupipe_model::store::Sweep;
use gpupipe_model::time::SWEEP_INTERVAL;
use parking_lot::Mutex;
use tokio::time::Instant;

use super::core::{Core, run_deferred};
use super::recovery::event::Event;
use crate::component::Stop;
use crate::ticker;

/// How often processors are ticked.
const TICK: Duration = Duration::from_millis(250);
/// How often the engine wakes when it has no processor to tick and memory to spare.
const IDLE_TICK: Duration = Duration::from_secs(1);
/// How often the log is looked after: a failed write is tried again, and a due snapshot is begun.
const LOG_CHECK: Duration = Duration::from_secs(1);
/// How often events that had no output, such as most ticks, are written.
const IDLE_COMMIT: Duration = Duration::from_secs(10);

/// Does the engine's periodic work until `stop` is cancelled.
pub(super) async fn run(core: Arc<Mutex<Core>>, stop: Stop) {
    let epoch = core.lock().environment.timer_epoch;
    tokio::select! {
        biased;
        () = stop.cancelled() => {}
        () = tick(&core, epoch) => {}
        () = commit(&core, epoch) => {}
        () = note_queued_output(&core, epoch) => {}
        () = take_due_snapshots(&core, epoch) => {}
    }
}

/// Ticks the processors, and sweeps the store, for ever.
async fn tick(core: &Mutex<Core>, epoch: Instant) {
    let mut next_sweep = Instant::now() + SWEEP_INTERVAL;
    let mut period = TICK;
    loop {
        ticker::next_aligned_with(epoch, period).await;
        let deferred = {
            let mut core = core.lock();
            period = if core.is_idle() { IDLE_TICK } else { TICK };
            let now = core.environment.now();
            if Instant::now() >= next_sweep {
                next_sweep = Instant::now() + SWEEP_INTERVAL;
                core.sweep(Sweep::Periodic, now);
            }
            core.tick(now)
        };
        run_deferred(deferred);
    }
}

/// Commits the events that no output has needed yet, and those whose commit has failed, for ever.
async fn commit(core: &Mutex<Core>, epoch: Instant) {
    let mut next_commit = Instant::now() + IDLE_COMMIT;
    loop {
        ticker::next_aligned_with(epoch, LOG_CHECK).await;
        let Some(journal) = core.lock().journal() else { continue };
        if !journal.has_room() || Instant::now() >= next_commit {
            next_commit = Instant::now() + IDLE_COMMIT;
            journal.schedule_commit();
        }
    }
}

/// Logs how far the queues have the events' output, for ever. A replay then offers the exporters only
/// the output after that.
async fn note_queued_output(core: &Mutex<Core>, epoch: Instant) {
    loop {
        ticker::next_aligned_with(epoch, LOG_CHECK).await;
        let (through, receipts) = {
            let core = core.lock();
            match &core.recorder {
                Some(recorder) if recorder.last_output > recorder.queued_through => {
                    (recorder.last_output, core.all_receipts())
                }
                _ => continue,
            }
        };
        let mut is_queued = true;
        for receipt in receipts {
            is_queued &= receipt.await;
        }
        if is_queued && let Some(recorder) = &mut core.lock().recorder {
            recorder.queued_through = through;
            recorder.journal.append(&Event::Queued { through }, |_| Ok(()));
        }
    }
}

async fn take_due_snapshots(core: &Mutex<Core>, epoch: Instant) {
    loop {
        ticker::next_aligned_with(epoch, LOG_CHECK).await;
        let is_due = core.lock().is_snapshot_due();
        if is_due {
            // A failure has been logged, and makes another snapshot due.
            take_snapshot(core, false).await.ok();
        }
    }
}

/// Takes a snapshot and stores it, if there is a `state_dir`. With `is_last`, no event will follow.
pub(super) async fn take_snapshot(core: &Mutex<Core>, is_last: bool) -> io::Result<()> {
    let Some(snapshot) = core.lock().begin_snapshot(is_last) else { return Ok(()) };
    let outcome = snapshot.store().await;
    if let Some(recorder) = &mut core.lock().recorder {
        recorder.has_failed = outcome.is_err();
    }
    outcome
}
