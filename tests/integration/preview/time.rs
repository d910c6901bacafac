//! Tests how `gpupipe preview` takes its clock from the input, and how it orders several inputs.

use serde_json::{Value, json};

use super::{Folder, ROLLUP, START, lines, node, request, row};
use crate::support::{assert_contains, gzip};

const DAY: i64 = 86_400_000;

/// Three minutes of requests from one host, 15 seconds apart, with the values 1 to 12.
fn minutes(host: &str, start: i64) -> Vec<Value> {
    (1..=12).map(|nth| request(&[(host, start + nth * 15_000, nth as f64)])).collect()
}

/// The lines that [`ROLLUP`] must print for the requests of [`minutes`].
fn windows(start: i64) -> Vec<String> {
    (1..=3).map(|nth| format!("load:max {} {}", 4 * nth, start + nth * 60_000)).collect()
}

#[test]
fn windows_close_by_the_time_of_an_old_recording() {
    let samples = || (1..=12).rev().map(|nth| (START + nth * 15_000, nth));
    let text: String = samples().map(|(time, nth)| format!("load {nth} {time}\n")).collect();
    let seconds: String =
        samples().map(|(time, nth)| format!("load {nth} {}\n", time / 1000)).collect();
    let document =
        request(&samples().map(|(time, nth)| ("a", time, nth as f64)).collect::<Vec<_>>());
    let folder = Folder::with(&[
        ("c", ROLLUP),
        ("no-grace", &ROLLUP.replace("keep_input", "grace = '0s'\nkeep_input")),
        ("lines", &lines(minutes("a", START))),
        ("document", &document.to_string()),
        ("text", &text),
        ("openmetrics", &format!("{seconds}# EOF\n")),
        ("excerpt", &seconds),
    ]);
    for input in ["lines", "document", "text", "openmetrics", "excerpt"] {
        assert_eq!(folder.printed(&format!("-c c {input}")), windows(START), "{input}");
    }
    assert_eq!(folder.printed("-c no-grace lines"), windows(START));
}

#[test]
fn a_clock_that_is_days_ahead_closes_no_window() {
    let folder = Folder::with(&[("c", ROLLUP)]);
    let stray = |nth: i64| request(&[("wrong", START + 3 * DAY + nth * 15_000, 99.0)]);
    let inserted = |at: usize| {
        let mut requests = minutes("a", START);
        requests.insert(at, stray(0));
        requests
    };
    let throughout =
        minutes("a", START).into_iter().zip(0..).flat_map(|(request, nth)| [stray(nth), request]);
    for requests in [inserted(0), inserted(5), inserted(12), throughout.collect()] {
        folder.write("r", lines(requests));
        assert_eq!(folder.printed("-c c r"), windows(START));
        assert_contains(&folder.preview("-c c r").err, &["over 10 minutes ahead"]);
        assert_eq!(folder.json("-c c r")["input"]["seconds"], 165.0);
    }
    let mut same_host_jumps_ahead = minutes("a", START);
    same_host_jumps_ahead.push(request(&[("a", START + 3 * DAY, 99.0)]));
    folder.write("r", lines(same_host_jumps_ahead));
    assert_eq!(folder.printed("-c c r"), windows(START));
    folder.write("good", lines(minutes("a", START)));
    folder.write("wrong", lines((0..40).map(stray)));
    assert_eq!(folder.printed("-c c wrong good"), windows(START));
}

#[test]
fn a_gap_in_a_recording_is_followed() {
    let later = START + 400 * DAY;
    let recording = lines([minutes("a", START), minutes("a", later)].concat());
    let folder = Folder::with(&[("c", ROLLUP), ("r", &recording)]);
    assert_eq!(folder.printed("-c c r"), [windows(START), windows(later)].concat());
    assert_eq!(folder.preview("-c c r").err, "");
}

#[test]
fn a_stray_old_timestamp_does_not_stop_the_clock() {
    let page: String = (0..9).map(|nth| format!("load{{n=\"{nth}\"}} {nth} {START}\n")).collect();
    let folder = Folder::with(&[("c", ROLLUP), ("page", &format!("other 1 5\n{page}"))]);
    assert_eq!(folder.printed("-c c page"), [format!("load:max 8 {START}"), "other 1 5".into()]);
}

#[test]
fn recordings_are_merged_by_time_and_keep_what_came_late() {
    let mut late = minutes("b", START);
    late.push(request(&[("c", START + 1000, 99.0)]));
    let folder =
        Folder::with(&[("c", ROLLUP), ("a", &lines(minutes("a", START))), ("b", &lines(late))]);
    assert_eq!(folder.printed("-c c a b"), windows(START));
    assert_eq!(row(&folder.json("-c c a b")["dropped"], "reason", "late")["points"], 1);
}

#[test]
fn a_recording_may_be_larger_than_any_request() {
    let padding = " ".repeat(1 << 20);
    let line = |nth: i64| gzip(request(&[("a", START + nth * 1000, 1.0)]).to_string().as_bytes());
    let filler = gzip(format!("{padding}\n").as_bytes());
    let folder = Folder::with(&[]);
    folder.write(
        "r.gz",
        (0..66).flat_map(|nth| [line(nth), filler.clone()].concat()).collect::<Vec<_>>(),
    );
    assert_eq!(folder.json("r.gz")["input"]["samples"], 66);
}

#[test]
fn pages_of_different_nodes_are_one_moment() {
    let page = |name| node(name, 0, 5) + "go_goroutines 9\n";
    let config = "[processors.gpu_normalize]\n[processors.aggregate]\n\
                  rules = [{ match = 'gpu_power_watts', outputs = ['sum'] }]";
    let (a, b) = (page("n1"), page("n2"));
    let folder =
        Folder::with(&[("c", config), ("a", &a), ("b", &b), ("joined", &(a.clone() + &b))]);
    for inputs in ["a b", "joined"] {
        let printed = folder.printed(&format!("-c c {inputs}"));
        assert!(printed.contains(&"gpu_power_watts:sum 6100".into()), "{printed:#?}");
        let report = folder.json(inputs);
        assert_eq!(
            (&report["input"]["nodes"], &report["input"]["seconds"]),
            (&json!(2), &json!(0.0))
        );
        assert_eq!(row(&report["metrics"], "name", "go_goroutines")["after"], 2);
    }
}

#[test]
fn pages_of_one_node_are_its_scrapes_in_turn() {
    let pages =
        [node("n1", 0, 1000), node("n1", 1, 7000), node("n2", 0, 1000), node("n2", 0, 7000)];
    let stamped = |page: &str, time: i64| {
        let stamp = |line: &str| {
            if line.starts_with('#') { format!("{line}\n") } else { format!("{line} {time}\n") }
        };
        page.lines().map(stamp).collect::<String>()
    };
    let folder = Folder::with(&[("joined", &pages.concat())]);
    for (nth, page) in pages.iter().enumerate() {
        folder.write(&format!("p{nth}"), page);
        folder.write(&format!("t{nth}"), stamped(page, START + nth as i64 % 2 * 30_000));
    }
    for inputs in ["--interval 30s p0 p1 p2 p3", "--interval 30s joined", "t3 t1 t2 t0"] {
        let report = folder.json(inputs);
        assert_eq!(report["input"]["seconds"], 30.0, "{inputs}");
        // The first node's pods were replaced, so there are 55 more series in all than at the peak.
        assert_eq!(
            (&report["series"]["before"], &report["peak_series"]["before"]),
            (&json!(165), &json!(110))
        );
        assert_eq!(
            report["double_counting"][0]["text"],
            "power sums to 8,500 W; the cards draw 6,100 W"
        );
        let powers =
            folder.printed(inputs).into_iter().filter(|line| line.starts_with("gpu_power_watts{"));
        assert_eq!(powers.count(), 32, "{inputs}");
    }
}

#[test]
fn one_timestamp_that_is_minutes_ahead_costs_only_its_sample() {
    let mut requests = minutes("a", START);
    requests.insert(2, request(&[("a", START + 540_000, 99.0)]));
    let other = |nth: i64| request(&[("b", START + nth * 15_000, 0.0)]);
    let (a, b) = (lines(requests), lines((1..=12).map(other)));
    let folder = Folder::with(&[("c", ROLLUP), ("a", &a), ("b", &b)]);
    for inputs in ["a", "a b"] {
        assert_eq!(folder.printed(&format!("-c c {inputs}")), windows(START), "{inputs}");
        let dropped = &folder.json(&format!("-c c {inputs}"))["dropped"];
        assert_eq!(row(dropped, "reason", "too_far_ahead")["points"], 1);
    }
}
