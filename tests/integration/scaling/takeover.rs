//! Tests of gateway and broker failures behind Kafka. The results are compared with those of an
//! undisturbed gateway that receives the same points directly.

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

struct Fixture {
    topic: Topic,
    undisturbed: Backend,
    backend: Backend,
    single: Gpupipe,
    config: String,
    members: Vec<Gpupipe>,
    fleets: [Gpupipe; 2],
}

impl Fixture {
    /// Starts two gateways in one consumer group, and two fleets that both write to every
    /// partition.
    fn start(sender_timeout: &str) -> Self {
        let topic = Topic::new(2);
        let undisturbed = Backend::start();
        let backend = Backend::start();
        let config = format!(
            "reload_on_change = false\n{}",
            BY_NODE.config(&topic.receiver(sender_timeout), &backend)
        );
        let single = BY_NODE.gateway(&undisturbed);
        let members = [(); 2].map(|()| Gpupipe::run(&config));
        becomes(
            || members.each_ref().map(|member| member.self_metric("gpupipe_kafka_partitions")),
            [1.0; 2],
        );
        let fleets =
            [1, 3].map(|seed| fleet(seed, NODES / 2, &[to_one(&single), topic.exporter("node")]));
        becomes(
            || members.each_ref().map(|member| member.self_metric("gpupipe_kafka_senders")),
            [2.0; 2],
        );
        wait_for_window(&backend, 4000);
        Self { topic, undisturbed, backend, single, config, members: members.into(), fleets }
    }

    /// Asserts that every gauge and raw sample equals the undisturbed gateway's, and that no
    /// counter grows more than it does there. A counter may miss the increase of up to
    /// `lost_windows` windows.
    #[track_caller]
    fn assert_undisturbed(self, lost_windows: usize) {
        let undisturbed = &self.undisturbed;
        let backend = &self.backend;
        let until = wait_for_window(undisturbed, 2000);
        assert_same(undisturbed, backend, until, |name| is_comparable(name) && !is_total(name));

        let [expected, found] = [undisturbed, backend]
            .map(|backend| increases(backend, "gpu_energy_joules:sum_total", until));
        for (key, increase) in &found {
            assert!(
                *increase <= expected[key] * (1.0 + 1e-9),
                "{key:?}: {increase} for {}",
                expected[key]
            );
        }
        let short = expected.iter().filter(|(key, wanted)| {
            !found.get(key).is_some_and(|increase| is_close(**wanted, *increase))
        });
        assert!(short.count() <= NODES as usize * lost_windows, "{expected:#?} {found:#?}");

        self.fleets.into_iter().for_each(stop);
        stop(self.single);
        let seconds =
            |backend| increases(backend, "gpu_usage_seconds_total", i64::MAX).values().sum::<f64>();
        let expected = seconds(undisturbed);
        let cards = f64::from(8 * NODES);
        let least = expected * (1.0 - 1e-9) - 2.0 * cards * lost_windows as f64;
        let settled = now_millis() + 5000;
        let is_settled = |sample: &Sample| sample.millis > settled;
        let nodes = || {
            BTreeSet::from_iter(
                backend
                    .samples()
                    .select("gpu_usage_seconds_total")
                    .filter(|sample| is_settled(sample))
                    .map(|sample| sample.labels["node"].clone()),
            )
        };
        becomes(|| nodes().len(), NODES as usize);
        let found = seconds(backend);
        assert!((least..=expected * (1.0 + 1e-9)).contains(&found), "{found} for {expected}");
        self.members.iter().for_each(Gpupipe::assert_drained);
    }
}

#[test]
fn a_gateway_is_killed_in_the_middle_of_a_window() {
    let mut fixture = Fixture::start("3s");
    sleep(Duration::from_millis((3000 - now_millis() % 2000) as u64));
    drop(fixture.members.remove(0));
    becomes(|| fixture.members[0].self_metric("gpupipe_kafka_partitions"), 2.0);
    becomes(
        || fixture.members[0].self_metric("gpupipe_points_dropped_total reason=replayed") > 0.0,
        true,
    );
    fixture.assert_undisturbed(2);
}

#[test]
fn gateways_that_come_go_and_reload_lose_nothing() {
    let mut fixture = Fixture::start("3s");
    stop(fixture.members.remove(0));
    fixture.members.push(Gpupipe::run(&fixture.config));
    assert!(
        fixture.members[0]
            .reload(&fixture.config.replace("grace = '4s'", "grace = '4s'\nkeep_input = true"))
    );
    fixture.members[0].process.logged("leaving");
    becomes(
        || {
            fixture
                .members
                .iter()
                .map(|member| member.self_metric("gpupipe_kafka_partitions"))
                .collect::<Vec<_>>()
        },
        [1.0; 2],
    );
    fixture.assert_undisturbed(2);
}

#[test]
fn a_broker_stops_and_the_senders_come_back_one_by_one() {
    let fixture = Fixture::start("10s");
    if !fixture.topic.set_running(false) {
        return;
    }
    // Keep the broker down for longer than an aggregation window would wait for a silent sender.
    sleep(Duration::from_secs(15));
    fixture.fleets[1].process.signal("STOP");
    fixture.topic.set_running(true);
    sleep(Duration::from_millis(1500));
    fixture.fleets[1].process.signal("CONT");
    fixture.assert_undisturbed(2);
}
