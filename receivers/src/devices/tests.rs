//! Tests that each card keeps a separate identity, whatever UUID its driver reports, and keeps its
//! XID counts over a restart.

use std::sync::Arc;
use std::time::Instant;

use gpupipe_gpu::catalogue::Field;
use gpupipe_model::store::Store;
use gpupipe_model::{Batch, Timestamp};
use gpupipe_pipeline::component::Stateful;
use parking_lot::Mutex;
use tracing::Span;

use super::card::ProbeId;
use super::checkpoint::Checkpoint;
use super::node::Node;
use super::stored::LogPosition;
use super::{Identity, Kind, Output, PciAddress, Report, State, XidEvent, XidInbox};

const NVML: usize = 0;
const DCGM: usize = 1;
const ZEROS: &str = "GPU-00000000-0000-0000-0000-000000000000";

fn gpu(index: u32, uuid: &str, address: &str) -> Arc<Identity> {
    let details = vec![("pci_bus_id".into(), address.into())];
    Arc::new(Identity { index, uuid: uuid.into(), details, ..Identity::default() })
}

/// A node with an NVML and a DCGM source, and every point that the node has emitted.
struct Machine {
    node: Node,
    session: u64,
    store: Store,
    batch: Batch,
}

impl Machine {
    fn new() -> Self {
        let mut node = Node::default();
        node.join("nvml".into(), Span::none(), Kind::Nvml, "n1".into());
        node.join("dcgm".into(), Span::none(), Kind::Dcgm, "n1".into());
        Self { node, session: 1, store: Store::new(usize::MAX / 2), batch: Batch::default() }
    }

    /// Makes the receiver `source` report one GPU. The GPU's power is 100 W plus its index, so that
    /// a test can tell the cards apart.
    fn read(&mut self, source: usize, gpu: &Arc<Identity>) {
        let mut report = Report { identity: Some(gpu.clone()), ..Report::of(State::Up) };
        report.add(Field::Power, Ok(100.0 + f64::from(gpu.index)));
        let probe = ProbeId { source, session: self.session, slot: gpu.index as usize };
        let time = Timestamp::now();
        let out = &mut Output { batch: &mut self.batch, store: &mut self.store, time };
        self.node.add_report(probe, report, out);
    }

    fn read_twice(&mut self, source: usize, gpus: &[Arc<Identity>]) {
        for gpu in gpus.iter().chain(gpus) {
            self.read(source, gpu);
        }
    }

    fn driver_xid(&mut self, source: usize, gpu: &Arc<Identity>, code: u32) {
        let inbox = XidInbox::default();
        inbox.put(gpu, XidEvent::since(Instant::now(), code));
        let time = Timestamp::now();
        let out = &mut Output { batch: &mut self.batch, store: &mut self.store, time };
        self.node.add_driver_xids(source, &inbox, out);
    }

    fn log_xid(&mut self, address: &str, code: u32) {
        let xid = (PciAddress::parse(address).unwrap(), XidEvent::since(Instant::now(), code));
        let time = Timestamp::now();
        let out = &mut Output { batch: &mut self.batch, store: &mut self.store, time };
        self.node.add_log_xids(NVML, vec![xid], out);
    }

    /// Calls `call` on a receiver's checkpoint of the node.
    fn with_checkpoint<T>(&mut self, call: impl FnOnce(&mut Checkpoint) -> T) -> T {
        let node = Arc::new(Mutex::new(std::mem::take(&mut self.node)));
        let result = call(&mut Checkpoint::new(node.clone(), None));
        self.node = std::mem::take(&mut node.lock());
        result
    }

    fn save(&mut self) -> Vec<u8> {
        self.with_checkpoint(Checkpoint::checkpoint).unwrap()
    }

    fn restored(states: &[&[u8]]) -> Self {
        let mut machine = Self::new();
        for state in states {
            machine.with_checkpoint(|kept| kept.restore(state, Timestamp::now())).unwrap();
        }
        machine
    }

    /// Every value that a metric has had, in order.
    fn values(&self, metric: &str) -> Vec<f64> {
        let is_of_metric = |series| self.store.view(series).metric.name == metric;
        let points = self.batch.iter().filter(|point| is_of_metric(point.series));
        points.filter_map(|point| point.number()).collect()
    }

    /// The `gpu_uuid` and last value of each series of a metric that has no stale marker last.
    fn live(&self, metric: &str) -> Vec<String> {
        let mut last = std::collections::BTreeMap::new();
        for point in self.batch.iter() {
            let series = self.store.view(point.series);
            if series.metric.name == metric {
                let labels: Vec<_> = series.labels().map(|label| label.value.to_owned()).collect();
                let uuid = series.labels().find(|label| label.key == "gpu_uuid").unwrap().value;
                let value = point.number().filter(|value| !value.is_nan());
                last.insert(labels, value.map(|value| format!("{uuid} {value}")));
            }
        }
        let mut live: Vec<_> = last.into_values().flatten().collect();
        live.sort();
        live
    }

    fn watts(&self) -> Vec<String> {
        self.live("gpu_power_watts")
    }
}

#[test]
fn cards_with_a_missing_zero_or_shared_uuid_are_named_by_address_in_any_order() {
    for uuid in ["", ZEROS, "GPU-shared"] {
        for order in [[0, 1, 2], [2, 1, 0]] {
            let gpus = [
                gpu(0, uuid, "00000000:1A:00.0"),
                gpu(1, uuid, "00000000:1B:00.0"),
                gpu(2, "GPU-good", "00000000:1C:00.0"),
            ];
            let mut machine = Machine::new();
            // Before NVML reads anything, DCGM reports one of the two cards that have the same
            // UUID.
            machine.read(DCGM, &gpus[1]);
            machine.read_twice(NVML, &order.map(|index| gpus[index].clone()));
            machine.read_twice(DCGM, &gpus);
            let expected = ["GPU-good 102", "GPU-n1-0000:1a:00.0 100", "GPU-n1-0000:1b:00.0 101"];
            assert_eq!(machine.watts(), expected, "{uuid:?} {order:?}");
            assert_eq!(machine.live("gpu_up").len(), 3);
        }
    }
}

#[test]
fn cards_without_an_address_are_named_by_index() {
    for uuid in ["", ZEROS, "GPU-shared"] {
        let mut machine = Machine::new();
        machine.read_twice(NVML, &[gpu(0, uuid, ""), gpu(1, uuid, "")]);
        assert_eq!(machine.watts(), ["GPU-n1-0 100", "GPU-n1-1 101"], "{uuid:?}");
    }
}

#[test]
fn a_card_named_by_index_is_renamed_once_its_address_can_be_read() {
    let mut machine = Machine::new();
    machine.read_twice(NVML, &[gpu(0, "", "")]);
    machine.read_twice(NVML, &[gpu(0, "", "0000:1a:00.0")]);
    assert_eq!(machine.live("gpu_up"), ["GPU-n1-0000:1a:00.0 1"]);
}

#[test]
fn virtual_functions_of_one_device_are_separate_cards() {
    let mut machine = Machine::new();
    machine.read_twice(NVML, &[gpu(0, "GPU-a", "0000:1a:02.0"), gpu(1, "GPU-b", "0000:1a:02.1")]);
    assert_eq!(machine.watts(), ["GPU-a 100", "GPU-b 101"]);
}

#[test]
fn a_card_that_changes_index_in_a_new_session_keeps_its_uuid() {
    for (before, after) in [("0000:1b:00.0", "0000:1b:00.0"), ("", ""), ("0:1:0", "0:2:0")] {
        let mut machine = Machine::new();
        machine.read(NVML, &gpu(1, "GPU-b", before));
        machine.session += 1;
        machine.read_twice(NVML, &[gpu(0, "GPU-b", after)]);
        assert_eq!(machine.watts(), ["GPU-b 100"]);
    }
}

#[test]
fn a_uuid_that_only_one_receiver_can_read_names_the_card_for_both() {
    let mut machine = Machine::new();
    for _ in 0..2 {
        machine.read(DCGM, &gpu(0, "", "0000:1a:00.0"));
        machine.read(NVML, &gpu(0, "GPU-a", "0000:1a:00.0"));
    }
    machine.read(DCGM, &gpu(0, "", "0000:1a:00.0"));
    assert_eq!(machine.watts(), ["GPU-a 100"]);
}

#[test]
fn an_xid_counts_on_the_card_that_had_it_although_the_uuid_is_shared() {
    let gpus = [gpu(0, "GPU-shared", "0000:1a:00.0"), gpu(1, "GPU-shared", "0000:1b:00.0")];
    let mut machine = Machine::new();
    machine.read_twice(NVML, &gpus);
    machine.driver_xid(NVML, &gpus[1], 79);
    assert_eq!(machine.live("gpu_xid_errors_total"), ["GPU-n1-0000:1b:00.0 1"]);
}

const XIDS: &str = "gpu_xid_errors_total";
const ADDRESS: &str = "0000:1a:00.0";

#[test]
fn a_restored_count_goes_on_without_a_zero_and_each_event_counts_once() {
    let card = gpu(0, "GPU-a", ADDRESS);
    let mut machine = Machine::new();
    machine.read(NVML, &card);
    machine.driver_xid(NVML, &card, 79);
    assert_eq!(machine.values(XIDS), [0.0, 1.0]);

    // The second restart comes before the card has been read.
    let state = Machine::restored(&[&machine.save()]).save();
    let mut machine = Machine::restored(&[&state]);
    machine.read(NVML, &card);
    assert_eq!(machine.values("gpu_last_xid"), [79.0]);
    // The log first shows the event that the driver had reported, and then a new one.
    machine.log_xid(ADDRESS, 79);
    machine.log_xid(ADDRESS, 79);
    assert_eq!(machine.values(XIDS), [1.0, 2.0]);
}

#[test]
fn the_newest_of_the_receivers_checkpoints_counts() {
    let card = gpu(0, "GPU-a", ADDRESS);
    let mut machine = Machine::new();
    machine.read(DCGM, &card);
    let [old, new] = [(); 2].map(|()| {
        machine.driver_xid(DCGM, &card, 13);
        machine.save()
    });
    for states in [[&*old, &*new], [&*new, &*old]] {
        let mut machine = Machine::restored(&states);
        machine.read(NVML, &card);
        assert_eq!(machine.values(XIDS), [2.0]);
    }
}

#[test]
fn a_card_that_only_the_log_knows_goes_on_from_its_count() {
    let mut machine = Machine::new();
    machine.log_xid(ADDRESS, 79);
    let mut machine = Machine::restored(&[&machine.save()]);
    machine.log_xid(ADDRESS, 79);
    assert_eq!(machine.values(XIDS), [1.0, 2.0]);
}

#[test]
fn a_checkpoint_of_version_1_opens_after_a_reboot() {
    let state = include_bytes!("../../../tests/samples/xids-v1");
    let mut machine = Machine::restored(&[state]);
    machine.read(NVML, &gpu(0, "GPU-a", ADDRESS));
    assert_eq!(machine.values(XIDS), [1.0, 2.0]);
    assert_eq!(machine.values("gpu_last_xid"), [0.0; 0]);
    let position = machine.node.log_cursor(NVML).unwrap().position;
    assert_eq!(position, LogPosition::Record { boot_id: "earlier".into(), next: 901 });
    for length in 1..state.len() {
        let cut = &state[..length];
        assert!(machine.with_checkpoint(|kept| kept.restore(cut, Timestamp::now())).is_err());
    }
}

#[test]
fn a_checkpoint_of_allocations_alone_reaches_the_allocations() {
    struct Table(Vec<u8>);

    impl Stateful for Table {
        fn restore(&mut self, state: &[u8], _: Timestamp) -> Result<(), String> {
            self.0 = state.to_vec();
            Ok(())
        }

        fn checkpoint(&mut self) -> Option<Vec<u8>> {
            Some(self.0.clone())
        }
    }

    // The sample is a file, with a version and a checksum before the state.
    let allocations = &include_bytes!("../../../tests/samples/allocations-v1")[5..];
    let mut state = allocations.to_vec();
    for _ in 0..2 {
        let table = Arc::new(Mutex::new(Table(Vec::new())));
        let mut kept = Checkpoint::new(Arc::default(), Some(table.clone()));
        kept.restore(&state, Timestamp::now()).unwrap();
        assert_eq!(table.lock().0, allocations);
        state = kept.checkpoint().unwrap();
    }
}
