//! Model tests of the queue: random sequences of operations, each rerun with a fault injected at
//! every one of its changes to the disk.

use std::collections::BTreeSet;

use super::*;

const MAX_BYTES: u64 = 96 << 10;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Fault {
    Kill,
    PowerCut,
    /// This many changes to the disk fail in a row, and the process keeps running.
    Errors(usize),
    /// All files are deleted after the step that makes this change, and the process keeps running.
    Deletion,
}

struct Model {
    disk: Disk,
    limits: Limits,
    state: State,
    /// Every block that has reserved a position, indexed by its number.
    blocks: Vec<Block>,
    /// The number and the position of each block whose reservation is not yet filled.
    unfilled: Vec<(usize, u64)>,
    /// The number and the end position of each block that is not yet acknowledged.
    waiting: Vec<(usize, u64)>,
    acknowledged: BTreeSet<usize>,
    window: Vec<Block>,
    /// The block numbers of each window that the backend has been sent.
    windows: Vec<Vec<usize>>,
    /// The points that the current process has queued or recovered.
    points_in: u64,
    /// The points that the current process has delivered.
    points_out: u64,
    /// The numbers of the blocks that end a logged batch. Each is its batch's sequence number.
    stamped: BTreeSet<usize>,
    /// The blocks that a process has lost before it could acknowledge them.
    forgotten: BTreeSet<usize>,
    /// The blocks that a recovered stamp has vouched for.
    vouched: BTreeSet<usize>,
    /// Whether a restart must recover the stamp of every acknowledged batch.
    keeps_stamps: bool,
}

fn stamp(number: usize) -> Stamp {
    Stamp { log: 7, sequence: number as u64 }
}

impl Model {
    fn new(limits: Limits, disk: Disk) -> Self {
        Self {
            state: open(limits, &disk),
            disk,
            limits,
            blocks: Vec::new(),
            unfilled: Vec::new(),
            waiting: Vec::new(),
            acknowledged: BTreeSet::new(),
            window: Vec::new(),
            windows: Vec::new(),
            points_in: 0,
            points_out: 0,
            stamped: BTreeSet::new(),
            forgotten: BTreeSet::new(),
            vouched: BTreeSet::new(),
            keeps_stamps: true,
        }
    }

    fn restart(&mut self) {
        self.state = open(self.limits, &self.disk);
        for number in (0..self.blocks.len()).filter(|number| !self.forgotten.contains(number)) {
            if self.state.stamps.was_queued(stamp(number)) {
                self.vouched.insert(number);
            } else if self.keeps_stamps && self.stamped.contains(&number) && !self.has_crashed() {
                // A delivery is acknowledged with no sync, so a power cut may repeat it.
                let may_repeat = self.limits.fsync && self.windows.concat().contains(&number);
                assert!(
                    may_repeat || !self.acknowledged.contains(&number),
                    "stamp {number} is lost"
                );
            }
        }
        let unvouched = self.waiting.iter().filter(|(number, _)| !self.vouched.contains(number));
        self.forgotten.extend(unvouched.map(|(number, _)| number));
        self.unfilled.clear();
        self.waiting.clear();
        self.window.clear();
        self.points_in = self.state.points();
        self.points_out = 0;
    }

    fn has_crashed(&self) -> bool {
        self.disk.0.lock().has_crashed()
    }

    fn fill(&mut self, at: usize) {
        let (number, position) = self.unfilled.remove(at);
        // Give every third block no memory to be cached in, so that the test reads some records
        // from the disk and some from memory.
        let spare = if number % 3 == 0 { 0 } else { u64::MAX };
        self.state.fill(position, Some(self.blocks[number].clone()), spare);
    }

    /// Takes a send window, or settles the window that was taken before.
    fn send(&mut self, max_plain: usize) {
        if self.window.is_empty() {
            self.window = self.state.take(max_plain);
            if !self.has_crashed() && !self.window.is_empty() {
                self.windows.push(self.window.iter().map(number).collect());
            }
            for block in &self.window {
                assert_eq!(block.part.bytes(), self.blocks[number(block)].part.bytes());
            }
        } else {
            let points = self.window.drain(..).map(|block| block.points).sum();
            self.points_out += points;
            self.state.account(points);
            self.state.settle();
        }
    }

    fn step(&mut self, random: &mut fastrand::Rng) {
        let choice = random.u8(..100);
        let size = 1 << random.u8(3..16);
        let pick = random.usize(..);
        match choice {
            ..40 if self.state.has_room(u64::MAX) => {
                let block = block(self.blocks.len(), size + pick % size);
                let position = self.state.reserve(block.points, block.part.plain_size());
                if !pick.is_multiple_of(3) {
                    self.state.stamp(stamp(self.blocks.len()));
                    self.stamped.insert(self.blocks.len());
                }
                self.unfilled.push((self.blocks.len(), position));
                self.waiting.push((self.blocks.len(), position + block.points));
                self.points_in += block.points;
                self.blocks.push(block);
            }
            ..75 if !self.unfilled.is_empty() => self.fill(pick % self.unfilled.len()),
            75..87 => self.send(size),
            87..98 => {
                self.state.mend();
                if let Some((sync, position)) = self.state.begin_sync() {
                    self.state.end_sync(sync(), position);
                }
            }
            98.. => {
                self.state.close();
                if !self.has_crashed() {
                    self.restart();
                }
            }
            _ => {}
        }
        if !self.has_crashed() {
            let acked = self.waiting.extract_if(.., |(_, end)| *end <= self.state.ack_position());
            self.acknowledged.extend(acked.map(|(number, _)| number));
            let Events { shed, damaged, .. } = self.state.events;
            assert_eq!(self.points_in, self.points_out + shed + damaged + self.state.points());
        }
    }
}

/// Runs one random sequence with `fault` at disk change number `at`, and checks the invariants.
/// Returns how many changes the disk had, and how many blocks were acknowledged.
fn run(seed: u64, on_full: OnFull, fault: Fault, at: usize) -> (usize, usize) {
    let disk = Disk::default();
    let mut random = fastrand::Rng::with_seed(seed);
    disk.0.lock().failing = match fault {
        Fault::Kill | Fault::PowerCut => at..usize::MAX,
        Fault::Errors(count) => at..at + count,
        Fault::Deletion => 0..0,
    };
    let fsync = fault == Fault::PowerCut || seed.is_multiple_of(4);
    let mut model = Model::new(Limits { max_bytes: MAX_BYTES, on_full, fsync }, disk.clone());
    // A stamp that only the cursor could hold is lost if that cannot be written.
    model.keeps_stamps = matches!(fault, Fault::Kill | Fault::PowerCut) && on_full == OnFull::Block;
    let mut will_delete = fault == Fault::Deletion;
    for _ in 0..150 {
        if !model.has_crashed() {
            model.step(&mut random);
        }
        if will_delete && disk.0.lock().changes > at {
            will_delete = false;
            disk.0.lock().files.clear();
        }
    }
    if fault == Fault::Deletion {
        model.state.mend();
    }
    let changes = disk.0.lock().changes;
    disk.0.lock().failing = 0..0;
    if fault == Fault::PowerCut {
        disk.0.lock().cut_power(&mut random);
    }
    model.restart();
    // The recovered queue must take more blocks, and keep them through another crash.
    for _ in 0..20 {
        model.step(&mut random);
    }
    model.restart();
    while model.state.points() > 0 {
        model.send(1 << 20);
    }

    let case = format!("seed {seed}, {fault:?} at {at}: {:?}", model.windows);
    let mut delivered = BTreeSet::new();
    for window in &model.windows {
        let new = window.iter().filter(|number| !delivered.contains(*number)).count();
        for &number in window {
            assert!(
                delivered.contains(&number) || delivered.last() < Some(&number),
                "order: {case}"
            );
            delivered.insert(number);
        }
        // A window never mixes resent and new blocks, unless the cursor file was torn or lost.
        assert!(
            at < changes || fault != Fault::Kill || new == 0 || new == window.len(),
            "mixed: {case}"
        );
    }
    assert!(
        on_full == OnFull::DropOldest || delivered.is_superset(&model.acknowledged),
        "lost: {case}"
    );
    assert!(
        on_full == OnFull::DropOldest || delivered.is_superset(&model.vouched),
        "a stamp vouches for a lost block: {case}"
    );
    assert!(disk.0.lock().most_bytes as u64 <= MAX_BYTES, "size: {case}");
    model.state.close();
    assert!(disk.0.lock().files.keys().all(|name| name == "cursor"), "left over: {case}");
    (changes, model.acknowledged.len())
}

fn at_every_change(on_full: OnFull, fault: Fault) {
    let seeds = std::env::var("PROPTEST_CASES").map_or(16, |cases| cases.parse().unwrap());
    let mut total_changes = 0;
    let mut total_acknowledged = 0;
    for seed in 0..seeds {
        let (changes, acknowledged) = run(seed, on_full, fault, 1 << 30);
        for at in 0..changes {
            run(seed, on_full, fault, at);
        }
        total_changes += changes as u64;
        total_acknowledged += acknowledged as u64;
    }
    assert!(
        total_changes > 40 * seeds && total_acknowledged > 15 * seeds,
        "the histories are too short: {total_changes} changes, {total_acknowledged} acknowledged"
    );
}

#[test]
fn a_kill_at_any_write_loses_nothing_acknowledged() {
    at_every_change(OnFull::Block, Fault::Kill);
}

#[test]
fn with_fsync_a_power_cut_loses_nothing_acknowledged() {
    at_every_change(OnFull::Block, Fault::PowerCut);
}

#[test]
fn a_disk_that_fails_for_a_while_loses_nothing_acknowledged() {
    for count in [1, 3, 20] {
        at_every_change(OnFull::Block, Fault::Errors(count));
    }
}

#[test]
fn deleted_files_lose_nothing_acknowledged() {
    at_every_change(OnFull::Block, Fault::Deletion);
}

#[test]
fn dropping_the_oldest_keeps_the_order_the_size_limit_and_exact_counts() {
    at_every_change(OnFull::DropOldest, Fault::Kill);
    at_every_change(OnFull::DropOldest, Fault::Errors(20));
}
