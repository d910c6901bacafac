//! Tests that state and batches come back whole in another store, and that damage is an error.

use std::collections::BTreeMap;

use proptest::prelude::*;
use serde::{Deserialize, Serialize};

use super::*;
use crate::store::{AttrsId, SeriesId, SeriesMap, Sweep};
use crate::{
    Attribute, Batch, Buckets, Exemplar, ExponentialHistogram, FamilyType, Histogram, Kind, Labels,
    Metric, Number, Point, Stats, Summary, Timestamp, Typed, Value,
};

fn series(store: &mut Store, name: &str) -> SeriesId {
    let labels = [Attribute::text("z", name), Attribute::typed("a", Typed::Int(-7))];
    let metric = Metric::prometheus(name, FamilyType::Unknown);
    let key = store.plain_key(metric, labels.into_iter().collect());
    store.series(key)
}

fn save(value: &impl Serialize, store: &Store) -> Vec<u8> {
    let mut writer = StateWriter::default();
    writer.write(value).unwrap();
    writer.finish(store).unwrap()
}

#[derive(Debug, Deserialize, PartialEq, Serialize)]
enum Shape {
    Unit,
    One(Option<Option<i64>>),
    Two(u64, bool),
    Named { text: String, bits: BTreeMap<u8, Vec<u64>> },
}

fn shape() -> impl Strategy<Value = Shape> {
    prop_oneof![
        Just(()).prop_map(|()| Shape::Unit),
        any::<Option<Option<i64>>>().prop_map(Shape::One),
        (any::<u64>(), 0..64u32, any::<bool>()).prop_map(|(n, by, b)| Shape::Two(n >> by, b)),
        (
            ".{0,4}",
            prop::collection::btree_map(any::<u8>(), any::<[u64; 2]>().prop_map(Vec::from), 0..3)
        )
            .prop_map(|(text, bits)| Shape::Named { text, bits }),
    ]
}

proptest! {
    #[test]
    fn values_come_back_bit_for_bit(shapes in prop::collection::vec(shape(), 0..8), bits: u64) {
        let floats = [f64::from_bits(bits), -0.0, 0.0, 1.5, f64::INFINITY];
        let store = &mut Store::new(1 << 20);
        let bytes = save(&(&shapes, floats), store);
        let read: (Vec<Shape>, [f64; 5]) = StateReader::open(&bytes, store)?.read()?;
        prop_assert_eq!((read.0, read.1.map(f64::to_bits)), (shapes, floats.map(f64::to_bits)));
    }

    #[test]
    fn damaged_bytes_cause_no_panic(at: usize, byte: u8, cut: bool) {
        let store = &mut Store::new(1 << 20);
        let id = series(store, "a");
        let batch = every_kind_of_point(id);
        let mut state = save(&(id, &batch), store);
        let mut log = Vec::new();
        BatchWriter::default().write(&batch, store, &mut log)?;
        for bytes in [&mut state, &mut log] {
            let at = at % bytes.len();
            if cut { bytes.truncate(at) } else { bytes[at] = byte }
        }
        let store = &mut Store::new(1 << 20);
        let state = StateReader::open(&state, store).and_then(|mut state| state.read::<(SeriesId, Batch)>());
        let log = BatchReader::default().read(&log, &mut Batch::default(), store);
        prop_assert!(!cut || state.is_err() && log.is_err());
    }
}

#[test]
fn a_struct_may_gain_lose_and_reorder_fields() {
    #[derive(Serialize)]
    struct Old {
        gone: Vec<Shape>,
        a: u32,
        b: f64,
    }
    #[derive(Debug, Deserialize, PartialEq)]
    struct New {
        b: f64,
        #[serde(alias = "a")]
        renamed: u64,
        #[serde(default)]
        added: bool,
    }
    let store = &mut Store::new(1 << 20);
    let named = Shape::Named { text: "x".into(), bits: BTreeMap::new() };
    let bytes =
        save(&Old { gone: vec![Shape::Unit, Shape::Two(1, true), named], a: 3, b: 0.1 }, store);
    let new: New = StateReader::open(&bytes, store).unwrap().read().unwrap();
    assert_eq!(new, New { b: 0.1, renamed: 3, added: false });
}

#[test]
fn ids_name_the_same_series_in_the_readers_store() {
    let old = &mut Store::new(1 << 20);
    let evicted = [series(old, "gone"), series(old, "gone_too")];
    let evicted_attrs = old.key(evicted[0]).attrs;
    old.sweep(Sweep::Full, |_| {});
    let kept = series(old, "kept");
    series(old, "in_an_evicted_slot");
    series(old, "unnamed");
    let mut map = SeriesMap::default();
    map.insert(evicted[1], 1);
    map.insert(kept, 2);
    let bytes = save(&(kept, evicted, evicted_attrs, map, SeriesId::PENDING), old);

    let new = &mut Store::new(1 << 20);
    series(new, "other");
    let mut reader = StateReader::open(&bytes, new).unwrap();
    let (id, evicted, attrs, map, pending): (_, [_; 2], AttrsId, SeriesMap<u8>, SeriesId) =
        reader.read().unwrap();
    assert_eq!(new.interned_series(), 3);
    assert_eq!(id, series(new, "kept"));
    assert_eq!(new.view(id).attrs.as_received().next().unwrap().key, "z");
    assert!(!new.contains(evicted[0]) && !new.attrs.contains(attrs) && evicted[0] != evicted[1]);
    assert_eq!(map.iter().collect::<Vec<_>>(), [(id, 2)]);
    assert_eq!(pending, SeriesId::PENDING);
}

#[test]
fn label_sets_come_back_equal_whatever_their_order_or_size() {
    let keys: Vec<_> = (0..40).map(|n| format!("k{n:02}é")).collect();
    for size in [0, 3, 40] {
        let sorted = || keys[..size].iter().map(|key| (&**key, &key[1..]));
        for labels in [Labels::from_pairs(sorted()), Labels::from_pairs(sorted().rev())] {
            let mut bytes = Vec::new();
            write_plain(&labels, &mut bytes).unwrap();
            let read: Labels = read_plain(&mut &bytes[..]).unwrap();
            assert!(read == labels && read.as_received().eq(labels.as_received()));
            assert!(sorted().all(|(key, value)| read.get(key) == Some(value)));
            assert_eq!(read.get("k99é"), None);
        }
    }
}

fn every_kind_of_point(series: SeriesId) -> Batch {
    let stats = Stats { count: 3, sum: Some(0.1), min: None, max: Some(9.0) };
    let positive = Some(Buckets { offset: -2, counts: &[1, 2] });
    let attributes = Labels::from_pairs([("k", "v")]);
    let exemplars = [Exemplar { trace_id: Some([9; 16]), attributes, ..Exemplar::default() }];
    let sample = Point::sample(series, Timestamp(5), 0.1);
    let values = [
        Value::Number(Number::Double(700.0)),
        Value::Number(Number::Int(-1)),
        Value::Histogram(Histogram { stats, bounds: &[1.0], counts: &[1, 2] }),
        Value::Exponential(ExponentialHistogram {
            stats,
            scale: -1,
            positive,
            ..Default::default()
        }),
        Value::Summary(Summary { count: 1, sum: 2.0, quantiles: &[[0.5, 2.0]] }),
        Value::None,
    ];
    let mut batch = Batch::default();
    batch.extend([
        sample,
        Point::stale(series, Timestamp(6)),
        Point { exemplars: &exemplars, ..sample },
    ]);
    batch.extend(values.map(|value| Point { value, start: Timestamp(1), ..sample }));
    batch
}

#[test]
fn a_log_of_batches_follows_evictions_and_changes_of_type() {
    let (old, new) = (&mut Store::new(1 << 20), &mut Store::new(1 << 20));
    let (mut writer, mut reader) = (BatchWriter::default(), BatchReader::default());
    let mut batch = Batch::default();
    series(new, "other");
    for name in ["first", "second"] {
        for kind in [FamilyType::Unknown, FamilyType::Counter] {
            let id = series(old, name);
            old.describe(Metric::prometheus(name, kind));
            let mut bytes = Vec::new();
            writer.write(&every_kind_of_point(id), old, &mut bytes).unwrap();
            reader.read(&bytes, &mut batch, new).unwrap();
            let id = series(new, name);
            assert!(batch.iter().eq(every_kind_of_point(id).iter()));
            assert_eq!(new.view(id).metric.kind, Kind::Prometheus(kind));
        }
        for _ in 0..7 {
            old.sweep(Sweep::Periodic, |_| {});
        }
        let mut bytes = Vec::new();
        writer.write_evictions(old, &mut bytes);
        reader.read_evictions(&bytes, new).unwrap();
        reader.holds(&mut |_| panic!("an evicted series is held"));
    }
}

#[test]
fn a_restored_slab_fills_the_same_positions() {
    let mut slab = Slab::new();
    (0..5).for_each(|value| assert_eq!(slab.insert(value), value));
    assert_eq!([1, 4, 2].map(|position| slab.remove(position)), [1, 4, 2].map(Some));
    let store = &mut Store::new(1 << 20);
    let bytes = save(&slab, store);
    let mut restored: Slab<usize> = StateReader::open(&bytes, store).unwrap().read().unwrap();
    assert_eq!([0; 4].map(|value| restored.insert(value)), [2, 4, 1, 5]);
}

#[test]
fn a_repeated_timestamp_takes_one_byte() {
    let times = [1_u64 << 60, 1 << 60, 1 << 61, 1 << 60];
    let mut store = Store::new(1 << 20);
    let mut writer = StateWriter::default();
    writer.write(&times).unwrap();
    writer.write(&times).unwrap();
    let bytes = writer.finish(&store).unwrap();
    let mut reader = StateReader::open(&bytes, &mut store).unwrap();
    assert_eq!([reader.read::<[u64; 4]>().unwrap(), reader.read().unwrap()], [times; 2]);

    let mut plain = Vec::new();
    super::write_plain(&times, &mut plain).unwrap();
    assert_eq!(plain.len(), 2 + 3 * 9 + 1);
}

#[test]
fn a_sink_gets_the_same_bytes_in_pieces() {
    let store = &mut Store::new(1 << 30);
    let names = (0..300).map(|n| format!("{n:05000}"));
    let value: Vec<_> = names.map(|name| (series(store, &name), name)).collect();
    let (sender, pieces) = std::sync::mpsc::channel();
    let mut writer = StateWriter::with_sink(Box::new(move |piece| sender.send(piece).unwrap()));
    writer.write(&value).unwrap();
    let last = writer.finish(store).unwrap();
    let pieces: Vec<_> = pieces.into_iter().chain([last]).collect();
    assert_eq!(pieces.len(), 5);
    assert!(pieces.concat() == save(&value, store));
}
