//! The sender: empties a queue into a backend, one send window at a time.
//!
//! A *send window* is the oldest blocks of the queue. If they are more than one request, they are
//! partitioned by series among *lanes*, which send concurrently. Each lane has one request in
//! flight, and the next window waits for every lane. So each series stays in order, even if the
//! number of lanes changes.

use std::collections::VecDeque;
use std::time::Duration;

use futures_util::future::join_all;
use tokio::time::Instant;

use super::block::{Block, plain_size, points};
use super::context::SenderContext;
use super::lane::{Lane, Request};
use super::queue::Next;
use super::transport::Transport;

/// The shortest time between two send windows that are not full.
const LINGER: Duration = Duration::from_millis(200);

/// The unsent part of the current send window. At a reload it passes to the next sender.
#[derive(Default)]
pub(super) struct SendWindow {
    /// The requests of each lane. No two lanes have a series in common.
    lanes: Vec<VecDeque<Request>>,
    /// Whether the window may already have reached the backend before a restart.
    is_replay: bool,
}

/// Re-encodes the blocks that were queued under another protocol or compression.
fn reencode(blocks: Vec<Block>, context: &SenderContext) -> Vec<Block> {
    let mut converted = Vec::with_capacity(blocks.len());
    for block in blocks {
        if block.packing == context.config.packing {
            converted.push(block);
            continue;
        }
        match block.repack(context.config.packing, &*context.config.encoder) {
            Ok(repacked) => {
                let cause = "they were queued for another protocol";
                context.queue.count_dropped("unsupported", block.points - points(&repacked), cause);
                converted.extend(repacked);
            }
            Err(error) => {
                let cause = format!("they cannot be encoded anew: {error}");
                context.queue.count_dropped("unsupported", block.points, &cause);
            }
        }
    }
    converted
}

/// Divides a window's blocks by series among up to `max_lanes` lanes, with one request for each.
///
/// Dividing means compressing again, so it is done only to get through a backlog.
fn partition(blocks: Vec<Block>, max_lanes: usize, request_bytes: usize) -> Vec<VecDeque<Request>> {
    let plain = plain_size(&blocks);
    // Use several lanes only if the window is over one and a half requests. A window is taken as
    // soon as it exceeds one request, so a small excess does not mean that there is a backlog.
    let is_backlog = 2 * plain > 3 * request_bytes;
    let lanes = max_lanes.min(plain.div_ceil(request_bytes));
    if !is_backlog || lanes <= 1 {
        return vec![VecDeque::from([blocks])];
    }
    let mut by_lane = vec![Vec::new(); lanes];
    for block in &blocks {
        let Some(parts) = block.by_series(lanes) else { return vec![VecDeque::from([blocks])] };
        for (lane, part) in by_lane.iter_mut().zip(parts) {
            if let Some(part) = part {
                lane.push(part);
            }
        }
    }
    by_lane.into_iter().map(|request| VecDeque::from([request])).collect()
}

/// Sends the queue's blocks, with a lane for each of `transports`. Returns once the sender is
/// stopped and the queue is empty, or once a successor has taken over the queue.
pub(super) async fn run<T: Transport>(
    context: SenderContext,
    transports: Vec<T>,
    window: &mut SendWindow,
) {
    let queue = &context.queue;
    let mut lanes: Vec<_> = transports.into_iter().map(Lane::new).collect();
    // Adapt a send window that was inherited at a reload: it may have more lanes than this sender,
    // or be encoded for another protocol.
    while window.lanes.len() > lanes.len() {
        let last = window.lanes.pop().unwrap_or_default();
        window.lanes[0].extend(last);
    }
    for request in window.lanes.iter_mut().flatten() {
        *request = reencode(std::mem::take(request), &context);
    }
    loop {
        let work = lanes.iter_mut().zip(&mut window.lanes);
        join_all(work.map(|(lane, requests)| lane.run(requests, window.is_replay, &context))).await;
        if context.retired.is_cancelled() {
            return;
        }
        window.lanes.clear();
        queue.settle();
        let is_stopping = context.stop.is_cancelled();
        let request_bytes = context.max_request_bytes();
        // With several lanes, size the window to fill each lane's request to only 7/8 of its limit,
        // because the series do not divide evenly among the lanes.
        let window_bytes =
            if lanes.len() > 1 { request_bytes / 8 * 7 * lanes.len() } else { request_bytes };
        let linger = if is_stopping { Duration::ZERO } else { LINGER };
        let changed = queue.changed.notified();
        match queue.next(request_bytes, window_bytes, linger) {
            Next::SendWindow { blocks, is_replay } => {
                let blocks = reencode(blocks, &context);
                *window =
                    SendWindow { lanes: partition(blocks, lanes.len(), request_bytes), is_replay };
                // Let other tasks run. If window after window is dropped without being sent,
                // nothing else in this loop waits, and the loop would hog the thread.
                tokio::task::yield_now().await;
            }
            Next::Wait(_) if is_stopping && queue.is_drained() => return,
            Next::Wait(until) => tokio::select! {
                () = changed => {}
                () = tokio::time::sleep_until(until.unwrap_or_else(Instant::now)), if until.is_some() => {}
                () = context.stop.cancelled(), if !is_stopping => {}
                () = context.retired.cancelled() => {}
            },
        }
    }
}
