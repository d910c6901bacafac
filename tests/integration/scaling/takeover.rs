//! Tests of gateway and broker failures behind Kafka. The results are compared with those of an
//! undisturbed gateway that receives the same points directly.

use std::thread::sleep;
use std::time::Duration;

use super::broker::Topic;
use super::kafka::assert_same_results;
use super::*;
use crate::support::becomes;

const NODES: u32 = 8;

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

    /// Asserts that every sample, rollup and total equals the undisturbed gateway's, and that no
    /// counter has fallen by so much as one bit.
    #[track_caller]
    fn assert_undisturbed(self) {
        let until = wait_for_window(&self.undisturbed, 2000);
        self.assert_undisturbed_until(until);
    }

    #[track_caller]
    fn assert_undisturbed_until(self, until: i64) {
        let undisturbed = &self.undisturbed;
        let backend = &self.backend;
        assert_same_results(undisturbed, backend, until);

        self.fleets.into_iter().for_each(stop);
        stop(self.single);
        let mut last = BTreeMap::new();
        let is_total = |name: &str| name.starts_with("gpu_usage") || name.ends_with(":sum_total");
        for ((labels, millis), value) in table(backend.samples(), i64::MAX, is_total) {
            let before = last.insert(labels.clone(), value).unwrap_or_default();
            assert!(value >= before || value.is_nan(), "{labels:?} falls at {millis}");
        }
        for member in &self.members {
            assert_eq!(member.self_metric("gpupipe_kafka_lost_states_total"), 0.0);
            member.assert_drained();
        }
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
    fixture.assert_undisturbed();
}

#[test]
fn a_frozen_gateway_wakes_after_it_has_lost_its_partition() {
    let fixture = Fixture::start("3s");
    let partitions =
        |member: usize| fixture.members[member].self_metric("gpupipe_kafka_partitions");
    fixture.members[0].process.signal("STOP");
    becomes(|| partitions(1), 2.0);
    wait_for_window(&fixture.backend, 0);
    fixture.members[0].process.signal("CONT");
    becomes(|| partitions(1), 1.0);
    fixture.assert_undisturbed();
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
    becomes(|| fixture.members[0].process.log().matches("(replaying").count() > 1, true);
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
    fixture.assert_undisturbed();
}

#[test]
fn a_broker_stops_and_the_senders_come_back_one_by_one() {
    let fixture = Fixture::start("10s");
    if !fixture.topic.set_running(false) {
        return;
    }
    // Keep the broker down for longer than an aggregation window would wait for a silent sender.
    sleep(Duration::from_secs(15));
    // The frozen fleet misses scrapes, and usage waits long for those. So only the backlog is compared.
    let until = now_millis() - 4000;
    fixture.fleets[1].process.signal("STOP");
    fixture.topic.set_running(true);
    sleep(Duration::from_millis(1500));
    fixture.fleets[1].process.signal("CONT");
    fixture.assert_undisturbed_until(until);
}
