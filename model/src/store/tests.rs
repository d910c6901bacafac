//! Tests of interning and eviction.

use std::collections::HashMap;

use proptest::prelude::*;

use super::*;
use crate::NAME_LABEL;

fn key(store: &mut Store, name: &str, pod: usize) -> SeriesKey {
    let labels = Labels::from_pairs([("pod", pod.to_string().as_str())]);
    store.plain_key(Metric::prometheus(name, FamilyType::Unknown), labels)
}

fn admit(store: &mut Store, name: &str, pod: usize) -> Option<SeriesId> {
    let key = key(store, name, pod);
    store.admit(key)
}

#[test]
fn idle_series_are_evicted_and_leave_nothing_behind() {
    let mut store = Store::new(1 << 20);
    let idle = admit(&mut store, "a", 1).unwrap();
    let held = admit(&mut store, "a", 2).unwrap();
    for _ in 0..=IDLE_SWEEPS {
        store.sweep(Sweep::Periodic, |keep| keep(held));
    }
    assert!(!store.renew(idle));
    assert_eq!(store.view(held).label("pod"), "2");

    let mut plans = SeriesMap::default();
    plans.insert(idle, "old");
    let successor = admit(&mut store, "a", 3).unwrap();
    assert_eq!(successor.index(), idle.index());
    assert_eq!(plans.get(successor), None);

    for _ in 0..=2 * IDLE_SWEEPS {
        store.sweep(Sweep::Periodic, |_| {});
    }
    assert_eq!(store.bytes(), 0);
}

#[test]
fn a_flood_evicts_itself_and_refuses_nothing() {
    let mut store = Store::new(100_000);
    let established = admit(&mut store, "a", 0).unwrap();
    admit(&mut store, "a", 0);
    for pod in 1..20_000 {
        assert!(admit(&mut store, "flood", pod).is_some());
        if store.is_full() {
            store.sweep(Sweep::Full, |_| {});
        }
        assert!(store.bytes() <= 100_000);
    }
    assert_eq!(admit(&mut store, "a", 0), Some(established));
}

#[test]
fn held_series_keep_their_place_when_they_fill_the_store() {
    let mut store = Store::new(100_000);
    let mut held = Vec::new();
    for pod in 0..20_000 {
        held.extend(admit(&mut store, "a", pod));
        if store.is_full() {
            store.sweep(Sweep::Full, |keep| held.iter().copied().for_each(keep));
        }
        assert!(store.bytes() <= 120_000);
    }
    assert_eq!(admit(&mut store, "a", 0), Some(held[0]));
    assert_eq!(admit(&mut store, "b", 0), None);

    store.sweep(Sweep::Full, |_| {});
    assert!(admit(&mut store, "b", 0).is_some());
}

#[test]
fn late_metadata_types_a_metric_without_splitting_it() {
    let mut store = Store::new(1 << 20);
    let untyped = store.describe(Metric::prometheus("a", FamilyType::Unknown));
    assert_eq!(store.describe(Metric::prometheus("a", FamilyType::Counter)), untyped);
    store.describe(Metric::prometheus("a", FamilyType::Unknown));
    assert_eq!(store.metrics[untyped].kind, Kind::Prometheus(FamilyType::Counter));
    assert_eq!(store.metrics.revision(untyped), 1);
}

proptest! {
    /// Checks that, whatever is evicted, an id never comes to name another series, and a series in
    /// the store has only one id.
    #[test]
    fn ids_never_change_meaning(steps in prop::collection::vec((0..3usize, 0..12usize, 0..10u8), 1..300)) {
        let mut store = Store::new(3000);
        let mut meanings = HashMap::new();
        for (name, pod, action) in steps {
            let name = ["a", "b", "c"][name];
            let labels = || Ok::<_, ()>(Labels::from_pairs([("pod", pod.to_string().as_str())]));
            let attrs = store.attrs.intern_bytes(Syntax(0), &[pod as u8], labels).unwrap();
            let key = SeriesKey { attrs, ..key(&mut store, name, 0) };
            let id = store.series(key);
            let view = store.view(id);
            prop_assert_eq!((view.label(NAME_LABEL), view.label("pod")), (name, &*pod.to_string()));
            prop_assert_eq!(*meanings.entry(id).or_insert((name, pod)), (name, pod));
            let live_ids = meanings.iter().filter(|(id, m)| **m == (name, pod) && store.series.is_live(**id));
            prop_assert_eq!(live_ids.count(), 1);
            match action {
                0 => store.sweep(Sweep::Full, |keep| keep(id)),
                1..4 => store.sweep(Sweep::Periodic, |_| {}),
                _ => 0,
            };
        }
    }
}
