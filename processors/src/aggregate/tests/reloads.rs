//! Tests that a reload changes no total, and loses no open window.

use proptest::prelude::*;

use super::{Config, Line, RATIO, line, run};
use crate::testing::{FakeBackend, Harness};

const TOTAL: &str = "{ match = 'e_total', by = ['t'], outputs = ['total'] }";
const SUM: &str = "{ match = 'w', outputs = ['sum'] }";

/// Two counters that gain 1 a second until second 400, and two gauges.
fn scrape(now: i64) -> Vec<Line> {
    let mut lines = Vec::new();
    if now % 5 == 1 {
        for pod in 0..2 {
            lines.push(line(&format!("e_total t=a pod={pod}"), now, 1e6 + now.min(401) as f64));
            lines.push(line(&format!("w t=a pod={pod}"), now, 3.0));
        }
    }
    lines
}

/// The output up to second `last` of a processor that has each config from its second on.
fn reloaded(configs: &[(i64, String)], last: i64) -> FakeBackend {
    let mut harness = Harness::new::<Config>(&configs[0].1);
    let (mut out, mut first) = (FakeBackend::default(), 1);
    for (time, config) in &configs[1..] {
        out = run(&mut harness, out, first..=*time, scrape);
        out.add(harness.reload::<Config>(config, *time));
        first = time + 1;
    }
    run(&mut harness, out, first..=last, scrape)
}

#[test]
fn the_open_window_keeps_its_start_and_gets_an_end_of_the_new_length() {
    let config = |window| {
        format!(
            "window = '{window}'\nrules = [{{ match = 'e_total', outputs = ['rate', 'count'] }}]"
        )
    };
    let out = reloaded(&[(0, config("1m")), (125, config("20s")), (170, config("2m"))], 370);
    assert_eq!(out.history("e_total:count"), "2@60 2@120 2@140 2@160 2@240 2@360");
    assert!(out.history("e_total:rate").ends_with("@60 2@120 2@140 2@160 2@240 2@360"));
    assert_eq!(out.history(RATIO), "1@60 1@120 1@140 1@160 1@240 1@360");
}

#[test]
fn other_outputs_go_on_whole_when_one_is_added_and_one_removed() {
    let config = |outputs| format!("rules = [{{ match = 'w', outputs = ['samples', {outputs}] }}]");
    let out = reloaded(&[(0, config("'min'")), (90, config("'sum'"))], 130);
    assert_eq!(out.history("w:samples"), "24@60 24@120");
    assert_eq!(out.history("w:min"), "3@60 3@90 stale@90.001");
    assert_eq!(out.history("w:sum"), "6@120");
    assert_eq!(out.history(RATIO), "1@60 1@120");
}

#[test]
fn a_new_grouping_takes_up_the_increases_where_the_old_one_ends() {
    let by_pod = TOTAL.replace("'t'", "'pod'");
    let out =
        reloaded(&[(0, format!("rules = [{TOTAL}]")), (90, format!("rules = [{by_pod}]"))], 500);
    assert_eq!(out.history("e:sum_total t=a"), "0@1 110@60 170@90 stale@90.001");
    assert_eq!(out.increase("e:sum_total"), 800.0);
    assert!(out.history(RATIO).starts_with("1@60 0@90 0.5@120 1@180"));
}

#[test]
fn a_narrower_match_keeps_what_the_series_that_leave_have_added() {
    let narrower = TOTAL.replace("e_total", "e_total{pod=\"0\"}");
    let out =
        reloaded(&[(0, format!("rules = [{TOTAL}]")), (90, format!("rules = [{narrower}]"))], 500);
    assert_eq!(out.sum("e:sum_total"), 400.0 + 85.0);
}

fn any_config() -> impl Strategy<Value = String> {
    let rules = prop::sample::select(vec![
        format!("{TOTAL}, {SUM}"),
        format!("{SUM}, {TOTAL}"),
        format!("{SUM}, {}", TOTAL.replace("'total'", "'rate', 'max', 'total'")),
        format!("{}, {SUM}", TOTAL.replace("'t'", "'t', 'absent'")),
        format!("{}, {SUM}", TOTAL.replace("by = ['t']", "without = ['pod']")),
        format!("{}, {SUM}", TOTAL.replace("e_total", "{__name__=~\"e_.*\"}")),
        format!("{}, {TOTAL}, {SUM}", TOTAL.replace("'total'", "'rate'")),
    ]);
    (5..70, 0..15, 0..300, any::<bool>(), rules).prop_map(|(window, grace, wait, keeps, rules)| {
        format!("window = '{window}s'\ngrace = '{grace}s'\nmax_wait = '{wait}s'\nkeep_input = {keeps}\nrules = [{rules}]")
    })
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(32))]

    #[test]
    fn reloads_of_any_key_change_no_total(mut configs in prop::collection::vec((7..400i64, any_config()), 2..10)) {
        configs.sort();
        let out = reloaded(&configs, 560);
        let values = |name| Vec::from_iter(out.select(name).flat_map(|(_, points)| points).map(|point| point.1));
        let totals = values("e:sum_total");
        prop_assert!(totals.is_sorted() && totals[0] == Some(0.0), "{totals:?}");
        prop_assert_eq!(totals.last(), Some(&Some(800.0)));
        prop_assert!(values("w:sum").iter().all(|&sum| sum == Some(6.0)));
    }
}
