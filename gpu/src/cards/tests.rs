//! Tests of which reports the table of cards takes to be about the same card.

use std::time::Duration;

use gpupipe_model::store::Store;
use gpupipe_model::{Labels, Metric, Timestamp};

use super::*;

const UUID: &str = "GPU-12345678-1234-4123-8123-123456789abc";

/// A table that numbers the cards in the order in which they are first seen.
struct Fleet {
    store: Store,
    cards: CardTable<usize>,
}

impl Fleet {
    fn new() -> Self {
        Self { store: Store::new(1 << 20), cards: CardTable::default() }
    }

    /// The number of the card of a series with these labels, with `?` if that is provisional.
    fn see(&mut self, labels: &str, second: u64) -> String {
        let labels = Labels::from_pairs(labels.split(' ').filter_map(|pair| pair.split_once('=')));
        let key = self.store.plain_key(Metric::default(), labels);
        let series = self.store.series(key);
        let key = match CardKey::of(self.store.view(series)) {
            Ok(key) => key,
            Err(reason) => return format!("{reason:?}"),
        };
        let time = Timestamp(0) + Duration::from_secs(1000 + second);
        let next = self.cards.len();
        let found = self.cards.find_or_insert(&key, time, |_| Some(next)).unwrap();
        let number = self.cards.sampled(found.card, time).unwrap();
        format!("{number}{}", if found.is_provisional { "?" } else { "" })
    }
}

/// Looks up each report (labels, and a time in seconds) in a new table, and returns the numbers of
/// the cards found. `$` in the labels stands for [`UUID`].
fn cards_of(reports: &[(&str, u64)]) -> String {
    let mut fleet = Fleet::new();
    let numbers = reports.iter().map(|&(labels, at)| fleet.see(&labels.replace('$', UUID), at));
    numbers.collect::<Vec<_>>().join(" ")
}

#[test]
fn placeholders_are_no_uuids() {
    for uuid in
        ["", "GPU-", "0", "00000000-0000-0000", "GPU-00000000", "0xFFFFFFFF", "N/A", "unknown"]
    {
        assert!(!is_usable_uuid(uuid), "{uuid}");
    }
    assert!(is_usable_uuid("GPU-00000000-0000-4000-8000-000000000000"));
}

#[test]
fn a_card_is_one_card_with_its_uuid_under_any_name_or_without_it() {
    let with = ("gpu_uuid=$ node=a gpu=0", 0);
    let without = ("node=a gpu=0 job=dcgm", 0);
    let stand_in = ("node=a gpu=0 gpu_uuid=GPU-a-0", 0);
    assert_eq!(cards_of(&[with, without, stand_in, ("card=$", 0)]), "0 0 0 0");
    assert_eq!(cards_of(&[without, with, ("gpu_uuid=$", 0)]), "0 0 0");
    assert_eq!(cards_of(&[("gpu_uuid=$", 0), without, with, without]), "0 1 0 0");
}

#[test]
fn without_a_uuid_cards_differ_by_cluster_machine_and_index() {
    let reports = [
        "node=a gpu=0 gpu_uuid=0000",
        "node=a gpu=1 gpu_uuid=0000",
        "node=b gpu=0",
        "node=b gpu=0 cluster=east",
        "node=localhost gpu=0 instance=x",
        "node=localhost gpu=0 instance=y",
        "node=a",
        "gpu=0",
    ];
    assert_eq!(cards_of(&reports.map(|labels| (labels, 0))), "0 1 2 3 4 5 NoCardLabel NoNodeLabel");
}

const ON_A: &str = "gpu_uuid=$ node=a gpu=0 job=dcgm instance=a";
const ON_B: &str = "gpu_uuid=$ node=b gpu=0 job=dcgm instance=b";

#[test]
fn a_uuid_at_two_locations_at_once_is_two_cards() {
    assert_eq!(cards_of(&[(ON_A, 0), (ON_B, 0)]), "0 1");
    assert_eq!(cards_of(&[(ON_A, 0), (ON_B, 7), (ON_A, 60), (ON_B, 67)]), "0 0? 0 1");
    let in_cluster = ["cluster=x", "cluster=y"].map(|cluster| format!("{ON_A} {cluster}"));
    assert_eq!(cards_of(&[(&in_cluster[0], 0), (&in_cluster[1], 0)]), "0 1");
    assert_eq!(cards_of(&[("gpu_uuid=$ node=a gpu=0", 0), ("gpu_uuid=$ node=a gpu=1", 0)]), "0 1");
    // A shared UUID is also detected when one machine's buffered samples all arrive before the
    // other machine's.
    assert_eq!(
        cards_of(&[(ON_A, 0), (ON_B, 7), (ON_B, 99), (ON_A, 15), (ON_B, 114)]),
        "0 0? 0 1 0"
    );
}

#[test]
fn a_uuid_that_has_left_its_old_location_is_the_same_card() {
    assert_eq!(cards_of(&[(ON_A, 0), (ON_B, 20), (ON_B, 50), (ON_B, 80)]), "0 0? 0? 0");
    assert_eq!(cards_of(&[(ON_A, 0), (ON_B, 900)]), "0 0");
}

#[test]
fn sources_that_name_a_location_differently_report_one_card() {
    for (one, other, second) in [
        (ON_A, "gpu_uuid=$ node=b gpu=1", 0),
        ("gpu_uuid=$ node=a gpu=0", "gpu_uuid=$ node=a.example.com gpu=0", 0),
        ("gpu_uuid=$ node=a gpu=0", "gpu_uuid=$ node=dcgm-exporter-x7 gpu=0", 0),
        // The next two cases are each one card: one exporter that is scraped at two addresses, and
        // two exporters on one machine.
        ("gpu_uuid=$ gpu=0 instance=a:9400", "gpu_uuid=$ gpu=0 instance=10.0.0.1:9400", 0),
        ("gpu_uuid=$ gpu=0 node=exporter-x", "gpu_uuid=$ gpu=0 node=exporter-y", 0),
        // One card can have two indices, because each sidecar exporter numbers only the cards that
        // it can see.
        (ON_A, "gpu_uuid=$ node=a gpu=1 job=dcgm instance=c", 0),
        ("gpu_uuid=$ node=a gpu=0", "gpu_uuid=$ node=a gpu=1", 3),
    ] {
        assert_eq!(cards_of(&[(one, 0), (other, second), (one, 10)]), "0 0 0", "{other}");
    }
}

#[test]
fn a_source_with_no_uuid_follows_a_replaced_card() {
    let mut store = Store::new(1 << 20);
    let mut cards = CardTable::default();
    let mut find = |cards: &mut CardTable<String>, uuid: &str, time: u64| {
        let labels = Labels::from_pairs([("node", "a"), ("gpu", "0"), ("gpu_uuid", uuid)]);
        let key = store.plain_key(Metric::default(), labels);
        let series = store.series(key);
        let key = CardKey::of(store.view(series)).unwrap();
        cards.find_or_insert(&key, Timestamp(time), |id| Some(id.into())).unwrap().card
    };
    find(&mut cards, "old", 1);
    let without_uuid = find(&mut cards, "", 1);
    find(&mut cards, "new", 2);
    assert!(!cards.is_current(without_uuid), "the series must be looked up again");
    // A stale marker from the replaced card must not make series with no UUID match that card
    // again.
    find(&mut cards, "old", 0);
    let without_uuid = find(&mut cards, "", 3);
    assert_eq!(cards.get_mut(without_uuid).unwrap(), "new");
}

#[test]
fn an_exporter_and_its_replacement_may_overlap() {
    assert_eq!(
        cards_of(&[(ON_A, 0), (ON_B, 7), (ON_A, 30), (ON_B, 37), (ON_B, 200)]),
        "0 0? 0 0? 0"
    );
    let pods =
        ["x", "y"].map(|pod| format!("gpu_uuid=$ node=dcgm-exporter-{pod} gpu=0 instance={pod}"));
    assert_eq!(
        cards_of(&[(&pods[0], 0), (&pods[1], 7), (&pods[0], 900), (&pods[1], 907)]),
        "0 0 0 0"
    );
}

#[test]
fn a_card_that_was_split_by_a_long_overlap_becomes_one_again() {
    let mut fleet = Fleet::new();
    let mut round = |reports: &[&str], second| {
        fleet.cards.retain(|_| true);
        let seen =
            (second..).zip(reports).map(|(at, labels)| fleet.see(&labels.replace('$', UUID), at));
        seen.collect::<Vec<_>>().join(" ")
    };
    let agent = "gpu_uuid=$ node=n gpu=0";
    assert_eq!(round(&[agent, ON_A, ON_B], 0), "0 0 0?");
    assert_eq!(round(&[ON_A, ON_B, agent], 100), "0 1 2");
    assert_eq!(round(&[ON_A, ON_B, agent], 200), "0 1 2");
    assert_eq!(round(&[ON_B, agent], 400), "1 2");
    assert_eq!(round(&[ON_B, agent], 415), "1 1");
}

#[test]
fn a_machine_is_the_same_with_and_without_its_domain() {
    let [short, long, other] =
        ["node=a gpu=0", "node=a.rack1 gpu=0", "node=a.rack2 gpu=0"].map(|at| (at, 0));
    assert_eq!(cards_of(&[short, long]), "0 0");
    assert_eq!(cards_of(&[long, other, short]), "0 1 0");
}

#[test]
fn a_saved_table_remembers_a_shared_uuid() {
    let mut fleet = Fleet::new();
    assert_eq!(fleet.see("gpu_uuid=x node=a gpu=0", 0), "0");
    assert_eq!(fleet.see("gpu_uuid=x node=b gpu=0", 0), "1");
    let mut bytes = Vec::new();
    gpupipe_model::state::write_plain(&fleet.cards, &mut bytes).unwrap();
    fleet.cards = gpupipe_model::state::read_plain(&mut bytes.as_slice()).unwrap();
    assert_eq!(fleet.see("gpu_uuid=x node=b gpu=0", 10), "1");
    assert_eq!(fleet.see("node=a gpu=0", 10), "0");
}
