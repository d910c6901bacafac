//! Tests of how verdicts identify a card that has several sources, or no UUID.

use std::ops::Range;

use super::Config;
use crate::testing::{FakeBackend, Harness};

const AGENT: &str = "gpu=0 gpu_uuid=U node=n job=agent";
const SCRAPED: &str = "gpu=0 gpu_uuid=U node=n job=dcgm";
const KERNEL: &str = "gpu_kernel_active_ratio";
const ECC: &str = "gpu_ecc_errors_total type=correctable";
const XID: &str = "gpu_xid_errors_total xid=79 severity=critical";
const NONE: [&str; 0] = [];

/// A `gpu_diagnose` processor that is fed by several sources, and the verdicts that it has written.
struct Sources {
    harness: Harness,
    out: FakeBackend,
}

impl Sources {
    fn new(config: &str) -> Self {
        Self { harness: Harness::new::<Config>(config), out: FakeBackend::default() }
    }

    /// Sends one sample of `metric`, with the labels of `source`.
    fn send(&mut self, time: i64, source: &str, metric: &str, value: f64) {
        let sample = (format!("{metric} {source}"), time, value);
        self.out.add(self.harness.submit(time, false, &[sample]).split_off(1));
        self.out.add(self.harness.tick(time));
        self.harness.sweep();
    }

    /// Has each of `sources` report `metric` every ten seconds, with the `value` for that time.
    fn run(&mut self, times: Range<i64>, sources: &[&str], metric: &str, value: fn(f64) -> f64) {
        for time in times.step_by(10) {
            for source in sources {
                self.send(time, source, metric, value(time as f64));
            }
        }
    }

    /// The verdicts that currently hold. Each is a line with the values of the labels `keys`,
    /// followed by the verdict's name.
    fn verdicts(&self, keys: &str) -> Vec<String> {
        let lines = self.out.live("gpu_verdict", &format!("{keys} verdict"));
        lines.iter().map(|line| line.strip_suffix(" 1").unwrap().to_owned()).collect()
    }
}

#[test]
fn two_sources_of_one_card_give_one_verdict() {
    let mut sources = Sources::new("");
    sources.run(0..400, &[AGENT, SCRAPED], KERNEL, |_| 0.0);
    assert_eq!(sources.verdicts("job"), ["agent idle"]);
    assert_eq!(sources.out.0.len(), 1);
}

#[test]
fn two_sources_of_one_card_do_not_double_its_ecc_errors() {
    // Each source reports one error every ten seconds, which makes 30 to 33 errors in a window. The
    // threshold of 40 is reached only if both sources are counted.
    for (threshold, expected) in [(40, &[][..]), (25, &["agent ecc_errors_rising"])] {
        let mut sources = Sources::new(&format!("ecc_errors = {threshold}"));
        sources.run(0..600, &[AGENT, SCRAPED], ECC, |time| time / 10.0);
        assert_eq!(sources.verdicts("job"), expected);
    }
}

#[test]
fn a_second_sources_old_xid_count_raises_nothing() {
    let mut sources = Sources::new("");
    sources.run(0..100, &[AGENT], XID, |_| 0.0);
    for time in (100..200).step_by(10) {
        sources.send(time, AGENT, XID, 0.0);
        sources.send(time, SCRAPED, XID, 3.0);
    }
    assert!(sources.out.0.is_empty());
    sources.send(200, SCRAPED, XID, 4.0);
    assert_eq!(sources.verdicts("job"), ["agent critical_xid"], "a new XID still counts");
}

#[test]
fn verdicts_move_to_the_next_sources_labels_when_the_first_has_gone() {
    let mut sources = Sources::new("");
    sources.run(0..300, &[AGENT, SCRAPED], KERNEL, |_| 0.0);
    sources.run(300..400, &[SCRAPED], KERNEL, |_| 0.0);
    assert_eq!(sources.verdicts("job"), ["agent idle"], "a short silence changes nothing");
    sources.run(400..500, &[SCRAPED], KERNEL, |_| 0.0);
    assert_eq!(sources.verdicts("job"), ["dcgm idle"]);
    sources.run(500..700, &[AGENT, SCRAPED], KERNEL, |_| 0.0);
    assert_eq!(sources.verdicts("job"), ["dcgm idle"], "the verdict does not move back");
}

#[test]
fn a_card_with_no_uuid_is_known_by_its_node_and_index() {
    for uuid in ["", " gpu_uuid=00000000"] {
        let mut sources = Sources::new("");
        for time in (0..300).step_by(10) {
            for (labels, kernel) in [
                ("node=a gpu=0 job=agent", 0.0),
                ("node=a gpu=0 job=dcgm", 0.0),
                ("node=a gpu=1 job=agent", 1.0),
                ("node=b gpu=0 job=dcgm", 0.0),
            ] {
                sources.send(time, &format!("{labels}{uuid}"), KERNEL, kernel);
            }
        }
        assert_eq!(sources.verdicts("node gpu job"), ["a 0 agent idle", "b 0 dcgm idle"]);
    }
}

#[test]
fn sources_that_report_every_two_minutes_do_not_double_ecc_errors() {
    let mut sources = Sources::new("ecc_errors = 40");
    for time in (0..1200).step_by(120) {
        sources.send(time, AGENT, ECC, time as f64 / 10.0);
        sources.send(time + 90, SCRAPED, ECC, (time + 90) as f64 / 10.0);
    }
    assert_eq!(sources.verdicts("job"), NONE);
}
