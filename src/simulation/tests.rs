//! The simulation's tests.

use fastrand::Rng;

use super::clock::{MINUTE, Millis, SECOND};
use super::disk::Condition;
use super::fleet::Fleet;
use super::gateway::REFOLDING_EDITS;
use super::results::Results;
use super::schedule::{COOL_DOWN, Crash, Event, Schedule, WARM_UP};
use super::world;
use super::{oracle, truth};

/// The variables that give the first seed, and the number of random schedules.
const SEED: &str = "GPUPIPE_SIMULATION_SEED";
const SEEDS: &str = "GPUPIPE_SIMULATION_SEEDS";
const DEFAULT_SEEDS: u64 = 6;
/// The most faults that a failure prints.
const SHOWN_FAULTS: usize = 12;

/// A fleet, and what it gives when nothing goes wrong.
struct Reference {
    fleet: Fleet,
    results: Results,
    /// What is wrong with the undisturbed run itself.
    faults: Vec<String>,
}

impl Reference {
    fn new(nodes: usize, end: Millis, seed: u64) -> Self {
        let fleet = Fleet::random(nodes, end - 5 * SECOND, &mut Rng::with_seed(seed));
        let outcome = world::run(&fleet, &Schedule::undisturbed(nodes, end), seed);
        let mut faults = oracle::check_invariants(&outcome);
        faults.extend(truth::check(&fleet, &outcome.results));
        let faults = faults.iter().map(|fault| format!("undisturbed: {fault}")).collect();
        Self { fleet, results: outcome.results, faults }
    }

    /// Runs the fleet through `schedule`. The error is a report of all that a reader needs.
    fn check(&self, schedule: &Schedule, seed: u64) -> Result<(), String> {
        let outcome = world::run(&self.fleet, schedule, seed);
        let compare = if schedule.is_exact { oracle::compare } else { oracle::compare_totals };
        let differences = compare(&self.fleet, &self.results, &outcome.results);
        let faults =
            [self.faults.clone(), oracle::check_invariants(&outcome), differences].concat();
        if faults.is_empty() {
            return Ok(());
        }
        let mut lines = Vec::new();
        lines.extend(schedule.events.iter().map(|(time, event)| format!("at {time}: {event:?}")));
        for (target, route) in self.fleet.targets.iter().zip(&schedule.routes) {
            lines.push(format!("{target}: {route:?}"));
        }
        lines.extend(outcome.processes.iter().map(|process| format!("process {process}")));
        lines.extend(faults.iter().take(SHOWN_FAULTS).map(|fault| format!("FAULT {fault}")));
        Err(format!("seed {seed} has {} faults:\n  {}\n", faults.len(), lines.join("\n  ")))
    }
}

fn number_in(variable: &str) -> Option<u64> {
    Some(std::env::var(variable).ok()?.parse().unwrap())
}

/// Creates the schedule of a seed. One seed in six has an outage of nearly an hour, and another has
/// faults that keep only the totals.
fn random_schedule(seed: u64) -> (usize, Schedule) {
    let mut rng = Rng::with_seed(!seed);
    let (nodes, outage) = match seed % 6 {
        5 => (1, rng.i64(50 * MINUTE..55 * MINUTE)),
        _ => (rng.usize(2..=3), rng.i64(SECOND..7 * MINUTE)),
    };
    let mut schedule = Schedule::random(nodes, outage, &mut rng);
    if seed % 6 == 4 {
        schedule.add_inexact_faults(&mut rng);
    }
    (nodes, schedule)
}

#[test]
fn random_faults_change_no_result() {
    let first = number_in(SEED);
    let count = number_in(SEEDS).unwrap_or(first.map_or(DEFAULT_SEEDS, |_| 1));
    let mut failed = Vec::new();
    for seed in (first.unwrap_or(0)..).take(count as usize) {
        let (nodes, schedule) = random_schedule(seed);
        // A panic in the product must show its seed too.
        println!("seed {seed}");
        if let Err(report) = Reference::new(nodes, schedule.end, seed).check(&schedule, seed) {
            println!("{report}");
            failed.push(seed);
        }
    }
    assert!(failed.is_empty(), "run one of {failed:?} again with {SEED}");
}

/// The end of a short schedule, whose faults all come within a few seconds.
const SHORT: Millis = WARM_UP + COOL_DOWN;

fn short_schedule(events: impl IntoIterator<Item = (Millis, Event)>) -> Schedule {
    let events = events.into_iter().map(|(time, event)| (WARM_UP + time, event)).collect();
    Schedule { events, ..Schedule::undisturbed(1, SHORT) }
}

#[test]
fn a_crash_at_any_disk_operation_changes_no_result() {
    let seed = number_in(SEED).unwrap_or(1);
    let reference = Reference::new(1, SHORT, seed);
    // The operations are those of a reload, its snapshot, a clean stop, a start and some scrapes.
    let schedule = |crashes| {
        short_schedule([
            (0, Event::Crashes(crashes)),
            (0, Event::Reload { edits: !REFOLDING_EDITS }),
            (30 * SECOND, Event::Restart { downtime: SECOND }),
            (34 * SECOND, Event::Reload { edits: !REFOLDING_EDITS }),
        ])
    };
    let crash = |after, cuts_power| Crash { after, cuts_power, downtime: SECOND };
    let never = schedule(vec![crash(u32::MAX.into(), false)]);
    let operations = world::run(&reference.fleet, &never, seed).operations;
    let count = operations[3] - operations[0];
    assert!(count > 40, "the schedule has only {count} operations");
    for after in 0..count {
        // The second crash comes during the recovery from the first.
        let crashes =
            vec![crash(after, (after + seed).is_multiple_of(2)), crash(after % 23, after % 3 == 0)];
        reference.check(&schedule(crashes), seed).unwrap_or_else(|report| panic!("{report}"));
    }
}

/// Syncs and snapshots overtake each other here, and only the queue has the output.
#[test]
fn power_cuts_on_a_slow_disk_change_no_result() {
    let seed = number_in(SEED).unwrap_or(3);
    let mut rng = Rng::with_seed(seed);
    let crash =
        |_| Crash { after: rng.u64(10..40), cuts_power: true, downtime: rng.i64(1..6 * SECOND) };
    let events = vec![
        (WARM_UP, Event::Disk(Condition::Slow)),
        (WARM_UP, Event::Backend { is_down: true }),
        (WARM_UP, Event::Crashes((0..60).map(crash).collect())),
        (8 * MINUTE, Event::Backend { is_down: false }),
    ];
    let undisturbed = Schedule::undisturbed(2, 8 * MINUTE + COOL_DOWN);
    let schedule = Schedule { events, snapshot_interval: SECOND, ..undisturbed };
    let checked = Reference::new(2, schedule.end, seed).check(&schedule, seed);
    checked.unwrap_or_else(|report| panic!("{report}"));
}

#[test]
fn a_disk_that_ignores_syncs_is_caught() {
    let reference = Reference::new(1, SHORT, 1);
    let run = |condition| {
        let crash = Crash { after: 20, cuts_power: true, downtime: SECOND };
        let events = [(0, Event::Disk(condition)), (30 * SECOND, Event::Crashes(vec![crash]))];
        reference.check(&short_schedule(events), 1)
    };
    assert_eq!(run(Condition::Healthy), Ok(()));
    assert!(run(Condition::IgnoresSyncs).unwrap_err().contains("FAULT gpu_usage_"));
}

#[test]
fn a_seed_always_gives_the_same_run() {
    let (nodes, schedule) = random_schedule(0);
    let fleet = Fleet::random(nodes, schedule.end, &mut Rng::with_seed(0));
    assert!(world::run(&fleet, &schedule, 0) == world::run(&fleet, &schedule, 0));
}
