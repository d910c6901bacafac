//! Tests of the queue's state against damaged files, restarts and size limits.

mod disk;
mod model;
mod recovery;

use std::sync::Arc;

use disk::Disk;
use gpupipe_model::Timestamp;
use gpupipe_pipeline::component::Stamp;
use gpupipe_wire::Chunk;
use gpupipe_wire::compress::Compression;

use super::record::{self, HEADER_BYTES, Record};
use super::state::{Events, State};
use crate::delivery::block::{Block, Format, Packing};
use crate::delivery::settings::{Limits, OnFull};

const ROOMY: Limits = Limits { max_bytes: 1 << 30, on_full: OnFull::Block, fsync: false };

fn open(limits: Limits, disk: &Disk) -> State {
    State::open(limits, Some(Arc::new(disk.clone()))).unwrap()
}

fn packed(bytes: Vec<u8>, points: u64) -> Block {
    let packing = Packing { format: Format::Otlp, compression: Compression::None };
    packing.pack(Chunk { bytes, points }, Timestamp(0)).unwrap()
}

/// A block of about `size` bytes, which repeat `number`.
fn block(number: usize, size: usize) -> Block {
    packed((number as u64).to_le_bytes().repeat(size / 8), number as u64 % 7 + 1)
}

fn number(block: &Block) -> usize {
    u64::from_le_bytes(*block.part.bytes().first_chunk().unwrap()) as usize
}

/// A disk on which a clean shutdown has left `blocks` queued.
fn disk_with(blocks: &[Block]) -> Disk {
    let disk = Disk::default();
    let mut state = open(ROOMY, &disk);
    for block in blocks {
        let position = state.reserve(block.points, 0);
        state.fill(position, Some(block.clone()), u64::MAX);
    }
    state.close();
    disk
}

/// Applies `damage` to the segment that holds `blocks`. Returns the numbers of the blocks that can
/// still be read, and the points that are counted as damaged.
fn after(blocks: &[Block], damage: impl FnOnce(&mut Vec<u8>)) -> (Vec<usize>, u64) {
    let disk = disk_with(blocks);
    damage(&mut disk.0.lock().files.values().next().unwrap().lock().bytes);
    let mut state = open(ROOMY, &disk);
    let found = state.take(usize::MAX);
    assert!(found.iter().all(|read| read.part.bytes() == blocks[number(read)].part.bytes()));
    (found.iter().map(number).collect(), state.events.damaged)
}

#[test]
fn damage_anywhere_costs_just_the_records_that_it_touches() {
    const RECORD: usize = HEADER_BYTES + 24;
    let blocks: Vec<_> = (0..5).map(|number| block(number, 24)).collect();
    let without = |first: usize, last: usize| {
        let is_hit = |number: &usize| (first / RECORD..=last / RECORD).contains(number);
        let (hit, whole): (Vec<_>, _) = (0..5).partition(is_hit);
        (whole, hit.iter().map(|&number| blocks[number].points).sum())
    };
    for at in 0..5 * RECORD {
        for bit in 0..8 {
            assert_eq!(after(&blocks, |bytes| bytes[at] ^= 1 << bit), without(at, at), "flip {at}");
        }
        assert_eq!(after(&blocks, |bytes| bytes.truncate(at)), without(at, usize::MAX), "cut {at}");
        let end = (at + 100).min(5 * RECORD);
        let invert =
            |bytes: &mut Vec<u8>| bytes[at..end].iter_mut().for_each(|byte| *byte = !*byte);
        assert_eq!(after(&blocks, invert), without(at, end - 1), "overwrite {at}");
    }
}

#[test]
fn a_record_that_a_sender_has_put_in_its_data_is_never_read() {
    let fake = Record { position: 1, block: &block(1, 16), acknowledged: 0, stamp: None };
    let planted = [&[0; 8], &record::header(fake, 0)[..], fake.block.part.bytes()].concat();
    let blocks = [packed(planted, 1), block(1, 24)];
    assert_eq!(after(&blocks, |bytes| bytes[0] = 0), (vec![1], 1));
}

#[test]
fn the_window_in_flight_at_a_crash_is_sent_again_as_it_was() {
    let disk = disk_with(&(0..6).map(|number| block(number, 80)).collect::<Vec<_>>());
    let numbers = |blocks: Vec<Block>| blocks.iter().map(number).collect::<Vec<_>>();
    let mut state = open(ROOMY, &disk);
    assert_eq!(numbers(state.take(80)), [0]);
    state.settle();
    assert_eq!(numbers(state.take(160)), [1, 2]);
    for _ in 0..2 {
        state = open(ROOMY, &disk);
        assert!(state.is_replay());
        assert_eq!(numbers(state.take(usize::MAX)), [1, 2]);
    }
    state.settle();
    assert!(!state.is_replay());
    assert_eq!(numbers(state.take(usize::MAX)), [3, 4, 5]);
}

#[test]
fn a_block_that_is_larger_than_the_queue_is_acknowledged_once_delivered() {
    let disk = Disk::default();
    let big = block(0, 100_000);
    let mut state = open(Limits { max_bytes: 1, ..ROOMY }, &disk);
    let position = state.reserve(big.points, 0);
    state.fill(position, Some(big), u64::MAX);
    assert!(state.ack_position() == 0 && !state.has_room(u64::MAX) && state.take(1).len() == 1);
    state.account(1);
    state.settle();
    assert!(state.ack_position() == 1 && state.has_room(u64::MAX));
}

#[test]
fn there_is_no_room_unless_a_whole_batch_like_the_last_fits() {
    let mut state = open(Limits { max_bytes: 1 << 20, ..ROOMY }, &Disk::default());
    for time in (1..).map(Timestamp) {
        if !state.has_room(u64::MAX) {
            break;
        }
        for _ in 0..7 {
            let position = state.reserve(1, 0);
            state.fill(position, Some(Block { time, ..block(0, 30_000) }), u64::MAX);
        }
        assert_eq!(state.ack_position(), state.end());
    }
    assert_eq!(state.points(), 28);
}
