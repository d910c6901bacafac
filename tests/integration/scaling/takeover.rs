//! Faults behind Kafka, beside a gateway that is sent the same points directly and is never disturbed.

use std::collections::BTreeSet;
use std::thread::sleep;
use std::time::Duration;

use super::broker::Topic;
use super::*;
use crate::support::becomes;

const NODES: u32 = 8;

fn is_total(name: &str) -> bool {
    name.starts_with("gpu_usage") || name.ends_with(":sum_total")
}

struct Rig {
    topic: Topic,
    undisturbed: Backend,
    backend: Backend,
    single: Gpupipe,
    config: String,
    members: Vec<Gpupipe>,
    fleets: [Gpupipe; 2],
}

impl Rig {
    /// Two members read two senders, who both write to every partition.
    fn start(sender_timeout: &str) -> Self {
        let (topic, undisturbed, backend) = (Topic::new(2), Backend::start(), Backend::start());
        let config = format!(
            "reload_on_change = false\n{}",
            BY_NODE.config(&topic.receiver(sender_timeout), &backend)
        );
        let (single, members) =
            (BY_NODE.gateway(&undisturbed), [(); 2].map(|()| Gpupipe::run(&config)));
        becomes(|| members.each_ref().map(|own| own.own("gpupipe_kafka_partitions")), [1.0; 2]);
        let fleets =
            [1, 3].map(|seed| fleet(seed, NODES / 2, &[to_one(&single), topic.exporter("node")]));
        becomes(|| members.each_ref().map(|own| own.own("gpupipe_kafka_senders")), [2.0; 2]);
        windows_pass(&backend, 4000);
        Self { topic, undisturbed, backend, single, config, members: members.into(), fleets }
    }

    /// Every gauge and raw sample is the same, and no counter gains more than it should. Each may
    /// fall short by `lost_windows`.
    #[track_caller]
    fn assert_undisturbed(self, lost_windows: usize) {
        let (undisturbed, backend) = (&self.undisturbed, &self.backend);
        let until = windows_pass(undisturbed, 2000);
        assert_same(undisturbed, backend, until, |name| is_comparable(name) && !is_total(name));

        let [expected, found] =
            [undisturbed, backend].map(|own| rises(own, "gpu_energy_joules:sum_total", until));
        for (key, rise) in &found {
            assert!(*rise <= expected[key] * (1.0 + 1e-9), "{key:?}: {rise} for {}", expected[key]);
        }
        let short = expected
            .iter()
            .filter(|(key, own)| !found.get(key).is_some_and(|rise| is_close(**own, *rise)));
        assert!(short.count() <= NODES as usize * lost_windows, "{expected:#?} {found:#?}");

        self.fleets.into_iter().for_each(stop);
        stop(self.single);
        let seconds = |own| rises(own, "gpu_usage_seconds_total", i64::MAX).values().sum::<f64>();
        let (expected, cards) = (seconds(undisturbed), f64::from(8 * NODES));
        let least = expected * (1.0 - 1e-9) - 2.0 * cards * lost_windows as f64;
        let settled = now_millis() + 5000;
        let is_settled = |own: &Sample| own.millis > settled;
        let nodes = || {
            BTreeSet::from_iter(
                backend
                    .samples()
                    .select("gpu_usage_seconds_total")
                    .filter(|own| is_settled(own))
                    .map(|own| own.labels["node"].clone()),
            )
        };
        becomes(|| nodes().len(), NODES as usize);
        let found = seconds(backend);
        assert!((least..=expected * (1.0 + 1e-9)).contains(&found), "{found} for {expected}");
        self.members.iter().for_each(Gpupipe::assert_ledger_balances);
    }
}

#[test]
fn a_gateway_is_killed_in_the_middle_of_a_window() {
    let mut rig = Rig::start("3s");
    sleep(Duration::from_millis((3000 - now_millis() % 2000) as u64));
    drop(rig.members.remove(0));
    becomes(|| rig.members[0].own("gpupipe_kafka_partitions"), 2.0);
    becomes(|| rig.members[0].own("gpupipe_points_dropped_total reason=replayed") > 0.0, true);
    rig.assert_undisturbed(2);
}

#[test]
fn gateways_that_come_go_and_reload_lose_nothing() {
    let mut rig = Rig::start("3s");
    stop(rig.members.remove(0));
    rig.members.push(Gpupipe::run(&rig.config));
    assert!(
        rig.members[0]
            .reload(&rig.config.replace("grace = '4s'", "grace = '4s'\nkeep_input = true"))
    );
    rig.members[0].process.logged("leaving");
    becomes(
        || rig.members.iter().map(|own| own.own("gpupipe_kafka_partitions")).collect::<Vec<_>>(),
        [1.0; 2],
    );
    rig.assert_undisturbed(2);
}

#[test]
fn a_broker_stops_and_the_senders_come_back_one_by_one() {
    let rig = Rig::start("10s");
    if !rig.topic.set_running(false) {
        return;
    }
    // Longer than the windows would wait for a silent sender.
    sleep(Duration::from_secs(15));
    rig.fleets[1].process.signal("STOP");
    rig.topic.set_running(true);
    sleep(Duration::from_millis(1500));
    rig.fleets[1].process.signal("CONT");
    rig.assert_undisturbed(2);
}
