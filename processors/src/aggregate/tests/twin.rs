//! The gauge outputs against a slow twin, over generated streams.

use std::collections::BTreeMap;

use proptest::prelude::*;

use super::{Config, config};
use crate::testing::{Rig, STALE, at};

const WINDOW: i64 = 60;

/// A series: its tenant, and its samples by second. The last is its stale marker.
type Life = (u8, BTreeMap<i64, Option<f64>>);

fn life() -> impl Strategy<Value = Life> {
    let steps = prop::collection::vec((1..WINDOW, -1000..1000i32), 1..12);
    (0..2u8, 1..100i64, steps).prop_map(|(tenant, mut time, steps)| {
        let mut samples = BTreeMap::new();
        for (gap, value) in steps {
            samples.insert(time, Some(f64::from(value) / 8.0));
            time += gap;
        }
        samples.insert(time, None);
        (tenant, samples)
    })
}

/// The outputs for one group and window, by asking each second which series are live.
fn slow_twin(group: &[&Life], end: i64) -> Option<[f64; 6]> {
    let sampled = |life: &&Life| -> Vec<f64> {
        life.1.range(end - WINDOW + 1..=end).filter_map(|(_, value)| *value).collect()
    };
    let samples: Vec<_> = group.iter().map(sampled).filter(|own| !own.is_empty()).collect();
    let values = || samples.iter().flatten().copied();
    let (min, max) = (values().reduce(f64::min)?, values().reduce(f64::max)?);

    let nth_time = |life: &Life, nth| *life.1.keys().nth(nth).unwrap();
    let [round_start, round_end] =
        [0, 1].map(|n| group.iter().map(|l| nth_time(l, n)).min().unwrap());
    let instant = |second| -> Vec<f64> {
        let value = |life: &&Life| {
            let (born, own) = (nth_time(life, 0), sampled(life));
            let backdated =
                born < round_end && born <= end && (round_start..born).contains(&second);
            let held = if backdated { 0.0 } else { (*life.1.range(..=second).next_back()?.1)? };
            Some(if own.is_empty() { held } else { own.iter().sum::<f64>() / own.len() as f64 })
        };
        group.iter().filter_map(value).collect()
    };
    let mut instants: Vec<_> = (end - WINDOW..end).map(instant).filter(|v| !v.is_empty()).collect();
    if instants.is_empty() {
        instants.push(instant(end));
    }
    let (all, seconds) = (instants.concat(), instants.len() as f64);
    let total: f64 = all.iter().sum();
    let mut means: Vec<_> =
        samples.iter().map(|own| own.iter().sum::<f64>() / own.len() as f64).collect();
    means.sort_by(f64::total_cmp);
    let p75 = means[(means.len() - 1) * 3 / 4];
    Some([total / seconds, total / all.len() as f64, min, max, samples.len() as f64, p75])
}

proptest! {
    /// `delay` holds back every other series' samples, within the grace. A restart changes nothing.
    #[test]
    fn outputs_equal_the_slow_twin(lives in prop::collection::vec(life(), 1..7), delay in 0..10i64, restart in 1..400i64) {
        let config = config("w", "'sum', 'avg', 'min', 'max', 'count', 'p75'");
        let mut rig = Rig::new::<Config>(&config);
        let mut results = BTreeMap::<_, Vec<f64>>::new();
        for now in 0..1100 {
            for (nth, (tenant, samples)) in lives.iter().enumerate() {
                let time = now - delay * (nth as i64 % 2);
                if let Some(value) = samples.get(&time) {
                    rig.send_at(now, time, &[(&format!("w t={tenant} n={nth}"), value.unwrap_or(STALE))]);
                }
            }
            for point in rig.tick_batch(now).iter().filter(|point| !point.is_stale()) {
                let Ok(tenant) = rig.store.view(point.series).label("t").parse::<u8>() else { continue };
                results.entry((tenant, point.time)).or_default().extend(point.number());
            }
            if now == restart {
                prop_assert_eq!(rig.restart::<Config>(&config, now), [""; 0]);
            }
            if now % 97 == 0 {
                rig.sweep();
            }
        }
        for (tenant, end) in (0..2).flat_map(|t| (1..18).map(move |n| (t, n * WINDOW))) {
            let group: Vec<_> = lives.iter().filter(|life| life.0 == tenant).collect();
            let expected = slow_twin(&group, end).map_or(Vec::new(), Vec::from);
            let found = results.remove(&(tenant, at(end))).unwrap_or_default();
            let close = found.iter().zip(&expected).all(|(a, b)| (a - b).abs() < 1e-9);
            prop_assert!(close && found.len() == expected.len(), "{tenant}@{end}: {found:?}, not {expected:?}");
        }
        prop_assert!(results.is_empty());
    }
}
