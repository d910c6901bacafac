//! Timestamps from the future.

use super::Run;
use crate::testing::STALE;

const PAGE: [(&str, f64); 2] = [("x node=a", 1.0), ("y node=a", 1.0)];
const YEAR: i64 = 365 * 86_400;

#[test]
fn one_scrape_from_the_future_costs_only_itself() {
    for lead in [16, 540, 10 * YEAR] {
        let mut run = Run::new();
        run.scrape("", 0, &PAGE);
        run.late(15, "", 15 + lead, &[PAGE[0], PAGE[1], ("once node=a", 1.0), ("z node=a", STALE)]);
        run.scrape("", 30, &PAGE[..1]);
        run.scrape("", 30, &PAGE[1..]);
        run.tick(2000);
        assert_eq!(run.times("node=a"), [0, 30, 0, 30]);
        assert_eq!(run.harness.dropped("too_far_ahead"), 4.0);
    }
}

#[test]
fn a_clock_that_is_steadily_ahead_is_believed_and_moves_no_other() {
    for lead in [5, 300, YEAR] {
        let mut run = Run::new();
        run.late(0, "", lead, &PAGE);
        run.tick(12);
        for now in (15..1000).step_by(15) {
            run.late(now, "", now + lead, &PAGE);
            assert_eq!(run.times("y").last(), Some(&(now + lead)));
        }
        assert_eq!(run.times("y").len(), 67);
        assert!(run.send(1000, "", 1000 + lead, &[("x node=b", 1.0)]).is_empty());
        assert!(run.send(1005, "", 1005 + lead + 100, &PAGE).is_empty());
        assert_eq!(run.send(1020, "", 1020 + lead, &PAGE).len(), 2);
    }
}

#[test]
fn a_fast_run_into_the_future_passes_in_order() {
    let mut run = Run::new();
    for time in (0..300).step_by(15) {
        run.late(0, "", time, &PAGE);
    }
    assert_eq!(run.times("x").len(), 20);
}

#[test]
fn a_corrected_clock_passes_at_once_and_its_lead_is_forgotten() {
    let mut run = Run::new();
    for now in [0, 15] {
        run.late(now, "", now + 500, &PAGE);
    }
    assert_eq!(run.send(30, "", 30, &PAGE), ["x node=a @30 1", "y node=a @30 1"]);
    run.tick(400);
    run.tick(800);
    assert!(run.send(800, "", 1200, &PAGE).is_empty());
}

#[test]
fn an_undecided_point_waits_for_its_time_but_not_through_an_outage() {
    let mut run = Run::new();
    run.late(0, "", 100, &[("x node=a", 1.0), ("x node=b", 1.0)]);
    run.late(0, "", YEAR, &[("x node=c", 1.0)]);
    run.harness.pause(1000);
    run.late(1010, "", 15, &[("x node=a", 2.0)]);
    run.tick(1105);
    assert_eq!(run.times("x"), [15]);
    run.tick(1106);
    run.tick(2000);
    assert_eq!(run.times("x"), [15, 100]);
    assert_eq!(run.harness.metric("gpupipe_intake_held_points", "test"), 0.0);
}

#[test]
fn a_flush_releases_what_a_backend_could_take() {
    let mut run = Run::new();
    run.late(0, "", 100, &[("x", 1.0)]);
    run.late(0, "", YEAR, &[("y", 1.0)]);
    assert_eq!(run.harness.flush(1), ["x @100 1"]);
}

#[test]
fn a_source_is_believed_even_when_its_first_scrape_has_no_room() {
    let mut run = Run::new();
    run.harness.store.set_max_bytes(80_000);
    let names: Vec<_> = (0..500).map(|n| format!("x n={n}")).collect();
    let page: Vec<_> = names.iter().map(|name| (name.as_str(), 1.0)).collect();
    run.late(0, "", 100, &page);
    run.late(15, "", 115, &page);
    let refused = run.harness.dropped("store_full") as usize;
    assert!(refused > 300);
    assert_eq!(run.times("x").len(), 1000 - refused);
}

#[test]
fn series_that_are_on_time_and_have_no_replica_label_leave_no_state() {
    let mut run = Run::new();
    let empty = run.harness.save();
    assert_eq!(run.send(0, "", 0, &PAGE).len(), 2);
    assert_eq!(run.harness.save(), empty);
}
