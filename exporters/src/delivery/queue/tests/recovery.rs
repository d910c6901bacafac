//! Tests of stamps, stored samples and deleted files across restarts.

use gpupipe_pipeline::disk::Folder;

use super::*;
use crate::delivery::queue::CURSOR;

const SYNCED: Limits = Limits { fsync: true, ..ROOMY };

fn stamp(sequence: u64) -> Stamp {
    Stamp { log: 7, sequence }
}

/// Queues a logged batch of one block, whose sequence number is `number`.
fn write(state: &mut State, number: usize) {
    let block = block(number, 24);
    let position = state.reserve(block.points, 0);
    state.stamp(stamp(number as u64));
    state.fill(position, Some(block), u64::MAX);
}

fn sync(state: &mut State) {
    let (sync, position) = state.begin_sync().unwrap();
    state.end_sync(sync(), position);
}

fn deliver(state: &mut State) -> Vec<Block> {
    let mut all = Vec::new();
    while !state.is_drained() {
        let blocks = state.take(usize::MAX);
        state.account(blocks.iter().map(|block| block.points).sum());
        state.settle();
        all.extend(blocks);
    }
    all
}

fn numbers(blocks: &[Block]) -> Vec<usize> {
    blocks.iter().map(number).collect()
}

fn last_stamp(state: &State) -> Option<u64> {
    state.stamps.recovered.map(|stamp| stamp.sequence)
}

#[test]
fn a_stamp_outlasts_delivery_and_clean_stops() {
    let disk = Disk::default();
    let mut state = open(SYNCED, &disk);
    write(&mut state, 3);
    assert_eq!(last_stamp(&state), None, "only an earlier process's stamps count");
    deliver(&mut state);
    for _ in 0..2 {
        state.close();
        state = open(SYNCED, &disk);
        assert_eq!((last_stamp(&state), state.points()), (Some(3), 0));
    }
    assert!(!state.stamps.was_queued(Stamp { log: 8, sequence: 1 }));
}

#[test]
fn stamps_outlast_the_loss_of_the_cursor() {
    let disk = Disk::default();
    let mut state = open(SYNCED, &disk);
    write(&mut state, 3);
    deliver(&mut state);
    state.close();
    state = open(SYNCED, &disk);
    write(&mut state, 4);
    sync(&mut state);
    disk.0.lock().files.remove(CURSOR).unwrap();
    assert_eq!(last_stamp(&open(SYNCED, &disk)), Some(4));
}

#[test]
fn unsynced_records_behind_a_hole_are_neither_believed_nor_sent() {
    for (is_synced, stamp, sent, damaged) in [(false, 0, &[0][..], 0), (true, 2, &[0, 2], 2)] {
        let disk = Disk::default();
        let mut state = open(SYNCED, &disk);
        write(&mut state, 0);
        sync(&mut state);
        write(&mut state, 1);
        write(&mut state, 2);
        if is_synced {
            sync(&mut state);
        }
        disk.0.lock().files.values().next().unwrap().lock().bytes[HEADER_BYTES + 30] ^= 1;
        state = open(SYNCED, &disk);
        assert_eq!(last_stamp(&state), Some(stamp));
        assert_eq!((&numbers(&deliver(&mut state))[..], state.events.damaged), (sent, damaged));
    }
}

#[test]
fn a_withdrawn_batch_and_those_behind_it_leave_no_trace() {
    let disk = Disk::default();
    let mut state = open(SYNCED, &disk);
    write(&mut state, 0);
    let position = state.reserve(5, 0);
    state.stamp(stamp(1));
    write(&mut state, 2);
    state.withdraw(position);
    assert_eq!(numbers(&deliver(&mut state)), [0]);
    state.close();
    state = open(SYNCED, &disk);
    assert_eq!((last_stamp(&state), state.points()), (Some(0), 0));
}

#[test]
fn nothing_is_acknowledged_into_a_deleted_file() {
    for limits in [ROOMY, SYNCED] {
        let disk = Disk::default();
        let mut state = open(limits, &disk);
        write(&mut state, 0);
        state.close();
        state = open(limits, &disk);
        write(&mut state, 1);
        state.begin_sync().into_iter().for_each(|(sync, end)| state.end_sync(sync(), end));
        let acknowledged = state.ack_position();

        // The write and its sync still succeed, but no file can be created.
        disk.0.lock().files.clear();
        let changes = disk.0.lock().changes;
        disk.0.lock().failing = changes + 1 + usize::from(limits.fsync)..changes + 100;
        write(&mut state, 2);
        state.begin_sync().into_iter().for_each(|(sync, end)| state.end_sync(sync(), end));
        assert!(state.ack_position() == acknowledged && !state.has_room(u64::MAX));

        disk.0.lock().failing = 0..0;
        state.mend();
        assert!(state.ack_position() == state.end() && state.has_room(u64::MAX));
        assert_eq!(numbers(&deliver(&mut open(limits, &disk))), [0, 1, 2]);
    }
}

#[test]
fn a_deleted_file_that_cannot_be_written_again_stops_blocking_once_it_is_delivered() {
    let disk = Disk::default();
    let mut state = open(ROOMY, &disk);
    write(&mut state, 0);
    disk.0.lock().files.clear();
    disk.0.lock().failing = 0..1000;
    state.mend();
    assert!(!state.has_room(u64::MAX));
    assert_eq!(numbers(&deliver(&mut state)), [0]);
    state.mend();
    assert!(state.has_room(u64::MAX));
}

/// A disk with the files of a queue in `tests/samples`.
fn sample(name: &str) -> Disk {
    let disk = Disk::default();
    let path = format!("{}/../tests/samples/{name}", env!("CARGO_MANIFEST_DIR"));
    for entry in std::fs::read_dir(path).unwrap().map(Result::unwrap) {
        let file = disk.open(entry.file_name().to_str().unwrap(), true).unwrap();
        file.write(0, &[&std::fs::read(entry.path()).unwrap()]).unwrap();
    }
    disk
}

/// Each sample has six blocks of three points, of which the first is delivered. The batches of
/// version 2 have the sequence numbers 1 to 6.
#[test]
fn the_stored_samples_open_whole_and_take_new_records() {
    for (name, stamp) in [("queue-v1", None), ("queue-v2", Some(6))] {
        let disk = sample(name);
        let mut state = open(SYNCED, &disk);
        assert_eq!((last_stamp(&state), state.points()), (stamp, 15));
        write(&mut state, 9);
        state = open(SYNCED, &disk);
        let blocks = deliver(&mut state);
        assert_eq!((last_stamp(&state), state.events.damaged, blocks.len()), (Some(9), 0, 6));
        assert!(blocks[..5].iter().all(|block| block.decode().unwrap().0.len() == 3));
    }
}
