//! Random histories of three replicas that fail, fall behind and split their pages.

use std::collections::VecDeque;

use proptest::prelude::*;

use super::Run;
use crate::testing::STALE;

const INTERVAL: i64 = 15;
const LINES: [&str; 3] = ["x_total", "y_total", "z_total"];
const REPLICAS: [&str; 3] = ["a", "b", "c"];

/// What a replica does in one interval.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Act {
    Send,
    /// Sends the page in two requests, some seconds apart.
    Split,
    /// Scrapes, and keeps the page for later.
    Queue,
    Miss,
    Fail,
    StampAhead,
}

/// One request: its arrival, its replica, its time and its lines.
type Request = (i64, &'static str, i64, Vec<(&'static str, f64)>);

fn histories() -> impl Strategy<Value = Vec<[Act; 3]>> {
    use Act::*;
    let act = || prop::sample::select(vec![Send, Send, Split, Queue, Miss, Fail, StampAhead]);
    let spell = ([act(), act(), act()], 0..3usize, 1..4usize);
    prop::collection::vec(spell, 1..8).prop_map(|spells| {
        let mut history = vec![[Send; 3]; 2];
        for (mut acts, healthy, length) in spells {
            if !matches!(acts[healthy], Send | Split) {
                acts[healthy] = Send;
            }
            // A replica that has been silent for long is not waited for, so it first shows itself.
            let mut before = history[history.len() - 1];
            before[healthy] = Send;
            history.extend([before, acts]);
            let later = acts.map(|act| if act == StampAhead { Send } else { act });
            history.extend(std::iter::repeat_n(later, length));
        }
        history.extend([[Send; 3]; 2]);
        history
    })
}

/// The requests of a history, in order of arrival. A counter's value is its time.
fn requests(history: &[[Act; 3]], phases: [i64; 3]) -> Vec<Request> {
    let mut requests = Vec::new();
    for (nth, replica) in REPLICAS.into_iter().enumerate() {
        let mut queue = VecDeque::new();
        for (round, acts) in history.iter().enumerate() {
            let now = round as i64 * INTERVAL + phases[nth];
            let value = if acts[nth] == Act::Fail { STALE } else { now as f64 };
            let time = if acts[nth] == Act::StampAhead { now + 540 } else { now };
            if acts[nth] != Act::Miss {
                queue.push_back((time, LINES.map(|line| (line, value)).to_vec()));
            }
            while !matches!(acts[nth], Act::Queue | Act::Miss)
                && let Some((time, mut lines)) = queue.pop_front()
            {
                if acts[nth] == Act::Split {
                    requests.push((now + 4, replica, time, lines.split_off(1)));
                }
                requests.push((now, replica, time, lines));
            }
        }
    }
    requests.sort_by_key(|request| request.0);
    requests
}

/// Plays requests with a tick each second, and a recovery before those that `crashes` numbers.
fn play(requests: &[Request], crashes: &[usize]) -> (Run, Vec<String>) {
    let (mut run, mut log, mut clock) = (Run::new(), Vec::new(), 0);
    for (nth, (now, replica, time, lines)) in requests.iter().enumerate() {
        if crashes.contains(&nth) {
            run.harness.recover();
        }
        log.extend((clock..=*now).flat_map(|second| run.harness.tick(second)));
        clock = *now + 1;
        log.extend(run.send(*now, replica, *time, lines));
    }
    (run, log)
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(64))]

    #[test]
    fn the_merged_series_are_whole_and_in_order(
        history in histories(),
        phases in [0..INTERVAL, 0..INTERVAL, 0..INTERVAL],
    ) {
        let (mut run, log) = play(&requests(&history, phases), &[]);
        run.backend.add(log);
        let end = (history.len() as i64 - 1) * INTERVAL;
        for line in LINES {
            let times = run.times(line);
            let story = run.backend.history(line);
            prop_assert!(!story.contains("stale"), "{story}");
            prop_assert!(times.windows(2).all(|two| two[1] - two[0] < 2 * INTERVAL), "{story}");
            prop_assert!((end..end + INTERVAL).contains(times.last().unwrap()), "{story}");
            prop_assert!(times.len() <= history.len() * 3 / 2, "{story}");
            prop_assert_eq!(&times, &run.times(LINES[0]));
        }
    }

    #[test]
    fn a_recovery_changes_no_output(
        history in histories(),
        phases in [0..INTERVAL, 0..INTERVAL, 0..INTERVAL],
        crashes in prop::collection::vec(0..80usize, 1..8),
    ) {
        let requests = requests(&history, phases);
        prop_assert_eq!(play(&requests, &crashes).1, play(&requests, &[]).1);
    }
}
