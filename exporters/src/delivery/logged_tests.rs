//! Tests of logged batches through whole exporters, on the real disk and with no task running.

use std::sync::Arc;

use gpupipe_model::store::Store;
use gpupipe_model::{Batch, Kind, Labels, Metric, Point, Temporality, Timestamp};
use gpupipe_pipeline::component::{Config, Context, Exporter, ExporterContext, Stamp, Stop};
use gpupipe_pipeline::disk::LocalDisk;
use gpupipe_pipeline::memory::Memory;
use gpupipe_pipeline::metrics::{Registry, Role};
use tempfile::TempDir;

const NOW: Timestamp = Timestamp(1 << 60);
const REMOTE_WRITE: &str = "url = 'http://127.0.0.1:1'";

/// Starts an exporter, and drops its task, so that nothing is sent.
fn start<C: Config<dyn Exporter>>(
    keys: &str,
    name: &str,
    predecessor: Option<&str>,
    folder: &TempDir,
) -> Box<dyn Exporter> {
    let context = Context::new(Registry::default().meter(Role::Exporter, name), folder.path());
    let mut exporter = toml::from_str::<C>(keys).unwrap().build(&context).unwrap();
    let context = ExporterContext {
        state_dir: Some(folder.path().into()),
        disk: Arc::new(LocalDisk),
        shared: Default::default(),
        memory: Memory::new(1 << 30, || 0),
        predecessor: predecessor.map(String::from),
    };
    exporter.open(&context).unwrap();
    drop(exporter.start(Stop::new()).unwrap());
    exporter.commit();
    exporter
}

fn remote_write(folder: &TempDir) -> Box<dyn Exporter> {
    start::<crate::remote_write::Config>(REMOTE_WRITE, "out", None, folder)
}

/// A delta of 1 for each of `series` series, whose label has at least `width` bytes.
fn deltas(store: &mut Store, second: u64, series: usize, width: usize) -> Batch {
    let kind = Kind::Sum { temporality: Temporality::DELTA, monotonic: true };
    let mut batch = Batch::default();
    for n in 0..series {
        let labels = Labels::from_pairs([("node", &*format!("{n:width$}"))]);
        let key = store.plain_key(Metric { name: "m".into(), kind, ..Metric::default() }, labels);
        batch.push(Point::sample(store.series(key), Timestamp(second * 1_000_000_000), 1.0));
    }
    batch
}

/// Writes the logged batches from 1 to `last`, and waits for their receipt.
async fn replay(exporter: &mut dyn Exporter, store: &mut Store, last: u64) {
    for sequence in 1..=last {
        let batch = deltas(store, sequence, 20, 0);
        if let Some(work) = exporter.write_logged(&batch, store, NOW, Stamp { log: 7, sequence }) {
            work();
        }
    }
    assert!(exporter.receipt().unwrap().await);
}

#[tokio::test]
async fn a_replay_queues_each_batch_once_and_restores_the_totals() {
    let folder = TempDir::new().unwrap();
    let mut store = Store::new(1 << 24);
    replay(&mut *remote_write(&folder), &mut store, 2).await;
    let mut exporter = remote_write(&folder);
    replay(&mut *exporter, &mut store, 3).await;
    assert_eq!(exporter.close().points, 60);

    let mut totals = gpupipe_model::cumulative::Accumulator::new(Default::default());
    totals.load_bytes(&exporter.save_totals(&store).unwrap(), &mut store).unwrap();
    let next = deltas(&mut store, 4, 1, 0);
    assert_eq!(totals.add(&next.get(0), &store, NOW).unwrap().point.number(), Some(4.0));
}

#[tokio::test]
async fn a_sharded_replay_repeats_batches_only_if_they_are_divided_differently() {
    let folder = TempDir::new().unwrap();
    let mut store = Store::new(1 << 24);
    for (key, last, points) in [("node", 2, 40), ("node", 3, 60), ("cluster", 3, 120)] {
        let keys = format!(
            "endpoints = ['http://127.0.0.1:1', 'http://127.0.0.1:2']\nshard_by = ['{key}']"
        );
        let mut exporter = start::<crate::otlp::Config>(&keys, "out", None, &folder);
        replay(&mut *exporter, &mut store, last).await;
        assert_eq!(exporter.close().points, points);
    }
}

#[tokio::test]
async fn nothing_of_a_large_batch_is_stored_unless_its_work_runs() {
    let folder = TempDir::new().unwrap();
    let mut store = Store::new(1 << 28);
    let mut exporter = remote_write(&folder);
    let batch = deltas(&mut store, 1, 3000, 2000);
    drop(exporter.write_logged(&batch, &store, NOW, Stamp { log: 7, sequence: 1 }));
    assert!(!exporter.receipt().unwrap().await && !exporter.has_room());
    assert_eq!(exporter.close().lost, 3000);
    assert_eq!(remote_write(&folder).close().points, 0);
}

#[tokio::test]
async fn a_receipt_fails_if_the_disk_does_and_no_task_can_deliver() {
    let folder = TempDir::new().unwrap();
    let mut store = Store::new(1 << 24);
    let mut exporter = remote_write(&folder);
    let queues = folder.path().join("queues");
    std::fs::remove_dir_all(&queues).unwrap();
    std::fs::write(&queues, "not a folder").unwrap();
    exporter.write(&deltas(&mut store, 1, 5, 0), &store, NOW).unwrap()();
    assert!(!exporter.receipt().unwrap().await);
    std::fs::remove_file(&queues).unwrap();
    assert!(exporter.receipt().unwrap().await);
    assert_eq!(remote_write(&folder).close().points, 5);
}

#[tokio::test]
async fn a_renamed_exporter_takes_its_predecessors_folder() {
    let folder = TempDir::new().unwrap();
    replay(&mut *remote_write(&folder), &mut Store::new(1 << 24), 1).await;
    assert_eq!(start::<crate::file::Config>("", "new", Some("out"), &folder).close().points, 0);
    let mut renamed =
        start::<crate::remote_write::Config>(REMOTE_WRITE, "new", Some("out"), &folder);
    assert_eq!(renamed.close().points, 20);
    assert!(!folder.path().join("queues/out").exists());
}
